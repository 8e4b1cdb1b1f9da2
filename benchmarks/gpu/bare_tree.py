"""Running from a source tree that was never installed."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]


def prepare(toy: bool) -> None:
    """Make the back ends importable, and exit unless there is a card or `toy` asks for the interpreter."""
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {' and '.join(missing)}. Run `make install`, or name a Python with PYTHON=.")
    sys.path.insert(0, str(ROOT / "backends"))
    sys.path.append(str(Path(__file__).parent / "stand_ins"))  # last, so that the real packages win
    os.environ["TRITON_INTERPRET"] = str(int(toy))
    if toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    import torch

    if not torch.cuda.is_available():
        sys.exit("No CUDA card is visible. To try this program on the CPU at toy sizes, add ARGS=--toy.")


def fresh_processes(count: int) -> ProcessPoolExecutor:
    """Each task gets a process of its own, which gives back all of the card's memory when it ends."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return ProcessPoolExecutor(count, context, max_tasks_per_child=1)
