"""The engine on the Triton kernels: on a GPU with graphs, and otherwise on a small part of this in the interpreter."""

import multiprocessing
import socket
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.random_model import random_model
from benchmarks.gpu.shapes import MODELS, TOYS
from benchmarks.gpu.synthetic import dequantised
from benchmarks.gpu.targets import WEIGHTS
from tests.gpu.settings import DEVICE, ON_GPU, TRITON
from tests.gpu.test_fixtures import check_exactly, chosen_cases
from tests.support.engines import generate, ids, request, running_engine
from tests.support.fixtures import FIXTURES, cases
from tgi_backends.engine.rank import load_rank
from tgi_backends.layers.builder import Builder
from tgi_backends.models.plan import StepPlan
from tgi_backends.models.tppart import TpPartModel

# Each step gives the sequences' new rows: prompts, decoding, decoding beside a prompt, drafts, and one row alone.
STEPS = [(60, 250, 5), *[(1, 1, 1)] * 5, (1, 1, 1, 70), (1, 1, 130, 1), (3, 1, 2, 4), (1, 1, 1, 1), *[(0, 1)] * 3]
TOY_STEPS = [(5, 2), (1, 1), (1, 2, 3), (0, 1)]
LONGEST_DRAFT = 4


def serve_rank(kvargs):
    rank = load_rank(kvargs)
    try:
        check_exactly(rank.engine, chosen_cases("llama3-tied")) if rank.engine else rank.follow()
    finally:
        rank.close()


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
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


def test_sampling_equals_the_reference_and_never_waits_for_the_gpu():
    def run(**kvargs):
        prompt, count = cases("llama3-tied")[0]["input_ids"], 12 if ON_GPU else 2
        requests = [
            request(
                prompt, count, seed=1, temperature=1.5, top_k=40, top_p=0.9, repetition_penalty=1.3, top_n_tokens=2
            ),
            request(prompt, count, seed=2, typical_p=0.8, min_p=0.01, logit_bias={5: 2.0}, prompt_logprobs=True),
        ]
        with running_engine("llama3-tied", **kvargs) as engine:
            if engine.info.device_type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            try:
                return [(output.finish.reason, ids(output)) for output in generate(engine, *requests)]
            finally:
                if ON_GPU:
                    torch.cuda.set_sync_debug_mode("default")

    assert run(**TRITON) == run(kernels="reference")


def logits_of_steps(kvargs):
    """Feed fixed tokens, so that no near tie can send two runs different ways."""
    runner, generator = TpPartModel(kvargs).runner, torch.Generator().manual_seed(0)
    lengths, logits = [0] * 4, []
    for step in STEPS if ON_GPU else TOY_STEPS:
        plan = StepPlan()
        for sequence, rows in enumerate(step):
            if rows:
                tokens = torch.randint(256, (rows,), generator=generator).tolist()
                first = sequence * TRITON["max_seq_length"] + lengths[sequence]
                outputs = rows if rows <= LONGEST_DRAFT else 1
                plan.add(sequence, tokens, lengths[sequence], range(first, first + rows), rows, outputs)
                lengths[sequence] += rows
        logits.append(runner.run(plan).to("cpu", torch.float32, copy=True))
    return torch.cat(logits)


def assert_close(actual, expected, tolerance):
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def two_layers_of(shape, folder):
    return TRITON | random_model(replace(shape, layers=2 if ON_GPU else 1), folder, DEVICE) | {"data_type": None}


@pytest.mark.parametrize("shape", MODELS if ON_GPU else TOYS[1:], ids=lambda shape: shape.name)
def test_graphs(shape, tmp_path):
    """They equal eager steps and the reference, for every kind of step and as lengths grow."""
    kvargs = two_layers_of(shape, tmp_path)

    graphs = logits_of_steps(kvargs)

    for twin in ({"cuda_graphs": ()}, {"cuda_graphs": (), "kernels": "reference"}):
        assert_close(graphs, logits_of_steps(kvargs | twin), 4e-2 if ON_GPU else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [name for name in WEIGHTS if WEIGHTS[name]])
def test_quantised_weights(weights, tmp_path, monkeypatch):
    """The reference gets the same rounded weights, widened."""
    kvargs = two_layers_of((MODELS if ON_GPU else TOYS)[0], tmp_path) | {"quantize": WEIGHTS[weights]}

    actual = logits_of_steps(kvargs)

    rows = Builder.rows  # widened here, since the reference's own way needs the `gguf` package
    monkeypatch.setattr(Builder, "rows", lambda *arguments, **options: dequantised(rows(*arguments, **options)))
    expected = logits_of_steps(kvargs | {"cuda_graphs": (), "kernels": "reference"})
    # Even a toy runs in 16 bits. FP8 tensor cores round the activations to three bits of mantissa, in eight matmuls.
    assert_close(actual, expected, 0.12 if weights == "fp8" else 4e-2 if ON_GPU else 1e-2)
