"""Baichuan-13B from transformers' parts: Llama with Bloom's ALiBi in place of RoPE. It can round its KV cache."""

import json

import torch
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps")


def _attention(module, query, key, value, mask, stored, **_):
    heads, length = query.shape[1:3]
    bias = build_alibi_tensor(torch.ones(1, length), heads, torch.float32) + torch.full((length, length), -1e9).triu(1)
    parts = (query.float(), stored(key).float(), stored(value).float())
    return torch.nn.functional.scaled_dot_product_attention(*parts, bias).to(query.dtype).transpose(1, 2), None


@torch.no_grad()
def next_logprobs(folder, prompts, dtype=torch.float32, stored=lambda vectors: vectors):
    """A row for each prompt. `stored` gives what the cache makes of keys or values."""
    config, weights = json.loads((folder / "config.json").read_text()), {}
    for file in folder.glob("*.bin"):
        weights |= torch.load(file)
    for name in [name for name in weights if "W_pack" in name]:
        for part, weight in zip("qkv", weights.pop(name).chunk(3), strict=True):
            weights[name.replace("W_pack", f"{part}_proj")] = weight
    AttentionInterface.register("alibi", _attention)
    model = LlamaForCausalLM(LlamaConfig(**{key: config[key] for key in SIZES}, attn_implementation="alibi"))
    model.load_state_dict(weights)
    model.model.rotary_emb.inv_freq.zero_()
    model.to(dtype)
    logits = [model(torch.tensor([prompt]), stored=stored).logits[0, -1] for prompt in prompts]
    return torch.stack(logits).float().log_softmax(-1)
