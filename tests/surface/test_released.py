"""Everything that the last release (commit 4186130) showed to its users is still there. Additions are free."""

import sys

import pytest

from tests.surface.observe import PARTS, RELEASED, ROOT, observe

# Released facts that were changed on purpose, and what must hold in their place.
CHANGED = {
    # Part of each GPU is left free, unless all of it is asked for (docs/cuda.md).
    "default kvargs.mem_fraction = 1": "default kvargs.mem_fraction = 0.95",
}


@pytest.fixture(scope="module")
def today():
    return observe(sys.executable, ROOT)


@pytest.mark.parametrize("part", PARTS)
def test_nothing_released_is_lost(today, part):
    released = {CHANGED.get(fact, fact) for fact in (RELEASED / f"{part}.txt").read_text().splitlines()}
    assert released
    if lost := sorted(released - today[part]):
        pytest.fail("\n".join([f"{len(lost)} lines of released/{part}.txt do not hold:", *lost]), pytrace=False)
