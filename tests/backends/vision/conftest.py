from functools import cache

import pytest

from tests.support.vision import make_vision_model


@pytest.fixture(scope="session")
def references(tmp_path_factory):
    return cache(lambda name: make_vision_model(tmp_path_factory.mktemp(name), name))
