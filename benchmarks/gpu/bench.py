"""Time whole models under several kinds of traffic, beside transformers; then each kernel beside PyTorch's."""

import argparse
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from benchmarks.gpu import speed, targets
from benchmarks.gpu.bare_tree import fresh_processes, prepare

Result = TypeVar("Result")

_REFERENCE_REQUESTS = 8  # those ops attend one sequence at a time, so a full batch would take them minutes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("models", "kernels"))
    parser.add_argument("--toy", action="store_true", help="try this program on the CPU, with tiny shapes")
    arguments = parser.parse_args()
    prepare(arguments.toy)
    return _run(arguments.only, arguments.toy)


def _run(only: str | None, toy: bool) -> int:
    import torch

    from benchmarks.gpu import contenders, shapes, timing, workloads

    device = torch.device("cpu") if toy else torch.device("cuda", 0)
    models = shapes.TOYS if toy else shapes.MODELS
    sizes = speed.TOY_SIZES if toy else speed.Sizes()
    print(timing.describe_device(device)[0], flush=True)
    failures = 0

    def isolated(task: Callable[..., Result], *arguments: Any) -> Result | None:
        """One part that fails, for lack of memory or of a package, must not cost the others their turn."""
        nonlocal failures
        try:
            with fresh_processes(1) as pool:
                return pool.submit(task, *arguments).result()
        except Exception:
            traceback.print_exc()
            failures += 1
            return None

    for index, shape in enumerate(models if only != "kernels" else ()):
        figures = {}
        for weights in targets.WEIGHTS if index == 0 else ["16-bit"]:
            print(f"\n{shape.name}, {weights} weights, {sizes.tokens} tokens in and {sizes.tokens} out", flush=True)
            figures[weights] = isolated(speed.report, index, weights, toy) or {}
        if index == 0:
            print(f"\n{targets.compare(figures)[0]}")
        print(f"\n{shape.name + ', 16-bit':<36}{'one, tokens/s':>14}{'requests':>10}{'all, tokens/s':>15}", flush=True)
        for name, contender, requests in (
            ("transformers", contenders.time_transformers, sizes.batch),
            ("reference", contenders.time_reference, min(sizes.batch, _REFERENCE_REQUESTS)),
        ):
            if other := isolated(contender, shape, device, requests, sizes.tokens):
                print(f"{name:<36}{other.single:>14.1f}{other.requests:>10}{other.batch:>15.0f}", flush=True)
    for shape in models if only != "models" else ():
        isolated(timing.time_kernels, shape, device, workloads.TOY_SIZES if toy else workloads.Sizes())
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
