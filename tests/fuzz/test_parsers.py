"""A short seeded run of every fuzz target. `python -m tests.fuzz` runs them for longer."""

import random

import pytest

from tests.fuzz import model_files
from tests.fuzz.damage import Dice
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused(name, tmp_path):
    target, generator = TARGETS[name], random.Random(name)
    for _ in range(60 if target in model_files.TARGETS or name == "launcher_flags" else 500):
        data = generator.randbytes(96)
        print("python -m tests.fuzz", name, "--replay", data.hex())
        target(Dice(data), tmp_path)
