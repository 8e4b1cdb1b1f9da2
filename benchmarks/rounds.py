"""Comparing servers fairly on a noisy machine: in alternating rounds, by medians."""

import sys
from collections.abc import Callable, Iterable, Sequence

from benchmarks.load import Run


def alternate(contenders: Sequence[Callable[[], Run]], rounds: int) -> list[Run]:
    """Each contender's median run. The order is reversed in every other round."""
    runs: list[list[Run]] = [[] for _ in contenders]
    for index in range(rounds):
        for contender, results in list(zip(contenders, runs, strict=True))[:: -1 if index % 2 else 1]:
            results.append(contender())
    for results in runs:
        print(results[0].workload.name, *(f"{run.rate:.1f}" for run in results), file=sys.stderr)
    return [sorted(results, key=lambda run: run.rate)[(rounds - 1) // 2] for results in runs]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
