"""What rank 0 says once it has loaded."""

import json

import pytest
from loguru import logger

from tests.launcher.running import LLAMA
from tgi_adapter.summary import log_summary
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import kvargs_of
from tgi_backends.options.modes import idle_mode_notes, read_mode_variable
from tgi_backends.options.schema import Options

IDLE = [
    "ppl_fp16",
    "ppl_fp16_flashdecoding",
    "triton_flashdecoding",
    "triton_gqa_attention",
    "triton_gqa_flashdecoding",
]


def summary(**given):
    options = Options(model_id=str(LLAMA), dtype="float32", max_batch_total_tokens=8192, max_total_tokens=100, **given)
    model, lines = TpPartModel(kvargs_of(options) | {"device": "cpu"}), []
    sink = logger.add(lambda message: lines.append(message.record["message"]))
    log_summary(model, options)
    logger.remove(sink)
    return lines


def test_flags_that_hold_leave_only_the_limits():
    config = json.loads((LLAMA / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    size = 8192 * config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head * 4
    assert summary(max_input_tokens=60, max_batch_prefill_tokens=512, max_batch_size=8) == [
        "Limits: 60 input tokens and 100 total tokens a request, 512 tokens a step, 8 requests running at once",
        f"KV cache: 8192 tokens, {size / 2**20:.1f} MiB",
        "Adapters: none",
    ]


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({}, []),
        ({"max_batch_prefill_tokens": 4096}, ["--max-batch-prefill-tokens 4096 is lowered to 512"]),
        ({"max_batch_size": 1000}, ["--max-batch-size 1000 is lowered to 256"]),
        ({"max_batch_size": 64, "max_batch_prefill_tokens": 32}, ["--max-batch-size 64 is lowered to 32"]),
    ],
)
def test_lowered_flags_say_so(given, told):
    assert [line.split(",")[0] for line in summary(**given) if line.startswith("--")] == told


def test_idle_modes_say_so():
    assert [line.split()[1] for line in summary(mode=IDLE) if "has no effect" in line] == IDLE
    assert idle_mode_notes(["triton_int8kv", "triton_int4weight", "g128"]) == []
    assert "ppl_fp16 takes precedence" in idle_mode_notes(["triton_int8kv", "ppl_fp16"])[0]


@pytest.mark.parametrize(
    ("text", "kept", "stray"),
    [
        ("", "", ""),
        ("Triton_INT8KV\r", "triton_int8kv", ""),
        ("Production", "", "production"),
        ("a,ppl_fp16", "ppl_fp16", "a"),
    ],
)
def test_the_variable_keeps_its_modes_and_names_the_rest(text, kept, stray):
    modes, warning = read_mode_variable(text)
    assert modes == kept
    assert repr(stray) in warning if stray else warning is None
