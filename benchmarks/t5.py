"""Sixteen clients of a T5 model over HTTP, beside transformers' `generate` on full batches of sixteen."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.load import Run, run_workload
from benchmarks.machine import Machine
from benchmarks.rounds import alternate, table
from benchmarks.servers import lightshard
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, Workload
from tgi_backends.common.errors import LoadError
from tgi_backends.hub.locate import locate_model


class Peer:
    """It gets the easier job: no HTTP, no streaming, and batches that need no padding."""

    def __init__(self, model: Path, dtype: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self._model: Any = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=dtype)
        self._model.generation_config.eos_token_id = None

    def run(self, workload: Workload, prompts: list[str]) -> Run:
        run, started = Run(workload), time.perf_counter()
        for first in range(0, len(prompts), workload.clients):
            batch = self._tokenizer(prompts[first : first + workload.clients], padding=True, return_tensors="pt")
            output = self._model.generate(**batch, max_new_tokens=workload.new_tokens, do_sample=False)
            self._tokenizer.batch_decode(output)
            run.generated_tokens += output[:, 1:].numel()  # after the start token
        run.seconds = time.perf_counter() - started
        return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for both")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    arguments = parser.parse_args()
    model, machine = locate_model(arguments.model, report=print), Machine()
    torch.set_num_threads(machine.threads)
    prompts, peer, workload = Prompts(model), Peer(model, arguments.dtype), WORKLOADS["batch"]
    with lightshard(model, "--dtype", arguments.dtype) as server:
        contenders: list[Callable[[Workload, list[str]], Run]] = [partial(run_workload, server.url), peer.run]
        for run in contenders:
            run(WARM_UP, prompts.of(WARM_UP))

        def timed(index: int) -> Run:
            return contenders[index](workload, prompts.of(workload))

        ours, theirs = alternate([partial(timed, 0), partial(timed, 1)], arguments.rounds)
    row = [arguments.dtype, f"{ours.rate:.0f}", f"{theirs.rate:.0f}", f"**{ours.rate / theirs.rate:.2f}x**"]
    print(f"\n{machine.describe()}\n\n{table(['Weights', 'Ours, tokens/s', 'transformers', 'Ratio'], [row])}")


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        raise SystemExit(str(error)) from None
