"""Serve steps of many shapes with Triton's real dispatch on a fake GPU, and print each kernel that warm-up missed."""

import os
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)

import triton
from torch._subclasses.fake_tensor import FakeTensor
from triton.runtime import KernelInterface

from benchmarks.gpu.absent_gpu import AbsentGpu
from tests.support.engines import request
from tests.support.fake_gpu import fake_gpu
from tests.support.fixtures import FIXTURES
from tgi_backends.engine.admission import sequence_for_request
from tgi_backends.engine.generation import Generation
from tgi_backends.engine.loop import StepLoop
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.models import TpPartModel
from tgi_backends.ops.triton.tuning import Tuner
from tgi_backends.text.tokenizer import load_tokenizer

NAMES = ("gguf-llama3-tied", "qwen2-moe", "baichuan-13b", "beacon-llama")
TRAFFIC = ((1, 1), (1, 2), (1, 16), (2, 17), (3, 100), (16, 5), (33, 1), (70, 3))  # requests, and their length


def serve(model, name):
    tokenizer, mailbox = load_tokenizer(FIXTURES / name), Mailbox()
    loop = StepLoop(model, tokenizer.eos_ids, mailbox)
    for count, length in TRAFFIC:
        requests = [request([10 + n] * (length + n % 3), 2 + n % 3, top_k=n % 2) for n in range(count)]
        for one in requests:
            mailbox.open(one.id)
            loop.add(Generation(one, sequence_for_request(model, one), tokenizer))
        while loop.step():
            pass
        outputs = mailbox.take([one.id for one in requests], 0, None)
        assert [output.finish.reason for output in outputs.values()] == ["length"] * count


def late_variants(name, cuda_graphs):
    variants, dispatch = set(), KernelInterface.__getitem__

    def note_instead_of_compiling(*, key, fn, **_):
        variants.add((fn.name, key))
        return True

    triton.knobs.runtime.jit_cache_hook = note_instead_of_compiling
    with (
        fake_gpu(),
        patch.object(KernelInterface, "__getitem__", dispatch),
        # Kernels are compiled for their pointers' alignment.
        patch.object(FakeTensor, "data_ptr", lambda tensor: 4096 + tensor.storage_offset() * tensor.itemsize),
        # As if tuning had found its answers in its cache, and so compiled nothing.
        patch.object(Tuner, "choose", lambda _, shape, candidates, *others: candidates[-1]),
    ):
        limits = {"max_seq_length": None, "max_step_tokens": 128, "max_total_token_num": 2000}
        model = TpPartModel({"weight_dir": FIXTURES / name, "cuda_graphs": cuda_graphs, **limits})
        warm = variants.copy()
        assert warm
        serve(model, name)
    return variants - warm


def main():
    AbsentGpu(90).activate()
    for name in NAMES:
        for cuda_graphs in ([1, 2, 8], [0]):
            for variant in late_variants(name, cuda_graphs):
                print(name, cuda_graphs, *variant, flush=True)


if __name__ == "__main__":
    main()
