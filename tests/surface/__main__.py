"""Records a tree's public surface in `released/`: `python -m tests.surface TREE`. The tree need not be built."""

import argparse
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

from tests.surface.observe import RELEASED, observe


def make_venv(tree, folder):
    """One that runs the tree's code on our dependencies. PYTHONPATH would lose to an editable install."""
    project = tomllib.loads((tree / "pyproject.toml").read_text())
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    sources = [(tree / package).parent for package in project["tool"]["scikit-build"]["wheel"]["packages"]]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    ours = [path for path in sys.path if path.endswith("site-packages")]
    (packages / "tree.pth").write_text("".join(f"{path}\n" for path in (*sources, *ours)))
    for name, target in project["project"]["scripts"].items():
        module, function = target.split(":")
        script = folder / "bin" / name
        script.write_text(f"#!{python}\nfrom {module} import {function}\nif __name__ == '__main__': {function}()\n")
        script.chmod(0o755)
    return python


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a release's source, as `git archive` or `git worktree` gives it")
    tree = parser.parse_args().tree.resolve()
    with tempfile.TemporaryDirectory() as folder:
        for part, facts in observe(make_venv(tree, Path(folder)), tree).items():
            (RELEASED / f"{part}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))
            print(f"{part}: {len(facts)} facts")
