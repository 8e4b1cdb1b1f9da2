"""The results, under the headings that TGI's tables have."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tgi_adapter.benchmark.runs import Run

Table = list[list[str]]
Results = Mapping[int, Sequence[Run]]  # by batch size


def latency_table(results: Results) -> Table:
    steps: dict[str, Callable[[Run], float]] = {
        "Prefill": lambda run: run.prefill_seconds,
        "Decode (token)": lambda run: run.decode_seconds / run.new_tokens,
        "Decode (total)": lambda run: run.decode_seconds,
    }
    table = [["Step", "Batch Size", "Average", "Lowest", "Highest", "p50", "p90", "p99"]]
    for step, seconds in steps.items():
        for size, runs in results.items():
            times = [1000 * seconds(run) for run in runs]
            figures = (np.mean(times), *np.percentile(times, [0, 100, 50, 90, 99]))
            table.append([step, str(size), *(f"{figure:.2f} ms" for figure in figures)])
    return table


def throughput_table(results: Results) -> Table:
    steps: dict[str, Callable[[Run], float]] = {
        "Prefill": lambda run: run.prompt_tokens / run.prefill_seconds,
        "Decode": lambda run: run.new_tokens / run.decode_seconds,
    }
    table = [["Step", "Batch Size", "Average", "Lowest", "Highest"]]
    for step, rate in steps.items():
        for size, runs in results.items():
            rates = [size * rate(run) for run in runs]
            figures = (np.mean(rates), min(rates), max(rates))
            table.append([step, str(size), *(f"{figure:.2f} tokens/secs" for figure in figures)])
    return table


def markdown(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
