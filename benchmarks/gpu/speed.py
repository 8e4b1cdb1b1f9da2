"""Time our engine on one model and kind of weights: one request, a full batch, steady arrivals and a long prompt."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.gpu.bare_tree import prepare
from benchmarks.gpu.targets import BANDWIDTH, BATCH, ONE, WEIGHTS, WORST_GAP

_LOAD = 0.7  # steady arrivals ask for this share of what a full batch delivers


class Sizes(NamedTuple):
    tokens: int = 128  # in, and as many out
    batch: int = 256
    arrivals: int = 400
    streams: int = 16
    long_prompt: int = 8192


TOY_SIZES = Sizes(tokens=3, batch=2, arrivals=2, streams=1, long_prompt=12)


def measure(model: int, weights: str, toy: bool) -> Iterator[tuple[str, float]]:
    """Yield each figure as soon as it is known. `model` counts in `shapes.MODELS`."""
    import numpy as np
    import torch

    from benchmarks.gpu.shapes import MODELS, TOYS
    from benchmarks.gpu.timing import describe_device
    from benchmarks.gpu.traffic import serving

    shape, sizes = (TOYS[model], TOY_SIZES) if toy else (MODELS[model], Sizes())
    device = torch.device("cpu") if toy else torch.device("cuda", 0)
    kvargs = {"kernels": "triton", "quantize": WEIGHTS[weights], "max_seq_length": sizes.long_prompt + sizes.tokens}
    started = time.monotonic()
    with serving(shape, device, **kvargs) as client:
        yield "start-up, s", time.monotonic() - started
        client.all_at_once(sizes.batch, 2)
        one = median(client.one(sizes.tokens) for _ in range(1 if toy else 3))
        yield ONE, one
        if WEIGHTS[weights] is None:
            yield BANDWIDTH, 100 * one * shape.bytes_per_token / describe_device(device)[1]
        batch = client.all_at_once(sizes.batch, sizes.tokens)
        yield BATCH, batch

        gap, wait = client.beside_a_long_prompt(sizes.streams, sizes.tokens, sizes.long_prompt)
        yield WORST_GAP, 1000 * gap
        yield "long prompt: its first token, ms", 1000 * wait

        streams = client.steady(sizes.arrivals, sizes.tokens, _LOAD * batch / sizes.tokens)
        yield "steady arrivals: requests/s", (len(streams) - 1) / (streams[-1].sent - streams[0].sent)
        for name, seconds in (
            ("first token", [stream.times[0] - stream.sent for stream in streams]),
            ("each later token", [(stream.times[-1] - stream.times[0]) / (sizes.tokens - 1) for stream in streams]),
        ):
            for percent in (50, 99):
                yield f"steady arrivals: {name}, p{percent}, ms", 1000 * float(np.percentile(seconds, percent))


def report(model: int, weights: str, toy: bool, path: Path | None = None) -> dict[str, float]:
    """Print the figures, and keep them in the JSON file `path` as they come, in case a later one never does."""
    figures = {}
    for name, value in measure(model, weights, toy):
        figures[name] = value
        print(f"  {name:<52}{value:>10.1f}", flush=True)
        if path:
            path.write_text(json.dumps(figures))
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", choices=WEIGHTS)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--toy", action="store_true", help="try this program on the CPU, with tiny shapes")
    arguments = parser.parse_args()
    prepare(arguments.toy)
    report(0, arguments.weights, arguments.toy, arguments.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
