"""Tiny speculators in plain torch, written from their papers, and saved as their authors save them.

`logits(tokens)[d, t]` is the guess at token t + d + 2, given the model's states up to t and the tokens up to t + d + 1.
"""

import json
import math

import torch
from safetensors.torch import save_file
from torch.nn import functional

HEADS = 3


def rms(x, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


class Speculator:
    file = "model.safetensors"

    def __init__(self, base, shapes):
        self.base = base.requires_grad_(False)
        generator = torch.Generator().manual_seed(1)
        self.weights = {name: 0.15 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        for name, weight in self.weights.items():
            weight += weight.dim() == 1 and name.endswith("weight")

    def inputs(self, tokens):
        """The model's hidden states, and for each head the token that it is given at each position."""
        states = [each[0] for each in self.base(torch.tensor([tokens]), output_hidden_states=True).hidden_states]
        return states, torch.tensor(tokens[1:] + [0] * HEADS).unfold(0, len(tokens), 1)

    def logits(self, tokens):
        return self.forward(*self.inputs(tokens))

    def fit(self, tokens):
        """Learn one text by heart."""
        inputs, weights = self.inputs(tokens), [weight.requires_grad_() for weight in self.weights.values()]
        targets = torch.tensor(tokens[2:] + [-100] * (HEADS + 1)).unfold(0, len(tokens), 1)
        optimizer = torch.optim.Adam(weights, 0.02)
        for _ in range(25):
            optimizer.zero_grad()
            functional.cross_entropy(self.forward(*inputs).flatten(0, 1), targets.flatten()).backward()
            optimizer.step()
        self.weights = {name: weight.detach() for name, weight in self.weights.items()}
        return self

    def stored(self):
        return self.weights

    def save(self, folder, base):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config(str(base))))
        (torch.save if self.file.endswith((".pt", ".bin")) else save_file)(self.stored(), folder / self.file)
        return folder


class Medusa(Speculator):
    def __init__(self, base, blocks=1, version=1, file="medusa_lm_head.safetensors"):
        self.blocks, self.file = blocks, file
        vocab, hidden = base.lm_head.weight.shape
        shapes = {}
        for head in range(HEADS):
            for block in range(blocks):
                shapes |= {f"{head}.{block}.linear.weight": (hidden, hidden), f"{head}.{block}.linear.bias": (hidden,)}
            if version == 1:
                shapes[f"{head}.{blocks}.weight"] = (vocab, hidden)
        super().__init__(base, shapes)

    def config(self, base):
        return {"base_model_name_or_path": base, "medusa_num_heads": HEADS, "medusa_num_layers": self.blocks}

    def forward(self, states, tokens):
        logits = []
        for head in range(HEADS):
            x = states[-1]
            for block in range(self.blocks):
                weight, bias = (self.weights[f"{head}.{block}.linear.{part}"] for part in ("weight", "bias"))
                x = x + functional.silu(x @ weight.T + bias)
            logits.append(x @ self.weights.get(f"{head}.{self.blocks}.weight", self.base.lm_head.weight).T)
        return torch.stack(logits)


class Mlp(Speculator):
    WIDTH = 40

    def __init__(self, base, tied=False):
        self.tied = tied
        vocab, hidden = base.lm_head.weight.shape
        shapes = {}
        for head in range(HEADS):
            shapes[self._name("proj", head)] = (self.WIDTH, self.WIDTH if head else hidden)
            shapes |= {self._name(part, head): (vocab, self.WIDTH) for part in ("emb", "head")}
            shapes |= {self._name("ln", head, kind): (self.WIDTH,) for kind in ("weight", "bias")}
        super().__init__(base, shapes)

    def _name(self, part, head, kind="weight"):
        shared = 1 if part == "proj" and head else 0
        return f"speculator.{part}.{shared if self.tied else head}.{kind}"

    def config(self, base):
        vocab, hidden = self.base.lm_head.weight.shape
        sizes = {"emb_dim": hidden, "inner_dim": self.WIDTH, "vocab_size": vocab, "n_predict": HEADS}
        options = {"tie_weights": self.tied, "scale_input": self.tied}
        return {"base_model_name_or_path": base, "model_type": "mlp_speculator", **sizes, **options}

    def forward(self, states, tokens):
        x, logits = rms(states[-1]) / math.sqrt(2) if self.tied else states[-1], []
        kept = 0.5 ** (1 / HEADS)  # of the state's variance, so that half is left after the last head
        for head in range(HEADS):
            emb, proj, scale, out = (self.weights[self._name(part, head)] for part in ("emb", "proj", "ln", "head"))
            mixed = math.sqrt(kept) * x @ proj.T + math.sqrt((1 - kept) * self.WIDTH / 2) * emb[tokens[head]]
            x = functional.gelu(rms(mixed) * scale + self.weights[self._name("ln", head, "bias")])
            logits.append(x @ out.T)
        return torch.stack(logits)


class Eagle(Speculator):
    """In the authors' layout, or in vLLM's with all of its options."""

    QUERIES, KEYS, SIZE, MLP, THETA = 4, 2, 16, 50, 500.0

    def __init__(self, base, known_tokens, vllm=False):
        self.vllm, self.prefix = vllm, "layers.0" if vllm else "midlayer"
        self.file = "model.safetensors" if vllm else "pytorch_model.bin"
        self.vocab, self.hidden = vocab, hidden = base.lm_head.weight.shape
        count = base.config.num_hidden_layers
        self.layers = [1, 3, count - 1] if vllm else [2, count // 2, count - 3]
        self.token_ids = torch.tensor(sorted({*known_tokens, *range(0, vocab, 3)}))
        norms = ("hidden_norm", "input_layernorm", "post_attention_layernorm")
        shapes = {f"{name}.weight": (hidden,) for name in norms}
        for part, heads in (("q", self.QUERIES), ("k", self.KEYS), ("v", self.KEYS)):
            shapes[f"self_attn.{part}_proj.weight"] = (heads * self.SIZE, 2 * hidden)
        shapes["self_attn.o_proj.weight"] = (hidden, self.QUERIES * self.SIZE)
        shapes |= {f"mlp.{part}_proj.weight": (self.MLP, hidden) for part in ("gate", "up")}
        shapes["mlp.down_proj.weight"] = (hidden, self.MLP)
        shapes = {f"{self.prefix}.{name}": shape for name, shape in shapes.items()}
        shapes |= {"fc.weight": (hidden, 3 * hidden), "norm.weight": (hidden,)}
        shapes["lm_head.weight"] = (len(self.token_ids), hidden)
        if vllm:
            shapes |= {"embed_tokens.weight": (vocab, hidden), "input_norm.weight": (3 * hidden,)}
        super().__init__(base, shapes)

    def stored(self):
        is_known = torch.zeros(self.vocab, dtype=torch.bool).index_fill(0, self.token_ids, True)
        return self.weights | {"d2t": self.token_ids - torch.arange(len(self.token_ids)), "t2d": is_known}

    def config(self, base):
        layer = {"model_type": "llama", "hidden_size": self.hidden, "vocab_size": self.vocab, "num_hidden_layers": 1}
        layer |= {"num_attention_heads": self.QUERIES, "num_key_value_heads": self.KEYS, "head_dim": self.SIZE}
        layer |= {"intermediate_size": self.MLP, "rope_theta": self.THETA, "rms_norm_eps": 1e-6}
        own = {"draft_vocab_size": len(self.token_ids)}
        if not self.vllm:
            return layer | own | {"architectures": ["LlamaForCausalLM"], "base_model_name_or_path": base}
        own |= {"speculators_model_type": "eagle3", "speculators_config": {"verifier": {"name_or_path": base}}}
        own |= {"norm_before_residual": True, "norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": self.layers}
        return own | {"transformer_layer_config": layer}

    def forward(self, states, tokens):
        """As in training: a guess sees the text up to where its draft starts, and that draft's own earlier guesses."""
        weights = {name.removeprefix(f"{self.prefix}.")[: -len(".weight")]: one for name, one in self.weights.items()}
        embedding, length = weights.get("embed_tokens", self.base.model.embed_tokens.weight), tokens.shape[1]
        x = torch.cat([states[layer] for layer in self.layers], -1)
        x = (rms(x) * weights["input_norm"] if self.vllm else x) @ weights["fc"].T
        keys, values, logits = [], [], []
        for depth in range(HEADS):
            normed = rms(x) * weights["hidden_norm"]
            pair = torch.cat([rms(embedding[tokens[depth]]) * weights["input_layernorm"], normed], -1)
            q, k, v = (
                (pair @ weights[f"self_attn.{part}_proj"].T).view(length, -1, self.SIZE).transpose(0, 1)
                for part in "qkv"
            )
            keys, values = [*keys, self._rotate(k, depth)], [*values, v]
            mask = torch.cat([torch.ones(length, length).tril(), *[torch.eye(length)] * depth], 1).bool()
            mixed = functional.scaled_dot_product_attention(
                self._rotate(q, depth), torch.cat(keys, 1), torch.cat(values, 1), mask, enable_gqa=True
            )
            x = (normed if self.vllm else x) + mixed.transpose(0, 1).flatten(1) @ weights["self_attn.o_proj"].T
            normed = rms(x) * weights["post_attention_layernorm"]
            inner = functional.silu(normed @ weights["mlp.gate_proj"].T) * (normed @ weights["mlp.up_proj"].T)
            x = x + inner @ weights["mlp.down_proj"].T
            few = (rms(x) * weights["norm"]) @ weights["lm_head"].T
            logits.append(torch.full((length, self.vocab), -math.inf).index_copy(1, self.token_ids, few))
        return torch.stack(logits)

    def _rotate(self, x, first_position):
        half = self.SIZE // 2
        angles = (first_position + torch.arange(x.shape[1]))[:, None] * self.THETA ** -(torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)
