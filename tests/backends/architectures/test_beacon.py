import json

import pytest

from tests.backends.architectures.test_config import config_of
from tests.backends.checkpoints.folders import FIXTURES, load, refusal
from tgi_backends.specs.beacon import (
    cache_entries,
    choose_ratio,
    entries_for_prompts,
    longest_sequence,
    peak_entries,
)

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
    config = config_of("beacon-llama")
    ratio = choose_ratio(config, len(case["input_ids"]))
    assert case["ratio"] in (ratio, None)
    fed = len(case["input_ids"]) + len(case["generated_ids"]) - 1
    assert cache_entries(config, fed, ratio) == case["final_cache_entries"]


def test_the_published_recipe_holds_what_its_authors_say():
    config = config_of("beacon-llama", **RECIPE)
    assert (longest_sequence(config), choose_ratio(config, 32768)) == (394240, 16)
    assert cache_entries(config, 32768, 16) == 2048


def test_the_peaks_cover_a_simulated_cache():
    config = config_of("beacon-llama")
    peaks = {}
    for ratio in config.beacon.ratios:
        compressed = raw = peak = 0
        for tokens in range(1, 801):
            raw += 1
            compressed += 32 // ratio if raw == 32 else 0
            peaks[tokens, ratio] = peak = max(peak, compressed + raw)
            raw %= 32
            assert peak_entries(config, tokens, ratio) == peak
    needed = 0
    for tokens in range(1, 801):
        needed = max(needed, peaks[tokens, choose_ratio(config, tokens)])
        assert needed <= entries_for_prompts(config, tokens) <= min(needed + 16, 144)


def test_twins_are_split_like_their_originals():
    checkpoint = load(FIXTURES / "beacon-llama")
    share = checkpoint.share(1, 2)
    assert checkpoint.weights["layers.2.beacon.o"].name == "model.layers.2.self_attn.beacon_o_proj.weight"
    shapes = [checkpoint.slice(role, share) for role in ("layers.2.beacon.q", "layers.2.beacon.o", "beacon_embed")]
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
