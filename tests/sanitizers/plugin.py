"""Gives each weight and cache an allocation of its own, since AddressSanitizer sees no overrun inside a mapping."""

import os

import pytest
import torch

from tgi_backends.ops.cpu import memory, ops


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith("test_a_cache_takes_memory_only"):
            item.add_marker(pytest.mark.skip(reason="it is about the mappings"))


@pytest.fixture(autouse=True, scope="session")
def exact_allocations():
    assert os.environ["SANITIZED_KERNELS"] == ops._kernels.__file__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory.Arena, "take", lambda self, size: torch.zeros(size, dtype=torch.uint8))
        patch.setattr(ops, "map_zeros", lambda size, huge_pages: torch.zeros(size, dtype=torch.uint8))
        yield
