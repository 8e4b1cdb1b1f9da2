"""The engine on the Triton kernels: on a card with graphs, and otherwise on a small part of this in the interpreter."""

import multiprocessing
import socket
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.random_model import random_model
from benchmarks.gpu.shapes import MODELS, TOYS
from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tgi_backends.engine.rank import load_rank
from tgi_backends.models.tppart import TpPartModel

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_CARD else torch.device("cpu")
TRITON = {
    "device": DEVICE.type,
    "kernels": "triton",
    "data_type": "float32",
    "max_total_token_num": 4096,
    "max_seq_length": 512,
    "max_step_tokens": 512,
    "cuda_graphs": (1, 4, 16),
    "overlap": True,
}
if not ON_CARD:
    TRITON["cuda_graphs"] = (2,)
GENERATING = ["baichuan-13b", "baichuan-7b", "baichuan2-13b", "beacon-llama", "gguf-llama3-tied", "qwen2-moe"]


def check_cases(engine, name):
    chosen, most_tokens = (cases(name), None) if ON_CARD else (cases(name)[:1], 3)
    expected = [(case["generated_ids"][:most_tokens], case["logprobs"][:most_tokens]) for case in chosen]
    requests = [request(case["input_ids"], len(tokens)) for case, (tokens, _) in zip(chosen, expected, strict=True)]
    for output, (tokens, scores) in zip(generate(engine, *requests), expected, strict=True):
        assert ids(output) == tokens
        assert logprobs(output) == pytest.approx(scores, abs=TOLERANCE)


@pytest.mark.parametrize("name", ["llama3-tied", *(GENERATING if ON_CARD else [])])
def test_fixture(name):
    if name.startswith("gguf"):
        pytest.importorskip("gguf")
    with running_engine(name, **TRITON) as engine:
        check_cases(engine, name)


def test_embedding_fixture():
    chosen = cases("mistral-embedding")[: None if ON_CARD else 1]
    with running_engine("mistral-embedding", **TRITON) as engine:
        for case, state in zip(chosen, engine.embed([case["input_ids"] for case in chosen]), strict=True):
            assert state / (state**2).sum() ** 0.5 == pytest.approx(case["embedding"], abs=TOLERANCE)


def serve_rank(kvargs):
    rank = load_rank(kvargs)
    try:
        check_cases(rank.engine, "llama3-tied") if rank.engine else rank.follow()
    finally:
        rank.close()


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a card for each rank")
@pytest.mark.slow
def test_two_ranks_with_collectives_in_their_graphs():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = {"world_size": 2, "master_addr": "127.0.0.1", "master_port": listener.getsockname()[1]}
    kvargs = TRITON | meeting | {"weight_dir": str(FIXTURES / "llama3-tied")}
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=serve_rank, args=(kvargs | {"tp_rank": rank},)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(150)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_sampling_with_every_adjustment_equals_the_reference_and_never_waits_for_the_card():
    def run(**kvargs):
        prompt, count = cases("llama3-tied")[0]["input_ids"], 12 if ON_CARD else 2
        requests = [
            request(prompt, count, seed=1, temperature=1.5, top_k=40, top_p=0.9, repetition_penalty=1.3, top_n=2),
            request(prompt, count, seed=2, typical_p=0.8, min_p=0.01, logit_bias={5: 2.0}, prompt_logprobs=True),
        ]
        with running_engine("llama3-tied", **kvargs) as engine:
            if engine.info.device_type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            try:
                return [(output.finish.reason, ids(output)) for output in generate(engine, *requests)]
            finally:
                if ON_CARD:
                    torch.cuda.set_sync_debug_mode("default")

    assert run(**TRITON) == run(kernels="reference")


def decoding_logits(kvargs, prompt_lengths, steps):
    """Feed fixed tokens, so that no near tie can send two runs different ways."""
    model = TpPartModel(kvargs)
    tokens = torch.randint(256, (sum(prompt_lengths),), generator=torch.Generator().manual_seed(0))
    lengths, rows = torch.tensor(prompt_lengths), model.req_manager.alloc(len(prompt_lengths))
    logits = [model.forward(0, 0, 0, tokens, rows, lengths, lengths)]
    for step in range(1, steps + 1):
        active = len(lengths) if step <= steps // 2 else 1  # a padded bucket, then another graph
        fed = tokens[step : step + active]
        logits.append(model.forward(0, 0, 0, fed, rows[:active], lengths, lengths[:active] + step, is_prefill=False))
    return torch.cat(logits).cpu()


@pytest.mark.parametrize("shape", MODELS if ON_CARD else TOYS[1:], ids=lambda shape: shape.name)
def test_graphs_equal_eager_steps_and_the_reference_as_lengths_grow(shape, tmp_path):
    kvargs = TRITON | random_model(replace(shape, layers=2), tmp_path, DEVICE) | {"data_type": None}
    sequences = ([60, 250, 5], 16) if ON_CARD else ([5, 2, 3], 2)

    graphs = decoding_logits(kvargs | {"cuda_graphs": (1, 4)}, *sequences)

    for twin in ({"cuda_graphs": ()}, {"cuda_graphs": (), "kernels": "reference"}):
        expected = decoding_logits(kvargs | twin, *sequences)
        assert ((graphs - expected).norm(dim=1) / expected.norm(dim=1)).max() < (4e-2 if ON_CARD else 1e-4)
