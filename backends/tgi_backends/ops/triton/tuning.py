"""Times a few kernels for each shape at warm-up, and keeps the fastest correct one."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch
import triton
from loguru import logger
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from tgi_backends.common.errors import LoadError
from tgi_backends.common.settings import Settings
from tgi_backends.ops.triton.graphs import GraphPool

_SECONDS = 50  # no candidate starts after this; one may then take a few more to compile
_CLEAR_GAIN = 0.97  # a candidate must take less than this share of the default's time, or it may be noise


class Trial(NamedTuple):
    """One shape's work, on made-up inputs that are typical of a real step."""

    run: Callable[[str], Tensor]  # queues the named candidate and gives its result; must be safe to capture
    expected: Tensor  # from plain PyTorch
    tolerance: float = 0.02  # of each token's error, relative to its norm


class Stopwatch:
    """Times work on a GPU as steps run it: replayed from a CUDA graph, with nothing of it in the L2 cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _graphs(self) -> GraphPool:
        """One for all candidates, since cuBLAS keeps a workspace for every stream that it has seen."""
        return GraphPool(self._device)

    def describe_gpu(self) -> str:
        return torch.cuda.get_device_name(self._device)

    def milliseconds(self, call: Callable[[], None]) -> float:
        replay = self._graphs.capture(call)
        return float(triton.testing.do_bench(replay, warmup=1, rep=8, return_mode="median"))

    def check_gpu(self) -> None:
        """Raises after a fault from which the process cannot recover, such as an illegal address."""
        torch.cuda.synchronize(self._device)


class _Untimed(NamedTuple):
    candidates: Sequence[str]
    make_trial: Callable[[], Trial]
    rows: int


class Tuner:
    def __init__(self, device: torch.device, stopwatch: Stopwatch | None = None) -> None:
        """Without a GPU or a `stopwatch`, and with KERNEL_TUNING=off, every shape keeps its first candidate."""
        self._stopwatch = stopwatch or (Stopwatch(device) if device.type == "cuda" else None)
        if not Settings(os.environ, "the environment").flag("KERNEL_TUNING", True):
            self._stopwatch = None
        self._chosen: dict[str, str] = {}
        self._untimed: dict[str, _Untimed] = {}
        self._cache: _Cache | None = None

    def choose(self, shape: str, candidates: Sequence[str], make_trial: Callable[[], Trial], rows: int) -> str:
        """The candidate to run for `shape`: the first, until `tune` or an earlier start has found a better one."""
        if shape not in self._chosen and self._stopwatch and len(candidates) > 1:
            self._cache = self._cache or _Cache(self._stopwatch.describe_gpu())
            if not (stored := self._cache.read(shape, candidates)):
                self._untimed[shape] = _Untimed(candidates, make_trial, rows)
            self._chosen[shape] = stored or candidates[0]
        chosen = self._chosen.get(shape, "")
        return chosen if chosen in candidates else candidates[0]

    def tune(self) -> None:
        """Time the shapes that `choose` has met, smallest first. Those past the deadline wait for a restart."""
        if not self._untimed or not self._cache:
            return
        logger.info("Timing the kernels for {} shapes. KERNEL_TUNING=off skips this", len(self._untimed))
        deadline, left = monotonic() + _SECONDS, len(self._untimed)
        for shape, (candidates, make_trial, _) in sorted(self._untimed.items(), key=lambda item: item[1].rows):
            # Should a candidate take the process down, the next start will not try this shape again.
            self._cache.write(shape, candidates, candidates[0])
            times = self._time_all(shape, candidates, make_trial, deadline)
            self._chosen[shape] = fastest = _fastest(candidates[0], times)
            logger.debug("{}: {} of {} ms", shape, fastest, times)
            if len(times) < len(candidates):
                self._cache.write(shape, candidates, "")
                logger.info("{} shapes keep their usual kernels for now, and are timed at the next start", left)
                break
            self._cache.write(shape, candidates, fastest)
            left -= 1
        self._untimed.clear()

    def _time_all(
        self, shape: str, candidates: Sequence[str], make_trial: Callable[[], Trial], deadline: float
    ) -> dict[str, float]:
        """Infinite for a candidate that fails or is wrong, and absent for one that the deadline came before."""
        times: dict[str, float] = {}
        trial = None
        for name in candidates:
            if monotonic() > deadline:
                break
            try:
                trial = trial or make_trial()
                times[name] = self._time(trial, name)
            except Exception as error:  # compilers, drivers and torch raise all kinds
                self._check_gpu(shape, name)
                cause = str(error).strip().rpartition("\n")[2]
                logger.warning("Leaving out the kernel `{}` for {}: {}", name, shape, cause)
                times[name] = math.inf
        return times

    def _time(self, trial: Trial, name: str) -> float:
        assert self._stopwatch
        result = trial.run(name).fill_(math.nan)  # so that no candidate passes on another's result

        def call() -> None:
            nonlocal result
            result = trial.run(name)

        milliseconds = self._stopwatch.milliseconds(call)
        # After many runs, which also shows state that a kernel fails to reset.
        errors = (result.float() - trial.expected).norm(dim=-1) / trial.expected.float().norm(dim=-1).clamp_min(1e-6)
        if not (error := float(errors.max())) < trial.tolerance:
            raise ArithmeticError(f"it differs from the reference by {error:.0%}")
        return milliseconds

    def _check_gpu(self, shape: str, name: str) -> None:
        assert self._stopwatch
        try:
            self._stopwatch.check_gpu()
        except RuntimeError as error:
            raise LoadError(
                f"The kernel `{name}` for {shape} crashed the GPU: {str(error).splitlines()[0]}. "
                "Start again, which skips it, or set KERNEL_TUNING=off."
            ) from None


def _fastest(usual: str, times: dict[str, float]) -> str:
    best = min(times, key=times.__getitem__, default=usual)
    return best if times and times[best] < _CLEAR_GAIN * times[usual] else usual


class _Cache:
    """A small file for each shape, among Triton's compiled kernels. One that names no candidate counts as absent."""

    def __init__(self, gpu: str) -> None:
        sources = (path.read_text() for path in sorted(Path(__file__).parent.glob("*.py")))
        self._files = get_cache_manager(_digest(gpu, torch.__version__, triton.__version__, *sources))

    def read(self, shape: str, candidates: Sequence[str]) -> str | None:
        path = self._files.get_file(_digest(shape, *candidates))
        stored = Path(path).read_text(errors="replace") if path else None
        return stored if stored in candidates else None

    def write(self, shape: str, candidates: Sequence[str], choice: str) -> None:
        self._files.put(choice, _digest(shape, *candidates))


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()
