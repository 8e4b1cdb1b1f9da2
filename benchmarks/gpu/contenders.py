"""The baselines for our engine: itself on the reference ops, and transformers. Both generate greedily."""

import time
from typing import NamedTuple

import torch

from benchmarks.gpu.random_model import llama_config
from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.traffic import serving


class Speed(NamedTuple):
    single: float  # tokens/s of one request after its first token
    batch: float  # output tokens/s of `requests` at once, prompts included
    requests: int


def time_reference(shape: Shape, device: torch.device, requests: int, tokens: int) -> Speed:
    """Each request has `tokens` in and `tokens` out."""
    with serving(shape, device, kernels="reference", max_seq_length=2 * tokens) as client:
        client.all_at_once(requests, 2)
        return Speed(client.one(tokens), client.all_at_once(requests, tokens), requests)


def time_transformers(shape: Shape, device: torch.device, requests: int, tokens: int) -> Speed:
    """Transformers has no Baichuan of its own, so that shape also runs as a Llama."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**llama_config(shape), eos_token_id=None, pad_token_id=0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=shape.dtype).eval()

    def seconds(count: int, new_tokens: int) -> float:
        ids = torch.randint(shape.vocabulary, (count, tokens), device=device)
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False).tolist()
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
