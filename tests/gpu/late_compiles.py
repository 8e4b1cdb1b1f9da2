"""Serve steps of many shapes with Triton's real dispatch but no card, and print each kernel that warm-up missed."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import torch


def warm_up_as_on_a_card(runner):
    runner.run_largest_step()
    with (
        patch.object(runner, "_device", SimpleNamespace(type="cuda")),
        patch("tgi_backends.models.runner.stage", lambda array, device: torch.from_numpy(array)),
    ):
        runner.warm_up()


def main():
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    from benchmarks.gpu.absent_card import AbsentCard
    from tests.support.engines import generate, request, running_engine
    from tgi_backends.models import loading
    from tgi_backends.ops.triton import TritonOps

    class DryOps(TritonOps):
        def choose(self, logits, choice, token_ids, logprobs):
            super().choose(logits, choice, token_ids, logprobs)
            token_ids.fill_(5)
            logprobs.zero_()

    variants = set()

    def note_instead_of_compiling(*, key, fn, **_):
        variants.add((fn.name, key))
        return True

    AbsentCard(90).activate()
    triton.knobs.runtime.jit_cache_hook = note_instead_of_compiling
    loading.select_ops = lambda kvargs, stored_dtype, device: DryOps(device, torch.float16)
    for name in ("gguf-llama3-tied", "qwen2-moe", "baichuan-13b", "beacon-llama"):
        for buckets in ((), (1, 2, 8)):
            variants.clear()
            with running_engine(name, cuda_graphs=buckets, overlap=True) as engine:
                warm_up_as_on_a_card(engine._model.runner)
                warm = variants.copy()
                generate(engine, request([7], 1))  # stands for a card's one warm-up call of `choose`
                warm |= {variant for variant in variants if variant[0] == "_choose"}
                assert warm
                for count, length in ((1, 1), (1, 2), (1, 16), (2, 17), (3, 100), (16, 5), (33, 1), (70, 32)):
                    prompts = [[10 + index] * (length + index % 3) for index in range(count)]
                    generate(engine, *(request(prompt, 2 + prompt[0] % 5, top_k=prompt[0] % 2) for prompt in prompts))
            for variant in variants - warm:
                print(name, buckets, *variant)


if __name__ == "__main__":
    main()
