"""The engine's own CPU time for each step, on the padded and overlapped path of a GPU, with every kernel left out."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.gpu.random_model import random_model
from benchmarks.gpu.shapes import MODELS, TOYS
from tgi_backends.engine.admission import sequence_for_request
from tgi_backends.engine.generation import Generation
from tgi_backends.engine.loop import StepLoop
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.engine.rank import quieten_garbage_collector
from tgi_backends.engine.requests import Request
from tgi_backends.models import TpPartModel, loading
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.options.sampling import SamplingParams
from tgi_backends.text.tokenizer import Tokenizer, load_tokenizer

_PROMPT_TOKENS = _NEW_TOKENS = 128
_STEPS = 256


class NoKernels(ReferenceOps):
    captures_buckets = True

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return lambda: None


def step_times(
    model: TpPartModel, tokenizer: Tokenizer, sequences: int, rules: SamplingParams, steady: bool
) -> list[float]:
    """In milliseconds. If `steady`, requests end and arrive in every step; otherwise all only decode."""
    mailbox, rng, ids = Mailbox(), random.Random(0), count()
    loop = StepLoop(model, tokenizer.eos_ids, mailbox)
    token_ids, logprobs = model.runner.sampler.results(model.runner.capacity.output_rows)
    logprobs.fill_(-1)

    def add(new_tokens: int) -> None:
        prompt = tuple(rng.choices(range(model.vocab_size), k=_PROMPT_TOKENS))
        request = Request(next(ids), prompt, replace(rules, max_new_tokens=new_tokens, ignore_eos=True))
        mailbox.open(request.id)
        loop.add(Generation(request, sequence_for_request(model, request), tokenizer))

    for index in range(sequences):
        add(1 + index % _NEW_TOKENS if steady else 4 * _NEW_TOKENS)
    times = []
    for _ in range(_NEW_TOKENS + _STEPS):
        token_ids.random_(model.vocab_size)
        start = time.process_time()  # of every thread, so that a woken thread pool would count
        loop.step()
        times.append(1000 * (time.process_time() - start))
        for output in mailbox.take(mailbox.open_ids(), 0, None).values():  # type: ignore[arg-type]
            if output.finish:
                add(_NEW_TOKENS)
    return times[-_STEPS:]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    sequences = parser.parse_args().sequences
    shape, cpu = replace(TOYS[0], layers=1, vocabulary=MODELS[0].vocabulary), torch.device("cpu")
    limits = {"max_total_token_num": 1024 * sequences, "max_seq_length": 1024, "overlap": True}
    with tempfile.TemporaryDirectory() as folder:
        with patch.object(loading, "select_ops", lambda *_: NoKernels(cpu, torch.float32)):
            model = TpPartModel(random_model(shape, Path(folder), cpu) | limits)
        tokenizer = load_tokenizer(folder)
    for token_id in range(tokenizer.vocab_size):  # as in a server that has run for a while
        tokenizer.plain_text(token_id)
    quieten_garbage_collector()
    print(f"{f'{sequences} sequences, ms a step':<40}{'median':>8}{'mean':>8}")
    for traffic, steady in (("decoding", False), ("steady arrivals", True)):
        for name, rules in (("greedy", SamplingParams()), ("top-p", SamplingParams(temperature=0.8, top_p=0.9))):
            times = step_times(model, tokenizer, sequences, rules, steady)
            print(f"{f'{traffic}, {name}':<40}{statistics.median(times):>8.2f}{statistics.mean(times):>8.2f}")


if __name__ == "__main__":
    main()
