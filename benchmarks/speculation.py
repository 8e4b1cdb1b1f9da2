"""What speculation gains where its guesses are good, and costs where they are not: beside a server without it."""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx

from benchmarks.load import Run, run_workload
from benchmarks.rounds import alternate, table
from benchmarks.servers import Server, lightshard
from benchmarks.serving import DEFAULT_MODEL
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, Workload
from tgi_backends.hub.locate import locate_model

Rows = Iterator[list[str]]

_CHATS = (
    "Explain how vaccines work to a ten-year-old.",
    "I have three days in Lisbon. What should I see?",
    "Write a Python function that tells whether a number is prime, and explain it.",
    "My sister is angry because I forgot her birthday. What can I do?",
)
_CHAT = Workload("chat", clients=1, requests=1, own_prompt=0, new_tokens=64)
_PASSAGE = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()[200:360])
# Greedy text after random words soon repeats itself, which would be hits.
_NEVER_REPEATS = {"temperature": 1.5}


class Bench:
    def __init__(self, model: Path, plain: Server, speculating: Server, rounds: int) -> None:
        self._prompts, self._servers, self._rounds = Prompts(model), (speculating, plain), rounds
        for server in self._servers:
            self._run(WARM_UP, server)

    def chat(self) -> Rows:
        """Each question is asked once, so that no prompt is cached."""
        totals, before = {server: Run(_CHAT) for server in self._servers}, self._counts()
        for index, question in enumerate(_CHATS):
            answers = {_ask(server, question, totals[server]) for server in self._servers[:: -1 if index % 2 else 1]}
            if len(answers) > 1:
                raise SystemExit(f"The answers differ: {answers}")
        with_it, without = totals.values()
        yield self._row("Chat, one request at a time", with_it, without, before)

    def copying(self) -> Rows:
        def copy(server: Server) -> Run:
            prompt = f"Text{self._prompts.text(2)}: {_PASSAGE}\n\nThe same text again: {_PASSAGE[:40]}"
            return run_workload(server.url, replace(WORKLOADS["single"], name="copy", requests=1), [prompt])

        yield self._compare("Copying the prompt, whose reading is part of the time", copy)

    def misses(self) -> Rows:
        for clients, new_tokens in ((1, 128), (16, 48)):
            workload = Workload("misses", clients, clients, own_prompt=16, new_tokens=new_tokens)
            yield self._compare(f"Text that never repeats, {clients} at a time", partial(self._run, workload))

    def _run(self, workload: Workload, server: Server) -> Run:
        return run_workload(server.url, workload, self._prompts.of(workload), _NEVER_REPEATS)

    def _compare(self, case: str, run: Callable[[Server], Run]) -> list[str]:
        before = self._counts()
        with_it, without = alternate([partial(run, server) for server in self._servers], self._rounds)
        return self._row(case, with_it, without, before)

    def _row(self, case: str, run: Run, plain: Run, before: tuple[float, float]) -> list[str]:
        accepted, checked = (now - then for now, then in zip(self._counts(), before, strict=True))
        speed = f"**{run.rate / plain.rate:.2f}x** ({run.rate:.1f} and {plain.rate:.1f} tokens/s)"
        return [case, speed, f"{accepted:.0f} of {checked:.0f}"]

    def _counts(self) -> tuple[float, float]:
        lines = httpx.get(f"{self._servers[0].url}/metrics", trust_env=False).text.splitlines()
        values = dict(line.rsplit(" ", 1) for line in lines if line)
        return float(values["tgi_accepted_draft_tokens"]), float(values["tgi_draft_tokens"])


def _ask(server: Server, question: str, total: Run) -> str:
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": _CHAT.new_tokens}
    started = time.perf_counter()
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=None, trust_env=False).json()
    total.seconds += time.perf_counter() - started
    total.generated_tokens += reply["usage"]["completion_tokens"]
    return str(reply["choices"][0]["message"]["content"])


def main() -> None:
    parts = [name for name in vars(Bench) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-model", help="Unset: n-grams.")
    parser.add_argument("--speculate", default="8")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = locate_model(arguments.model, report=print)
    flags = ["--speculate", arguments.speculate]
    flags += ["--draft-model", arguments.draft_model] if arguments.draft_model else []
    with lightshard(model) as plain, lightshard(model, *flags) as speculating:
        bench = Bench(model, plain, speculating, arguments.rounds)
        rows = [row for part in arguments.only or parts for row in getattr(bench, part)()]
    print(table([f"With `{' '.join(flags)}`", "Beside none", "Guesses accepted"], rows))


if __name__ == "__main__":
    main()
