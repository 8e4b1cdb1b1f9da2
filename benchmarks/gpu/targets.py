"""The speeds that the Llama-3.1-8B shape should reach on an H100."""

import math
from collections.abc import Mapping

# The kinds of weights that are timed, and the `--quantize` that gives each.
WEIGHTS = {"16-bit": None, "4-bit": "bitsandbytes-nf4", "int8": "eetq", "fp8": "fp8"}

ONE = "one request, tokens/s"
BANDWIDTH = "one request, % of memory bandwidth"
BATCH = "full batch, output tokens/s"
WORST_GAP = "long prompt: worst gap of running streams, ms"


def compare(figures: Mapping[str, Mapping[str, float]]) -> tuple[str, bool]:
    """A table of the figures, given by kind of weights, beside their targets; and whether a measured one missed."""

    def figure(weights: str, name: str) -> float:
        return figures.get(weights, {}).get(name, math.nan)

    rows = (
        (BANDWIDTH, figure("16-bit", BANDWIDTH), "at least", 85),
        (BATCH, figure("16-bit", BATCH), "at least", 17_000),
        ("one request, 4-bit over 16-bit", figure("4-bit", ONE) / figure("16-bit", ONE), "at least", 2.2),
        (WORST_GAP, figure("16-bit", WORST_GAP), "at most", 50),
    )
    lines, any_missed = ["Targets for the Llama-3.1-8B shape on an H100:"], False
    for name, value, bound, target in rows:
        missed = value < target if bound == "at least" else value > target
        verdict = "not measured" if math.isnan(value) else "MISSED" if missed else "met"
        lines.append(f"  {name:<52}{value:>10.2f}  {f'{bound} {target}':<16}{verdict}")
        any_missed |= missed
    return "\n".join(lines), any_missed
