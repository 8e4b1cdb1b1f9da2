"""Running an op with each of the kernels that tuning could choose for it."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar
from unittest.mock import patch

from tgi_backends.ops.triton import TritonOps

Result = TypeVar("Result")


def with_each_candidate(ops: TritonOps, run: Callable[[], Result]) -> dict[str, Result]:
    """What `run` gives, by the candidates' names. In round n, every shape that it meets takes its nth candidate."""
    results: dict[str, Result] = {}
    chosen: list[str] = []
    rounds = 1

    def choose(shape: str, candidates: Sequence[str], *_: Any, **__: Any) -> str:
        nonlocal rounds
        rounds = max(rounds, len(candidates))
        chosen.append(candidates[index % len(candidates)])
        return chosen[-1]

    with patch.object(ops.tuner, "choose", choose):
        for index in count():
            if index == rounds:
                break
            chosen.clear()
            try:
                result = run()
            except Exception as error:
                error.add_note(f"with the candidates {chosen}")
                raise
            results[" and ".join(chosen)] = result
    return results
