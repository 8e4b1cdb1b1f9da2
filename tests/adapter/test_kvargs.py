from pathlib import Path

import pytest

from tgi_adapter.kvargs import Settings, build_kvargs
from tgi_backends.common.errors import LoadError
from tgi_backends.options.kvargs import Kvargs


def build(environ=None, **flags):
    return build_kvargs(Path("/models/m"), Settings(flags, environ or {}))


def test_nothing_set_gives_one_rank_with_limits_to_be_fitted():
    assert build() == {
        "tp_rank": 0,
        "world_size": 1,
        "weight_dir": "/models/m",
        "load_way": "HF",
        "mode": [],
        "max_total_token_num": None,
        "max_seq_length": None,
    }


@pytest.mark.parametrize(
    ("text", "modes"), [(None, []), ("", []), (" , ", []), ("['']", []), ("a", ["a"]), ("a, b,a", ["a", "b"])]
)
def test_mode_is_one_string(text, modes):
    assert build(mode=text)["mode"] == modes
    assert build({"MODE": text or ""})["mode"] == modes


def test_the_variables_of_tgis_launcher_reach_the_model():
    environ = {
        "RANK": "1",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29511",
        "MAX_TOTAL_TOKENS": "2048",
        "MAX_BATCH_SIZE": "8",
        "CUDA_GRAPHS": "1,2,4",
        "CUDA_MEMORY_FRACTION": "0.5",
        "ROPE_SCALING": "dynamic",
        "ROPE_FACTOR": "2",
        "WATERMARK_GAMMA": "0.25",
        "WATERMARK_DELTA": "3",
        "DISABLE_CUSTOM_KERNELS": "True",
        "PREFIX_CACHING": "0",
    }
    assert Kvargs.parse(build(environ, dtype="bfloat16", kv_cache_dtype="fp8_e5m2", speculate="3")) == Kvargs(
        weight_dir="/models/m",
        tp_rank=1,
        world_size=2,
        master_addr="127.0.0.1",
        master_port=29511,
        max_seq_length=2048,
        max_req_num=8,
        cuda_graphs=(1, 2, 4),
        mem_fraction=0.5,
        rope_scaling="dynamic",
        rope_factor=2.0,
        watermark_gamma=0.25,
        watermark_delta=3.0,
        kernels="reference",
        prefix_caching=False,
        data_type="bfloat16",
        kv_cache_dtype="fp8_e5m2",
        speculate=3,
    )


def test_values_as_people_type_them():
    environ = {"DTYPE": "BFloat16\r", "SPECULATE": "", "QUANTIZE": " ", "USE_PREFIX_CACHING": "No", "CUDA_GRAPHS": "0"}
    assert build(environ) == build() | {"data_type": "bfloat16", "prefix_caching": False, "cuda_graphs": []}


def test_a_flag_wins_over_its_variable_even_when_empty():
    kvargs = build({"MODE": "triton_int8kv", "MAX_TOTAL_TOKENS": "64"}, mode="", max_total_tokens="128")
    assert (kvargs["mode"], kvargs["max_seq_length"]) == ([], 128)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"MAX_TOTAL_TOKENS": "4k"}, r"--max-total-tokens \(MAX_TOTAL_TOKENS\) must be a whole number, not '4k'"),
        ({"RANK": "first"}, "RANK must be a whole number"),
        ({"CUDA_GRAPHS": "all"}, "--cuda-graphs .* batch sizes"),
        ({"PREFIX_CACHING": "maybe"}, "true or false"),
        ({"KERNELS": "cpu", "DISABLE_CUSTOM_KERNELS": "1"}, "contradicts --kernels cpu"),
    ],
)
def test_a_bad_value_is_named(environ, message):
    with pytest.raises(LoadError, match=message):
        build(environ)
