"""The model classes as a LightLLM caller uses them."""

import pickle
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from loguru import logger
from safetensors.torch import load_file

from tests.support.baichuan import next_logprobs
from tests.support.engines import generate, ids, request
from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tests.support.tiny_models import make_model, random_prompt
from tgi_backends import models
from tgi_backends.architectures.registry import FAMILIES
from tgi_backends.engine.rank import load_rank
from tgi_backends.models import Baichuan13bTpPartModel, LlamaTpPartModel, LoadError, TpPartModel, families, tppart

BAICHUAN_PROMPTS = [case["input_ids"] for case in cases("baichuan-13b")]


def kvargs(name, **more):
    base = {"tp_rank": 0, "world_size": 1, "max_total_token_num": 2000, "data_type": "float32", "device": "cpu"}
    return {**base, "weight_dir": str(FIXTURES / name), **more}


def forward(model, tokens, rows, lengths, is_prefill):
    lengths = torch.tensor(lengths, dtype=torch.int32)
    total, starts = int(lengths.sum()), lengths.cumsum(0) - lengths
    return model.forward(len(rows), total, int(lengths.max()), tokens, rows, starts, lengths, is_prefill=is_prefill)


def assert_decodes(model, expected):
    rows, lengths = model.req_manager.alloc(len(expected)), [len(case["input_ids"]) for case in expected]
    tokens = torch.tensor([token for case in expected for token in case["input_ids"]])
    for step in range(6):
        fed = [length + step for length in lengths]
        logprobs, tokens = forward(model, tokens, rows, fed, is_prefill=step == 0).log_softmax(-1).max(-1)
        assert tokens.tolist() == [case["generated_ids"][step] for case in expected]
        assert logprobs.tolist() == pytest.approx([case["logprobs"][step] for case in expected], abs=TOLERANCE)
    assert model.mem_manager.can_use_mem_size == 2000 - sum(fed)
    for row, length in zip(rows, fed, strict=True):
        model.req_manager.free(row, model.req_manager.req_to_token_indexs[row, :length])
    assert model.mem_manager.can_use_mem_size == 2000


@pytest.mark.parametrize("mode", [None, "", [""], [], " , ", "triton_flashdecoding"])
def test_baichuan_takes_an_empty_mode_in_any_form(mode):
    assert_decodes(Baichuan13bTpPartModel(kvargs("baichuan-13b", mode=mode)), cases("baichuan-13b"))


@pytest.mark.slow
def test_every_rank_gets_the_logits_of_padded_steps():
    script = (
        "import sys; from tests.backends.models.test_tppart import *\n"
        "shard = {'tp_rank': sys.argv[1], 'world_size': 2, 'master_port': sys.argv[2]}\n"
        "model = TpPartModel(kvargs('baichuan-13b', kernels='reference', cuda_graphs=[8], **shard))\n"
        "assert_decodes(model, cases('baichuan-13b'))"
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank, port], cwd=FIXTURES.parents[1]) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_weight_dict_stands_in_for_the_files(tmp_path):
    (tmp_path / "config.json").write_bytes((FIXTURES / "llama3-tied/config.json").read_bytes())
    weights = load_file(FIXTURES / "llama3-tied/model.safetensors")
    assert_decodes(LlamaTpPartModel(kvargs(tmp_path, weight_dict=weights, max_step_tokens=3)), cases("llama3-tied"))
    del weights["model.norm.weight"]
    with pytest.raises(LoadError, match=r"model\.norm\.weight"):
        LlamaTpPartModel(kvargs(tmp_path, weight_dict=weights))


def test_every_prompt_row_can_give_logits(tmp_path):
    reference, prompt = make_model(tmp_path), torch.tensor(random_prompt(40))
    model = TpPartModel(kvargs(tmp_path, return_all_prompt_logprobs=True, max_step_tokens=16))
    logits = forward(model, prompt, model.req_manager.alloc(1), [40], is_prefill=True)
    torch.testing.assert_close(logits, reference(prompt[None]).logits[0], atol=TOLERANCE, rtol=0)


def baichuan_logprobs(model):
    """Of every token that could follow each of the fixture's prompts."""
    rows = [
        forward(model, torch.tensor(prompt), model.req_manager.alloc(1), [len(prompt)], is_prefill=True).log_softmax(-1)
        for prompt in BAICHUAN_PROMPTS
    ]
    return torch.cat(rows)


def in_transformers(**rounding):
    return next_logprobs(FIXTURES / "baichuan-13b", BAICHUAN_PROMPTS, **rounding)


def in_int8(vectors):
    step = vectors.abs().amax(-1, keepdim=True) / 127
    return (vectors / step).round() * step


def test_the_reference_for_narrow_types_agrees_with_baichuans_own_code():
    for row, case in zip(in_transformers(), cases("baichuan-13b"), strict=True):
        assert float(row[case["generated_ids"][0]]) == pytest.approx(case["logprobs"][0], abs=TOLERANCE)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_cost_about_what_they_cost_transformers_under_alibi(kernels, dtype):
    exact, model = in_transformers(), TpPartModel(kvargs("baichuan-13b", kernels=kernels, data_type=dtype))
    ours, theirs = (
        (baichuan_logprobs(model) - exact).abs(),
        (in_transformers(dtype=getattr(torch, dtype)) - exact).abs(),
    )
    assert ours.mean() < 1.5 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("setting", "stored"),
    [
        ({"mode": "triton_int8kv"}, in_int8),
        ({"mode": "ppl_int8kv"}, in_int8),
        ({"kv_cache_dtype": "fp8_e4m3fn"}, lambda vectors: vectors.to(torch.float8_e4m3fn)),
        ({"kv_cache_dtype": "fp8_e5m2"}, lambda vectors: vectors.to(torch.float8_e5m2)),
    ],
)
def test_an_8_bit_cache_matches_transformers_on_the_same_rounding_under_alibi(kernels, setting, stored):
    model = TpPartModel(kvargs("baichuan-13b", kernels=kernels, **setting))
    assert model.mem_manager.kv_buffer[0].element_size() == 1
    # The mean, since an entry that lies halfway between two 8-bit values may go either way.
    assert (baichuan_logprobs(model) - in_transformers(stored=stored)).abs().mean() < TOLERANCE


def test_a_class_refuses_another_family():
    with pytest.raises(LoadError, match="is a baichuan 7b model"):
        Baichuan13bTpPartModel(kvargs("baichuan-7b"))


def test_every_family_has_a_class_that_can_be_sent_to_another_process():
    for family in FAMILIES.values():
        name = f"{family.class_prefix}TpPartModel"
        assert name in models.__all__
        assert pickle.loads(pickle.dumps(getattr(models, name))) is getattr(models, name)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("baichuan-13b", "Baichuan13bTpPartModel"),
        ("baichuan-7b", "Baichuan7bTpPartModel"),
        ("beacon-llama", "LlamaTpPartModel"),
        ("gguf-llama3-tied", "LlamaTpPartModel"),
        ("qwen2-moe", "Qwen2MoeTpPartModel"),
    ],
)
def test_a_shard_builds_its_familys_class_and_the_engine_steps_it(monkeypatch, name, class_name):
    opened, lines, case = Mock(wraps=families.open_checkpoint), [], cases(name)[0]
    for module in (families, tppart):
        monkeypatch.setattr(module, "open_checkpoint", opened)
    sink = logger.add(lambda message: lines.append(message.record["message"]))
    rank = load_rank(kvargs(name))
    logger.remove(sink)
    rank.model.step = Mock(wraps=rank.model.step)
    (output,) = generate(rank.engine, request(case["input_ids"], 3))
    rank.close()
    assert type(rank.model) is getattr(models, class_name)
    assert f"Building {class_name}" in lines
    assert (ids(output), opened.call_count) == (case["generated_ids"][:3], 1)
    assert rank.model.step.call_count >= 3


def test_each_argument_of_forward_is_honoured_or_refused():
    model, expected = LlamaTpPartModel(kvargs("llama3-tied")), cases("llama3-tied")[0]
    right = {"batch_size": 2, "total_token_num": 8, "max_len_in_batch": 4, "b_req_idx": model.req_manager.alloc(2)}
    right |= {"input_ids": torch.tensor(2 * expected["input_ids"]), "b_seq_len": torch.tensor([4, 4])}
    right |= {"b_start_loc": torch.tensor([0, 4])}
    for name, value in [
        ("batch_size", 1),
        ("total_token_num", 2),
        ("max_len_in_batch", 3),
        ("b_start_loc", torch.tensor([4, 0])),
        ("b_req_idx", torch.tensor([1, 1])),
        ("input_ids", right["input_ids"].view(2, 4)),
        ("b_seq_len", torch.tensor([4.0, 4.0])),
        ("multimodal_params", [{"images": []}, {"images": [{"token_id": 600}]}]),
        ("multimodal_params", [SimpleNamespace(images=[object()])]),
        ("multimodal_params", False),  # `is_prefill` in the wrong place
    ]:
        with pytest.raises(ValueError, match=name):
            model.forward(**right | {name: value})
    assert model.mem_manager.can_use_mem_size == 2000
    for alike in [
        {"max_len_in_batch": 5120, "batch_size": torch.tensor(2)},
        {"total_token_num": None, "b_start_loc": None},
        {"multimodal_params": []},
        {"multimodal_params": [{"images": []}, SimpleNamespace(images=[])]},
    ]:
        assert model.forward(**right | alike).argmax(-1).tolist() == 2 * expected["generated_ids"][:1]


def test_misuse_is_refused_and_changes_nothing():
    model = TpPartModel(kvargs("llama3-tied", max_total_token_num=20, max_seq_length=16))
    rows = model.req_manager.alloc(2)
    for tokens, lengths, message in [
        ([1] * 24, [12, 12], "24 KV slots are needed and 20 are free"),
        ([1] * 18, [17, 1], "from 1 to 16"),
        ([1, 576], [1, 1], "from 0 to 575"),
        ([1], [1, 1], "calls for 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            forward(model, torch.tensor(tokens), rows, lengths, is_prefill=True)
    slots = model.mem_manager.alloc(6)
    model.mem_manager.free(slots[[1, 3, 4]])
    with pytest.raises(ValueError, match="free already"):
        model.mem_manager.free(slots[:2])
    assert model.mem_manager.can_use_mem_size == 17
    assert model.mem_manager.alloc_contiguous(2)[1:] == (3, 5)
    assert model.mem_manager.alloc_contiguous(15) is None


def test_decoding_needs_the_earlier_tokens_in_its_row():
    model, case = TpPartModel(kvargs("llama3-tied")), cases("llama3-tied")[0]
    manager, length = model.req_manager, len(case["input_ids"])
    table, token = manager.req_to_token_indexs, torch.tensor(case["generated_ids"][:1])
    table.zero_()  # as fresh memory often is, which names a real slot
    own, other = manager.alloc(1), manager.alloc(1)

    def assert_refused(row, seq_len):
        free = model.mem_manager.can_use_mem_size
        with pytest.raises(ValueError, match=f"Row {int(row)} .* Prefill it first"):
            forward(model, token, row, [seq_len], is_prefill=False)
        assert model.mem_manager.can_use_mem_size == free

    forward(model, torch.tensor(case["input_ids"]), own, [length], is_prefill=True)
    assert_refused(other, length + 1)
    assert_refused(torch.tensor([9]), length + 1)  # never allocated
    assert_refused(own, length + 2)
    table[other, :length] = table[own, :length]  # as a caller shares a prefix
    assert forward(model, token, other, [length + 1], is_prefill=False).argmax() == case["generated_ids"][1]
    manager.free_req(other)
    assert_refused(manager.alloc(1), length + 1)
    manager.free_token(table[own, :length])
    assert_refused(own, length + 1)
