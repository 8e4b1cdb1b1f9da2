from types import SimpleNamespace

import pytest

from tests.backends.checkpoints.folders import refusal
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.modes import MODES, normalise_mode


def parse(**given):
    return Kvargs.parse({"weight_dir": "model", **given})


@pytest.mark.parametrize("value", [None, "", [""], " , ", [], [None], "[]"])
def test_an_empty_mode_is_no_mode(value):
    assert normalise_mode(value) == []
    assert parse(mode=value).mode == ()


@pytest.mark.parametrize("value", ["a, b,a", ["a", " b", "a"], ["a,b"], "A b", "['a', 'b']"])
def test_modes_are_split_and_kept_once(value):
    assert normalise_mode(value) == ["a", "b"]


def test_an_unknown_mode_lists_the_known_ones():
    message = refusal(parse, mode="triton_flashdecodin")
    assert all(name in message for name in ("'triton_flashdecodin'", "--mode", *MODES))


@pytest.mark.parametrize(
    ("mode", "scheme"),
    [("ppl_int8_activation_weight", "int8"), ("g64,triton_int4weight", "int4"), ("triton_int8kv", None)],
)
def test_weight_modes_choose_a_scheme(mode, scheme):
    assert parse(mode=mode).scheme == scheme


def test_quantize_chooses_a_scheme():
    names = ("EETQ", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4", "fp8", "gptq", "")
    assert [parse(quantize=name).scheme for name in names] == ["int8", "int8", "int4", "int4", "fp8", None, None]


def test_hosts_share_the_ranks_equally():
    assert parse(world_size=6, nnodes=2).local_size == 3
    assert "--nnodes" in refusal(parse, world_size=3, nnodes=2)


@pytest.mark.parametrize(
    ("given", "kv_format"),
    [
        ({"mode": "triton_flashdecoding"}, None),
        ({"mode": "triton_flashdecoding,triton_int8kv"}, "int8"),
        ({"mode": "triton_int8kv,ppl_fp16"}, None),
        ({"mode": "ppl_fp16,ppl_int8kv"}, "int8"),
        ({"kv_cache_dtype": "FP8_E5M2"}, "fp8_e5m2"),
    ],
)
def test_the_highest_mode_decides_the_cache(given, kv_format):
    assert parse(**given).kv_format == kv_format


def test_defaults_are_lightllms_and_unknown_keys_are_ignored():
    parsed = parse(anything="else", weight_dict={})
    assert (parsed.max_req_num, parsed.max_seq_length, parsed.load_way, parsed.weight_dict) == (1000, 5120, "HF", None)
    assert parse(max_seq_length=None).max_seq_length is None


def test_values_are_taken_as_people_give_them():
    parsed = parse(
        world_size="2",
        tp_rank=1,
        data_type="torch.bfloat16",
        cuda_graphs="8, 1,2",
        prefix_caching="False",
        rope_factor="",
        finetune_config=SimpleNamespace(vocab_size=77),
    )
    assert (parsed.world_size, parsed.data_type, parsed.cuda_graphs) == (2, "bfloat16", (1, 2, 8))
    assert (parsed.prefix_caching, parsed.rope_factor, parsed.vocab_size) == (False, None, 77)
    assert parse(cuda_graphs=[0]).cuda_graphs == parse(cuda_graphs=()).cuda_graphs == ()


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"weight_dir": ""}, "--model-id"),
        ({"world_size": 0}, "--num-shard"),
        ({"world_size": 2, "tp_rank": 2}, "tp_rank"),
        ({"max_total_token_num": -1}, "--max-batch-total-tokens"),
        ({"max_seq_length": 1.5}, "--max-total-tokens"),
        ({"data_type": "int8"}, "--dtype"),
        ({"mem_fraction": float("nan")}, "--cuda-memory-fraction"),
        ({"load_way": "DS"}, "load_way"),
        ({"weight_dict": [1]}, "weight_dict"),
        ({"mode": "triton_int8kv", "kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype"),
    ],
)
def test_a_bad_value_names_its_flag(given, named):
    assert named in refusal(parse, **given)
