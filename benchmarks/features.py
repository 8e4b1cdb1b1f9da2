"""What each feature costs or gains: Lightshard with it beside Lightshard without it, over HTTP."""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.adapters import write_adapter
from benchmarks.load import Run, run_workload
from benchmarks.memory import FIXTURES
from benchmarks.rounds import alternate, table
from benchmarks.servers import Server, lightshard
from benchmarks.serving import DEFAULT_MODEL
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, Workload
from tgi_backends.hub.locate import locate_model
from tgi_backends.models import TpPartModel
from tgi_backends.models.inputs import Shape
from tgi_backends.models.plan import StepPlan
from tgi_backends.ops.cpu import default_threads

Rows = Iterator[list[str]]

_SINGLE, _PREFILL = WORKLOADS["single"], WORKLOADS["prefill"]
_DECODING = Workload("16 clients", clients=16, requests=16, own_prompt=8, new_tokens=64)
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
# Long enough that no request reaches its end.
_PEOPLE = {"type": "array", "minItems": 50, "items": {"properties": _PERSON, "required": list(_PERSON)}}
_SCHEMA = {"type": "object", "properties": {"people": _PEOPLE}, "required": ["people"]}


class Bench:
    def __init__(self, model: Path, plain: Server, rounds: int) -> None:
        self._model, self._plain, self._rounds = model, plain, rounds
        self._prompts = Prompts(model)
        self._run(plain, WARM_UP)

    def sampling(self) -> Rows:
        top_p = {"temperature": 0.8, "top_p": 0.9}
        schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": _SCHEMA}}}
        variants = [partial(self._run, self._plain, _DECODING, options) for options in ({}, top_p, schema)]
        greedy, sampled, constrained = alternate(variants, self._rounds)
        yield _versus("Top-p 0.9 beside greedy, 16 clients", sampled, greedy)
        yield _versus("JSON schema beside free text, 16 clients", constrained, greedy)

    def sharding(self) -> Rows:
        with lightshard(self._model, "--num-shard", "2") as server:
            self._run(server, WARM_UP)
            runs = alternate([partial(self._run, one, _SINGLE) for one in (server, self._plain)], self._rounds)
        yield _versus("2 shards beside 1 on the same cores, `single`", *runs)

    def adapters(self) -> Rows:
        batch = WORKLOADS["batch"]
        with TemporaryDirectory() as folder:
            flag = ",".join(f"{name}={write_adapter(self._model, Path(folder, name), rank=16)}" for name in "abcd")
            with lightshard(self._model, "--lora-adapters", flag) as server:
                self._run(server, WARM_UP)
                adapted = partial(self._run, server, batch, *({"model": name} for name in "abcd"))
                runs = alternate([adapted, partial(self._run, self._plain, batch)], self._rounds)
        yield _versus("`batch` over four rank-16 adapters on every matrix, beside a server with none", *runs)

    def transformers(self) -> Rows:
        torch.set_num_threads(default_threads())
        peer = AutoModelForCausalLM.from_pretrained(self._model, dtype=torch.float32)

        def generate() -> Run:
            started = time.perf_counter()
            for prompt in torch.randint(peer.config.vocab_size, (_PREFILL.requests, 1, _PREFILL.own_prompt)):
                peer.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1, do_sample=False)
            return Run(_PREFILL, time.perf_counter() - started, _PREFILL.requests * _PREFILL.own_prompt)

        runs = alternate([partial(self._run, self._plain, _PREFILL), generate], self._rounds)
        yield _versus("`prefill` beside transformers in float32 with no server", *runs)

    def growth(self) -> Rows:
        for clients, context in ((1, 16), (10, 16), (100, 16), (1, 400), (1, 4000)):
            run = self._run(self._plain, Workload("growth", clients, clients, context, new_tokens=32))
            gap = 1000 * sum(run.gaps) / len(run.gaps)
            result = f"{run.rate:.1f} tokens/s; first token {run.first_token_ms:.0f} ms; {gap:.1f} ms a token after it"
            yield [f"{clients} x {context} prompt tokens, 32 new", result]

    def neighbours(self) -> Rows:
        long = Workload("long", clients=1, requests=1, own_prompt=2048, new_tokens=1)
        gaps: list[float] = []

        def beside_streams() -> Run:
            mixed = Workload("mixed", clients=5, requests=5, own_prompt=16, new_tokens=128)
            run = run_workload(self._plain.url, mixed, [*self._prompts.of(mixed)[1:], *self._prompts.of(long)])
            gaps.append(run.p99_gap_ms)
            return Run(long, max(run.first_token_delays), long.own_prompt)

        runs = alternate([beside_streams, lambda: self._run(self._plain, long)], self._rounds)
        yield _versus("A 2048-token prompt beside 4 streams, and alone", *runs)
        yield ["Those streams", f"p99 gap {statistics.median(gaps):.0f} ms"]

    def overhead(self) -> Rows:
        """A stream's pace over HTTP, beside replays of one captured decoding step with nothing in between."""
        runner = TpPartModel({"weight_dir": self._model, "max_total_token_num": 1024}).runner
        context = range(_SINGLE.own_prompt + _SINGLE.new_tokens // 2)
        prompt, step = StepPlan(), StepPlan()
        prompt.add(0, context, 0, context, len(context), outputs=1)
        step.add(0, [0], len(context), [len(context)], len(context), outputs=1)
        runner.run(prompt)
        runner.run(step)
        replay = runner.replay(Shape(tokens=1, sequences=1, outputs=1, decode_count=1, longest_query=1))

        def kernels_alone() -> Run:
            return Run(_SINGLE, timeit(replay, number=_SINGLE.new_tokens), generated_tokens=_SINGLE.new_tokens)

        def streamed() -> Run:
            gaps = self._run(self._plain, _SINGLE).gaps
            return Run(_SINGLE, sum(gaps), generated_tokens=len(gaps))

        yield _versus(
            "One stream over HTTP beside the kernels alone", *alternate([streamed, kernels_alone], self._rounds)
        )

    def host(self) -> Rows:
        """On a model too small to matter, Python, gRPC and HTTP are all that is left."""
        tiny = FIXTURES / "llama3-tied"
        prompts = Prompts(tiny)

        def run(workload: Workload) -> Run:
            return run_workload(server.url, workload, prompts.of(workload))

        with lightshard(tiny, env={"LIGHTSHARD_THREADS": "1"}) as server:
            run(WARM_UP)
            for clients in (1, 128):
                workload = Workload("host", clients, clients, own_prompt=4, new_tokens=256)
                (median,) = alternate([partial(run, workload)], self._rounds)
                step = f"{1000 * clients / median.rate:.2f} ms a step; p99 gap {median.p99_gap_ms:.1f} ms"
                yield [f"A tiny model, {clients} at a time", f"{median.rate:.0f} tokens/s; {step}"]

    def _run(self, server: Server, workload: Workload, *options: dict[str, Any]) -> Run:
        return run_workload(server.url, workload, self._prompts.of(workload), *options)


def _versus(case: str, run: Run, baseline: Run) -> list[str]:
    return [case, f"**{run.rate / baseline.rate:.2f}x** ({run.rate:.1f} and {baseline.rate:.1f} tokens/s)"]


def main() -> None:
    parts = [name for name in vars(Bench) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = locate_model(arguments.model, report=print)
    with lightshard(model) as plain:
        bench = Bench(model, plain, arguments.rounds)
        print(table(["Case", "Result"], [row for part in arguments.only or parts for row in getattr(bench, part)()]))


if __name__ == "__main__":
    main()
