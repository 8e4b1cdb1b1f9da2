"""The share of `make compile-gpu` that CI runs."""

import os
from unittest.mock import patch

import pytest

pytest.importorskip("triton")

with patch.dict(os.environ):  # the program switches the interpreter off
    import tgi_backends.ops.triton  # noqa: F401
    from benchmarks.gpu.compile import GPUS, in_rotation, list_jobs


def test_each_workload_is_compiled_once_and_each_gpu_gets_some():
    everything = list_jobs(list(GPUS), "", everything=True)
    chosen = in_rotation(everything)
    names = sorted((job.shape.name, job.workload) for job in chosen)
    assert names == sorted({(job.shape.name, job.workload) for job in everything})
    assert {job.capability for job in chosen} == set(GPUS)
    assert min(job.capability for job in chosen if job.workload.startswith("FP8")) >= 89
