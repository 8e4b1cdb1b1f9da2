"""The options of Activation Beacon that no fixture has, against a plain implementation with explicit masks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, silu

from tests.backends.checkpoints.folders import copy_fixture
from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import FIXTURES, TOLERANCE, cases


class PlainBeacon:
    """One sequence. Keys are kept unrotated, and turned by their index in the cache at every pass."""

    def __init__(self, folder, ratio):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {name: weight.float() for name, weight in load_file(folder / "model.safetensors").items()}
        self.ratio, self.window, self.heads = ratio, self.config["beacon_window"], self.config["num_attention_heads"]
        self.size = self.config["hidden_size"] // self.heads
        self.cache = [torch.zeros(2, 0, self.heads, self.size)] * self.config["num_hidden_layers"]
        self.compressed = 0

    def logprobs(self, tokens):
        """Row i is the distribution of the token after `tokens[i]`."""
        states = []
        for window in torch.tensor(tokens).split(self.window):
            if states:
                self.compress()
            positions = self.compressed + torch.arange(len(window))
            visible = torch.arange(self.compressed + len(window)) <= positions[:, None]
            states.append(self.run(self.weights["model.embed_tokens.weight"][window], positions, visible, twins=()))
        return (self.norm(torch.cat(states), "model.norm") @ self.weights["lm_head.weight"].T).log_softmax(-1)

    def compress(self):
        kept, ratio, window = self.compressed, self.ratio, self.window
        if not ratio:
            self.compressed += window
            return
        count = window // ratio
        beacon, raw = torch.arange(count)[:, None], torch.arange(window)
        seen, offsets = {
            "step-expansion": (raw < (beacon + 1) * ratio, (beacon[:, 0] + 1) * ratio),
            "segmentation": (raw // ratio == beacon, torch.full((count,), ratio)),
            "full-coverage": (torch.full((count, window), True), torch.full((count,), window)),
        }[self.config["beacon_attn"]]
        earlier = torch.full((count, kept), self.config["beacon_attend_previous"])
        visible = torch.cat([earlier, seen, torch.eye(count, dtype=torch.bool)], dim=1)
        rows = self.weights["model.beacon_embed_tokens.weight"].expand(count, -1)
        self.run(rows, kept + offsets, visible, self.config["beacon_param"])
        self.cache = [torch.cat([layer[:, :kept], layer[:, kept + window :]], dim=1) for layer in self.cache]
        self.compressed += count

    def run(self, x, positions, visible, twins):
        def project(y, block, name, twin):
            return y @ self.weights[f"{block}.{'beacon_' if twin in twins else ''}{name}_proj.weight"].T

        for index, cached in enumerate(self.cache):
            layer = f"model.layers.{index}"
            attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
            y = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (project(y, attention, name, name).view(len(x), self.heads, -1) for name in "qkv")
            keys, values = self.cache[index] = torch.cat([cached, torch.stack([k, v])], dim=1)
            keys = self.rotate(keys, torch.cat([torch.arange(cached.shape[1]), positions]))
            scores = torch.einsum("qhd,khd->hqk", self.rotate(q, positions), keys) / self.size**0.5
            mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), values)
            x = x + project(mixed.flatten(1), attention, "o", "o")
            y = self.norm(x, f"{layer}.post_attention_layernorm")
            x = x + project(silu(project(y, mlp, "gate", None)) * project(y, mlp, "up", "mlp"), mlp, "down", "mlp")
        return x

    def norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def rotate(self, x, positions):
        angles = positions[:, None, None] * self.config["rope_theta"] ** (-torch.arange(0, self.size, 2) / self.size)
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], dim=-1)


def make_variant(parent, **config):
    folder = copy_fixture("beacon-llama", parent, **config)
    twins, weights = config.get("beacon_param", "qkvo"), load_file(folder / "model.safetensors")
    unused = tuple(f"beacon_{letter}_proj.weight" for letter in "qkvo" if letter not in twins)
    weights = {name: weight for name, weight in weights.items() if not name.endswith(unused)}
    if "mlp" in twins:
        originals = [name for name in weights if name.endswith(("up_proj.weight", "down_proj.weight"))]
        weights |= {name.replace("mlp.", "mlp.beacon_"): weights[name].flip(0) for name in originals}
    save_file(weights, folder / "model.safetensors")
    return folder


def test_the_plain_implementation_gives_what_the_authors_code_gives():
    for case in cases("beacon-llama"):
        prompt, output = case["input_ids"], case["generated_ids"]
        rows = PlainBeacon(FIXTURES / "beacon-llama", case["ratio"]).logprobs(prompt + output[:-1])
        best = rows[len(prompt) - 1 :].max(-1)
        assert best.indices.tolist() == output
        assert best.values.tolist() == pytest.approx(case["logprobs"], abs=TOLERANCE)


# The config's changes, and the ratios that prompts of 20 and of 110 tokens then get.
OPTIONS = {
    "segmentation": ({"beacon_attn": "segmentation"}, (2, 2)),
    "full coverage": ({"beacon_attn": "full-coverage", "beacon_ratio": [5]}, (5, 5)),
    "blind to earlier windows": ({"beacon_attend_previous": False, "beacon_ratio": [4]}, (4, 4)),
    "blind segments": ({"beacon_attend_previous": False, "beacon_attn": "segmentation"}, (2, 2)),
    "mlp twins": ({"beacon_param": ["q", "k", "v", "o", "mlp"]}, (2, 2)),
    "some twins": ({"beacon_param": ["k", "o"]}, (2, 2)),
    "ratio 0": ({"beacon_ratio": [0, 8]}, (0, 8)),
    "ratio 1": ({"beacon_ratio": [1], "max_position_embeddings": 256}, (1, 1)),
    "one beacon": ({"beacon_ratio": [32]}, (32, 32)),
}
SETTINGS = ({"kernels": "cpu", "speculate": 3}, {"kernels": "reference", "overlap": True, "max_step_tokens": 11})


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_matches_the_plain_implementation(name, tmp_path):
    config, ratios = OPTIONS[name]
    folder = make_variant(tmp_path, **config)
    longest = max((case["input_ids"] for case in cases("beacon-llama")), key=len)
    prompts = [longest[:20], longest[:110]]  # each fills a window while it decodes
    for setting in SETTINGS:
        with running_engine(folder, **setting) as engine:
            outputs = generate(engine, *(request(prompt, 22, prompt_logprobs=True) for prompt in prompts))
        for prompt, ratio, output in zip(prompts, ratios, outputs, strict=True):
            tokens = prompt + ids(output)
            rows = PlainBeacon(folder, ratio).logprobs(tokens[:-1])
            reported = [token.logprob for token in output.prompt_tokens[1:]] + logprobs(output)
            assert reported == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=TOLERANCE)
            assert ids(output) == rows[len(prompt) - 1 :].argmax(-1).tolist()
