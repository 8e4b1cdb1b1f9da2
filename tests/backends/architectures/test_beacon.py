import json

import pytest

from tests.backends.architectures.test_config import config_of, spec_of
from tests.backends.checkpoints.folders import FIXTURES, load, refusal
from tgi_backends.planning.shares import share_of
from tgi_backends.specs.cache import CompressionRate, peak_cache_length

CASES = json.loads((FIXTURES / "beacon-llama" / "expected.json").read_text())["cases"]
RECIPE = {
    "max_position_embeddings": 4096,
    "beacon_window": 1024,
    "beacon_stride": [1024],
    "beacon_ratio": [2, 4, 8, 16, 32, 64, 128],
    "beacon_ratio_mix": "step-random",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_ratio_and_cache_size_are_those_of_the_authors_code(case):
    policy, prompt = spec_of("beacon-llama").cache_policy, len(case["input_ids"])
    assert case["ratio"] in (policy.ratio(prompt), None)
    window, kept = policy.rate(prompt)
    windows, rest = divmod(prompt + len(case["generated_ids"]) - 1, window)
    assert windows * kept + rest == case["final_cache_entries"]


def test_the_published_recipe_holds_what_its_authors_say():
    spec = spec_of("beacon-llama", **RECIPE)
    assert (spec.longest_sequence, spec.cache_policy.rate(32768)) == (394240, (1024, 1024 // 16))


def test_the_peaks_cover_a_simulated_cache():
    policy = spec_of("beacon-llama").cache_policy
    peaks = {}
    for ratio in policy.ratios:
        compressed = raw = peak = 0
        for tokens in range(1, 801):
            raw += 1
            compressed += 32 // ratio if raw == 32 else 0
            peaks[tokens, ratio] = peak = max(peak, compressed + raw)
            raw %= 32
            assert peak_cache_length(tokens, CompressionRate(32, 32 // ratio)) == peak
    needed = 0
    for tokens in range(1, 801):
        needed = max(needed, peaks[tokens, policy.ratio(tokens)])
        assert needed <= policy.slots_for_prompts(tokens) <= min(needed + 16, 144)


def test_twins_are_split_like_their_originals():
    checkpoint = load(FIXTURES / "beacon-llama")
    share = share_of(checkpoint, 1, 2)
    assert checkpoint.weights["layers.2.beacon.o"].name == "model.layers.2.self_attn.beacon_o_proj.weight"
    shapes = [checkpoint.slice(role, share) for role in ("layers.2.beacon.q", "layers.2.beacon.o", "beacon.embed")]
    assert [(part.rows, part.columns) for part in shapes] == [(32, 64), (64, 32), (1, 64)]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("beacon_stride", [16]),
        ("beacon_stride", [16, 32]),
        ("beacon_pos", "interleave"),
        ("beacon_attend_prev", False),
        ("beacon_sink_size", 1),
        ("retrieval_method", "bm25"),
        ("beacon_ratio", [5, 64]),
        ("beacon_ratio_mix", "join"),
        ("beacon_attn", "sparse"),
        ("beacon_param", ["gate"]),
        ("rope_scaling", {"type": "dynamic", "factor": 2}),
    ],
)
def test_other_variants_are_refused_by_key(key, value):
    assert key in refusal(config_of, "beacon-llama", **{key: value})


def test_beacon_on_another_family_is_refused():
    assert "beacon_window" in refusal(config_of, "qwen2-moe", beacon_window=32)
