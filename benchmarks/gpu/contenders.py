"""Whole models generating greedily: our engine on either set of kernels, and transformers."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.random_model import llama_config, random_model
from benchmarks.gpu.shapes import Shape
from tgi_backends.engine.rank import load_rank
from tgi_backends.engine.requests import Request

Generate = Callable[[Tensor, int], None]  # (prompts, new tokens each); returns when the host has them all
_POLL = 0.02  # seconds, as a router waits between calls when nobody streams


class Speed(NamedTuple):
    single: float  # tokens/s of one request after its first token
    batch: float  # output tokens/s of `requests` at once, prompts included
    requests: int


def measure(contender: str, shape: Shape, device: torch.device, requests: int, tokens: int) -> Speed:
    """Each request has `tokens` in and `tokens` out. The prompts are new each time, so no cache helps."""
    started = _transformers(shape, device) if contender == "transformers" else _engine(contender, shape, device, tokens)
    with started as generate:

        def seconds(count: int, new_tokens: int) -> float:
            prompts = torch.randint(shape.vocabulary, (count, tokens))
            start = time.perf_counter()
            generate(prompts, new_tokens)
            return time.perf_counter() - start

        seconds(1, 2)
        single = (tokens - 1) / (seconds(1, tokens) - seconds(1, 1))
        while True:
            try:
                seconds(requests, 2)
                return Speed(single, requests * tokens / seconds(requests, tokens), requests)
            except torch.OutOfMemoryError:  # transformers does not queue what does not fit
                if requests == 1:
                    raise
                requests //= 2


@contextmanager
def _engine(kernels: str, shape: Shape, device: torch.device, tokens: int) -> Iterator[Generate]:
    with tempfile.TemporaryDirectory() as folder:
        kvargs = random_model(shape, Path(folder), device)
        rank = load_rank(kvargs | {"kernels": kernels, "max_seq_length": 2 * tokens, "mem_fraction": 0.97})
    engine, request_ids = rank.engine, itertools.count()
    assert engine

    def generate(prompts: Tensor, new_tokens: int) -> None:
        requests = [Request(next(request_ids), tuple(ids), new_tokens, ignore_eos=True) for ids in prompts.tolist()]
        for request in requests:
            engine.add(request)
        waiting = {request.id for request in requests}
        while waiting:
            for request_id, output in engine.take(waiting, timeout=1).items():
                if output.finish:
                    if output.finish.generated_tokens != new_tokens:
                        raise RuntimeError(f"A request ended early: {output.finish.text}")
                    waiting.remove(request_id)
            if len(waiting) > 1:
                time.sleep(_POLL)

    try:
        yield generate
    finally:
        rank.close()


@contextmanager
def _transformers(shape: Shape, device: torch.device) -> Iterator[Generate]:
    """Transformers has no Baichuan of its own, so that shape also runs as a Llama."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**llama_config(shape), eos_token_id=None, pad_token_id=0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=shape.dtype).eval()

    def generate(prompts: Tensor, new_tokens: int) -> None:
        ids = prompts.to(device)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False).tolist()

    yield generate
