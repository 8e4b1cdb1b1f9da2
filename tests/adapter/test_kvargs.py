"""The flags and variables of `serve` become kvargs."""

import pytest

from tgi_backends.common.errors import LoadError
from tgi_backends.options.command_line import Given
from tgi_backends.options.kvargs import Kvargs, kvargs_of
from tgi_backends.options.option import Program


def build(environ=None, **flags):
    options = Given(Program.SERVE, {"model_id": "/models/m", **flags}, environ or {}).read()
    return Kvargs.parse(kvargs_of(options) | {"world_size": options.world_size})


def test_nothing_set_gives_one_rank_with_limits_to_be_fitted():
    built = build()
    assert (built.tp_rank, built.world_size, built.weight_dir, built.mode) == (0, 1, "/models/m", ())
    assert (built.max_total_token_num, built.max_seq_length) == (None, None)


@pytest.mark.parametrize(
    ("text", "modes"),
    [(None, ()), ("", ()), (" , ", ()), ("['']", ()), ("ppl_fp16, ppl_int8kv,ppl_fp16", ("ppl_fp16", "ppl_int8kv"))],
)
def test_mode_is_one_string(text, modes):
    assert build(mode=text).mode == build({"MODE": text or ""}).mode == modes


def test_variables_that_only_the_launcher_reads_are_left_alone():
    """TGI's launcher leaves them set, and REVISION is the model's even when it has an adapter downloaded."""
    for program in (Program.SERVE, Program.DOWNLOAD):
        assert Given(program, {}, {"REVISION": "v2", "PORT": "tcp://host:80"}).read().revision is None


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
    assert build(environ, dtype="bfloat16", kv_cache_dtype="fp8_e5m2", speculate="3") == Kvargs(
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
    assert build(environ) == Kvargs(
        "/models/m", max_seq_length=None, data_type="bfloat16", prefix_caching=False, cuda_graphs=()
    )


def test_a_flag_wins_over_its_variable_even_when_empty():
    kvargs = build({"MODE": "triton_int8kv", "MAX_TOTAL_TOKENS": "64"}, mode="", max_total_tokens="128")
    assert (kvargs.mode, kvargs.max_seq_length) == ((), 128)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (
            {"MAX_TOTAL_TOKENS": "4k"},
            r"--max-total-tokens \(from MAX_TOTAL_TOKENS\) must be a whole number.*, not '4k'",
        ),
        ({"RANK": "first"}, "RANK must be a whole number"),
        ({"CUDA_GRAPHS": "all"}, "--cuda-graphs .* batch sizes"),
        ({"PREFIX_CACHING": "maybe"}, "true or false"),
        ({"KERNELS": "cpu", "DISABLE_CUSTOM_KERNELS": "1"}, "contradicts --kernels cpu"),
    ],
)
def test_a_bad_value_is_named(environ, message):
    with pytest.raises(LoadError, match=message):
        build(environ)
