"""TGI's own programs, which whoever runs the tests names in TGI_ROUTER and TGI_LAUNCHER, separated as in PATH."""

import os
from pathlib import Path

import pytest


def programs(variable):
    paths = [Path(path).absolute() for path in os.environ.get(variable, "").split(os.pathsep) if path]
    missing = pytest.param(None, id="none", marks=pytest.mark.skip(reason=f"{variable} names no program"))
    return [pytest.param(path, id=path.parent.name) for path in paths] or [missing]
