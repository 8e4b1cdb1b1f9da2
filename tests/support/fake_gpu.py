"""A GPU made of fake tensors, which have a device and a shape but no values: any read fails, as does a mix of devices.

The real Triton ops run on it up to each kernel's launch, and all that is queued outside a graph is written down.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import KernelInterface

from tgi_backends.checkpoints.sources.mapped import MappedTensor
from tgi_backends.models import loading, transfer
from tgi_backends.ops.triton import TritonOps
from tgi_backends.ops.triton import ops as triton_ops
from tgi_backends.ops.triton.launch import Gpu

DEVICE = torch.device("cuda", 0)
MEMORY = 8 << 30


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []  # "tune" and "capture"
        self.clear()

    def clear(self):
        self.launches = []  # kernels, torch's ops and "replay"
        self.allocations = []
        self.uploads, self.downloads = [], []  # bytes of each copy

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given, results = (list(filter(torch.is_tensor, tree_leaves(tree))) for tree in ((args, kwargs), result))
        if operator is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            assert args[2:] == (True,) or "capture" not in self.events, "the host waits for a copy"
            (self.uploads if args[0].is_cuda else self.downloads).append(args[0].nbytes)
        elif any(tensor.is_cuda for tensor in results) and not operator.is_view:
            self.launches.append(str(operator))
            if not all(any(tensor is one for one in given) for tensor in results):
                self.allocations.append(str(operator))
        return result

    def launcher(self, kernel):
        def launch(*arguments, **options):
            assert all(leaf.is_cuda for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf))
            self.launches.append(kernel.fn.__name__)

        return launch

    def capture(self, forward):
        copies = len(self.uploads) + len(self.downloads)
        self.events.append("capture")
        forward()
        assert len(self.uploads) + len(self.downloads) == copies, "a graph would repeat a copy from stale memory"
        return lambda: self.launches.append("replay")

    def pinned(self, words):
        self.allocations.append("pinned")
        return torch.empty(words, dtype=torch.int32), np.empty(words, np.int32)


def ones(download):
    """In place of `Download.wait`, the one way in which results may reach the host."""
    with unset_fake_temporarily():
        return [torch.ones(copy.shape, dtype=copy.dtype).tolist() for copy in download._copies]


def read_for_real(*arguments, read=MappedTensor._read):
    """The libraries that read weight files make tensors, which must hold the files' bytes."""
    with unset_fake_temporarily():
        return read(*arguments)


@contextmanager
def fake_gpu():
    """Models that are loaded inside it run on it. Gives the `Log`."""
    log = Log()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNEL_TUNING", "off")
        for name in ("Event", "empty_cache", "reset_peak_memory_stats", "synchronize"):
            patch.setattr(torch.cuda, name, Mock())
        for name in ("max_memory_reserved", "memory_reserved"):
            patch.setattr(torch.cuda, name, lambda _: 0)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (MEMORY, MEMORY))
        patch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: log.launcher(kernel))
        patch.setattr(triton_ops, "GraphPool", lambda _: SimpleNamespace(capture=log.capture))
        patch.setattr(TritonOps, "tune", lambda _: log.events.append("tune"))
        patch.setattr(transfer, "pinned", log.pinned)
        patch.setattr(transfer.Download, "wait", ones)
        patch.setattr(MappedTensor, "_read", read_for_real)
        patch.setattr(loading, "select_device", lambda _: DEVICE)
        patch.setattr(loading, "select_ops", lambda *_: TritonOps(DEVICE, torch.float16, Gpu(132, 227 << 10)))
        with FakeTensorMode(allow_non_fake_inputs=True), log:
            yield log
