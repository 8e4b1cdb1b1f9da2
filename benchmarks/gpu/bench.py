"""Time whole models beside transformers and the reference ops, then each kernel beside PyTorch's."""

import argparse
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from benchmarks.gpu.bare_tree import fresh_processes, prepare

Result = TypeVar("Result")

# The reference ops attend one sequence at a time, so a full batch would take them minutes.
_REQUESTS = {"triton": 256, "transformers": 256, "reference": 8}
_TOKENS = 128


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
    tokens = 3 if toy else _TOKENS
    description, bandwidth = timing.describe_device(device)
    print(description, flush=True)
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

    for shape in models if only != "kernels" else ():
        title = f"{shape.name}, {tokens} in and {tokens} out"
        print(
            f"\n{title:<36}{'one, tokens/s':>14}{'of bandwidth':>14}{'requests':>10}{'all, tokens/s':>15}", flush=True
        )
        for name, requests in _REQUESTS.items():
            if speed := isolated(contenders.measure, name, shape, device, 2 if toy else requests, tokens):
                share = speed.single * shape.bytes_per_token / bandwidth
                print(
                    f"{name:<36}{speed.single:>14.1f}{share:>14.0%}{speed.requests:>10}{speed.batch:>15.0f}", flush=True
                )
    for shape in models if only != "models" else ():
        isolated(timing.time_kernels, shape, device, workloads.TOY_SIZES if toy else workloads.Sizes())
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
