"""Configs in every spelling, and those that must be refused."""

import json

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.backends.checkpoints.folders import ABSENT, FIXTURES, copy_fixture, load, refusal
from tgi_backends.architectures.registry import describe
from tgi_backends.common.settings import Settings
from tgi_backends.specs.config import summarise
from tgi_backends.specs.positions import Rope

ORIGINAL = {"original_max_position_embeddings": 512}
LONGROPE = {"short_factor": [1.5] * 8, "long_factor": [3] * 8}


def spec_of(fixture, **changes):
    values = json.loads((FIXTURES / fixture / "config.json").read_text()) | changes
    return describe(Settings({key: value for key, value in values.items() if value is not ABSENT}, "config.json"))


def config_of(fixture, **changes):
    return summarise(spec_of(fixture, **changes), 0)


@pytest.mark.parametrize(
    ("hidden", "heads", "vocab", "keys", "variant"),
    [
        (4096, 32, 64000, {"max_position_embeddings": 4096}, "7b"),
        (5120, 40, 64000, {}, "13b"),
        (5120, 40, 64000, {"max_position_embeddings": 4096}, "13b"),
        (4096, 32, 125696, {}, "2-7b"),
        (5120, 40, 125696, {}, "2-13b"),
        (5120, 40, 125700, {"z_loss_weight": 0}, "2-13b"),
        (5120, 40, 125700, {}, "2-13b"),
        (4096, 32, 125824, {}, "2-7b"),
        (4096, 32, 64016, {}, "7b"),
    ],
)
def test_the_baichuan_variant_comes_from_the_config(hidden, heads, vocab, keys, variant):
    config = config_of("baichuan-13b", hidden_size=hidden, num_attention_heads=heads, vocab_size=vocab, **keys)
    assert (config.variant, config.max_positions) == (variant, 4096)
    assert (config.rope is None, config.norm_head) == (variant.endswith("13b"), variant.startswith("2-"))


@pytest.mark.parametrize(("given", "windows"), [(ABSENT, (4096,) * 3), (None, ()), (9, (9,) * 3)])
def test_mistrals_absent_window_is_not_a_null_one(given, windows):
    assert config_of("mistral-embedding", sliding_window=given).windows == windows


@pytest.mark.parametrize("given", [ABSENT, None, []])
def test_mlp_only_layers_defaults_to_none(given):
    assert config_of("qwen2-moe", mlp_only_layers=given).moe.sparse_layers == {1, 3, 5}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_scaling": {"rope_type": "Linear", "factor": "4.0"}},
        {"rope_scaling": {"rope_type": "linear", "type": "yarn", "factor": 4}},
        {
            "rope_scaling": None,
            "rope_theta": ABSENT,
            "rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 5e5},
        },
        {"rope_scaling": {"type": "linear", "factor": 4}, "rope_theta": ABSENT, "rope_parameters": {"rope_theta": 5e5}},
    ],
)
def test_every_spelling_of_a_scaling_is_the_same(spelling):
    expected = Rope(theta=5e5, scaling="linear", factor=4, original_positions=2048)
    assert config_of("llama3-tied", **spelling).rope == expected


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.9, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, **ORIGINAL},
        {"rope_type": "yarn", "factor": None, **ORIGINAL},
        {"rope_type": "longrope", **LONGROPE, **ORIGINAL},
        {"rope_type": "longrope", "factor": 9.0, **LONGROPE, **ORIGINAL},
    ],
)
def test_the_attention_factor_is_that_of_transformers(scaling):
    reference = transformers.LlamaConfig(head_dim=16, max_position_embeddings=2048, rope_scaling=dict(scaling))
    _, expected = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](reference)
    rope = config_of("llama3-tied", rope_scaling=scaling).rope
    assert rope.attention_factor == pytest.approx(expected)
    assert rope.original_positions == reference.rope_parameters["original_max_position_embeddings"]


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}, 8192),
        ({"type": "yarn", "factor": 4, **ORIGINAL}, 2048),
        ({"type": "dynamic", "factor": 2}, 4096),
        ({"type": "linear", "factor": 2}, 2048),
    ],
)
def test_scaling_lengthens_the_context_once(scaling, positions):
    assert config_of("llama3-tied", rope_scaling=scaling).max_positions == positions


@pytest.mark.parametrize("own", [None, {"rope_type": "yarn", "factor": 2, **ORIGINAL}])
def test_yarn_from_the_flags_is_yarn_from_the_config(own, tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path, rope_scaling=own, max_position_embeddings=1024 if own else 512)
    config = load(folder, rope_scaling="YaRN", rope_factor="4").config
    written = config_of("llama3-tied", rope_scaling={"rope_type": "yarn", "factor": 4, **ORIGINAL})
    assert (config.rope, config.max_positions) == (written.rope, 2048)


def test_the_rope_flags_replace_the_configs_scaling():
    config = load(FIXTURES / "llama3-tied", rope_factor=2).config
    assert (config.rope.scaling, config.rope.theta, config.max_positions) == ("linear", 5e5, 4096)
    assert "--rope-scaling" in refusal(load, FIXTURES / "baichuan-13b", rope_scaling="dynamic")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "mamba"),
        ("architectures", ["LlamaForSequenceClassification"]),
        ("hidden_act", "mish"),
        ("residual_multiplier", 0.2),
        ("partial_rotary_factor", 0.5),
        ("is_causal", False),
        ("hidden_size", None),
        ("hidden_size", "wide"),
        ("num_hidden_layers", 10**9),
        ("num_attention_heads", 0),
        ("num_key_value_heads", 3),
        ("head_dim", 15),
        ("rms_norm_eps", float("nan")),
        ("tie_word_embeddings", "perhaps"),
        ("rope_scaling", "linear"),
        ("rope_scaling", {"type": "mrope"}),
        ("rope_scaling", {"factor": 2}),
        ("rope_scaling", {"type": "linear"}),
        ("rope_scaling", {"type": "longrope", "short_factor": [1], "long_factor": [1]}),
        ("rope_scaling", {"full_attention": {"rope_type": "default"}}),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_key(key, value):
    message = refusal(config_of, "llama3-tied", **{key: value})
    assert key in message and "config.json" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_edited_by_hand_loads_alike(encoding, tmp_path):
    edits = {
        "head_dim": None,
        "mlp_bias": "False",
        "hidden_size": 128.0,
        "model_type": "LLaMA",
        "quantization_config": None,
    }
    path = copy_fixture("llama3-tied", tmp_path, **edits) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert load(path.parent).config == load(FIXTURES / "llama3-tied").config


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{\n"a": 1,\n}', "line 3"), (b"", "not valid JSON"), (b"[]", "object"), (b'{"\xe9": 1}', "UTF-8")],
)
def test_a_broken_config_is_named(content, cause, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    message = refusal(load, tmp_path)
    assert str(tmp_path / "config.json") in message and cause in message
