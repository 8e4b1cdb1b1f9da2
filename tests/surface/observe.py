"""Gathers facts about a tree, each a line of text. Only what users can see is read, so private code may move freely."""

import importlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")
# Each part is a module with `facts(tree)`. A group shares a process; `commands` forks, so it is first in its own.
GROUPS = (("commands", "python", "protocols"), ("server", "hub"))
PARTS = [part for group in GROUPS for part in group]


def observe(python, tree):
    """The set of facts of each part, as the interpreter `python` and the commands beside it show them."""
    # The commands read over sixty variables, so almost none is inherited.
    environ = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH") if name in os.environ}
    environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(group):
        command = [python, "-m", "tests.surface.observe", tree, *group]
        result = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    with ThreadPoolExecutor() as pool:
        return {part: set(facts) for found in pool.map(run, GROUPS) for part, facts in found.items()}


def json_fields(value, path=""):
    """The path and type of everything in a JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path}: array"
        for item in value:
            yield from json_fields(item, f"{path}[]")
    else:
        kinds = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
        yield f"{path}: {kinds[type(value)]}"


if __name__ == "__main__":
    tree, *parts = sys.argv[1:]
    found = {part: list(importlib.import_module(f"tests.surface.{part}").facts(Path(tree))) for part in parts}
    print(f"\n{json.dumps(found)}")
