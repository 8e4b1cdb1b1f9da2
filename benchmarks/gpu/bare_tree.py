"""Running from a source tree that was never installed."""

import multiprocessing
import os
import re
import sys
import tomllib
import zipfile
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]


def prepare(toy: bool) -> None:
    """Make our packages importable, and exit unless there is a GPU or `toy` asks for the interpreter."""
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {' and '.join(missing)}. Run `make install`, or use a Python that has them.")
    for folder in ("adapter", "backends", "launcher", "proto", "router"):
        _add_to_path(ROOT / folder)
    if find_spec("loguru") is None:
        _add_to_path(Path(__file__).parent / "stand_ins")
    os.environ["TRITON_INTERPRET"] = str(int(toy))
    if toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    import torch

    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU is visible. To try this program on the CPU at toy sizes, add --toy.")


def unpack_wheels(folder: Path, target: Path) -> None:
    """Their packages then win over those installed."""
    if not (wheels := sorted(folder.expanduser().glob("*.whl"))):
        sys.exit(f"There is no .whl file in {folder}. Fill it with `pip download --dest` on a machine with a network.")
    for wheel in wheels:
        if not zipfile.is_zipfile(wheel):
            sys.exit(f"{wheel} is damaged. Download it again.")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
    _add_to_path(target)


def missing_packages() -> list[str]:
    """Those of the server's own dependencies that this Python lacks."""
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in required]
    return [name for name in names if not any(metadata.distributions(name=name))]


def fresh_processes(count: int) -> ProcessPoolExecutor:
    """Each task gets a process of its own, which gives back all of the GPU's memory when it ends."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return ProcessPoolExecutor(count, context, max_tasks_per_child=1)


def _add_to_path(folder: Path) -> None:
    """For this process and for its children."""
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
