"""Choose a rank's device, weight type and kernels, once, at load."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from loguru import logger

from tgi_backends.checkpoints.config import DtypeName
from tgi_backends.checkpoints.errors import LoadError
from tgi_backends.checkpoints.kvargs import Kvargs
from tgi_backends.ops.interface import Ops
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.ops.self_check import check_ops

_OLDEST_CAPABILITY = (8, 0)
_REMEDIES = {
    "cpu": "Install the package with a C++ compiler at hand, or pass `--kernels reference`.",
    "triton": "They need the `triton` package and a C compiler. Install both, or pass `--kernels reference`.",
}


def select_device(kvargs: Kvargs) -> torch.device:
    """Give this rank's device, and make a card the current one of the calling thread."""
    if kvargs.device == "cpu" or (kvargs.device is None and kvargs.kernels == "cpu"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if kvargs.device == "cuda":
            raise LoadError("No CUDA card is visible. Check the driver and CUDA_VISIBLE_DEVICES, or run on the CPU.")
        return torch.device("cpu")
    device = torch.device("cuda", kvargs.tp_rank % kvargs.local_size % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def select_ops(kvargs: Kvargs, stored_dtype: DtypeName, device: torch.device) -> Ops[Any, Any]:
    """Give the fastest kernels that `kvargs` allows and that agree with the reference on this machine."""
    kernels = kvargs.kernels
    if kernels == "auto":
        kernels = "triton" if device.type == "cuda" else "cpu"
    dtype_name = kvargs.data_type or stored_dtype
    if device.type == "cuda":
        if kvargs.data_type is None and stored_dtype == "float32":
            dtype_name = "float16"
        if card := _find_old_card(kvargs.local_size):
            if kvargs.kernels == "triton":
                raise LoadError(f"The Triton kernels need compute capability 8.0, and {card}. Pass `--kernels auto`.")
            dtype_name = "float16" if dtype_name == "bfloat16" else dtype_name
            logger.warning(
                "Using the reference kernels in {}: ours need compute capability 8.0, and {}", dtype_name, card
            )
            return ReferenceOps(device, getattr(torch, dtype_name))
    _refuse_wrong_device(kernels, device)

    dtype = getattr(torch, dtype_name)
    ops = _first_sound(kernels, kvargs, device, dtype) or ReferenceOps(device, dtype)
    # Torch's idle threads spin, which would take the cores from the C++ kernels' own.
    has_own_threads = kernels == "cpu" and ops.name != ReferenceOps.name
    torch.set_num_threads(1 if has_own_threads else _share_of_threads(kvargs.local_size))
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    logger.info("Using the {} kernels in {} on {}", ops.name, dtype_name, place)
    return ops


def _find_old_card(local_ranks: int) -> str | None:
    """Look at every rank's card, since all ranks must agree on the weight type."""
    for index in range(min(local_ranks, torch.cuda.device_count())):
        major, minor = torch.cuda.get_device_capability(index)
        if (major, minor) < _OLDEST_CAPABILITY:
            return f"the {torch.cuda.get_device_name(index)} has {major}.{minor}"
    return None


def _refuse_wrong_device(kernels: str, device: torch.device) -> None:
    if kernels == "cpu" and device.type != "cpu":
        raise LoadError("The C++ kernels do not run on a CUDA card. Pass `--kernels auto`.")
    interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if kernels == "triton" and device.type != "cuda" and not interpreted:
        raise LoadError(
            "The Triton kernels need a CUDA card, and none is in use. "
            "Pass `--kernels auto`, or set TRITON_INTERPRET=1 to emulate them very slowly."
        )


def _first_sound(kernels: str, kvargs: Kvargs, device: torch.device, dtype: torch.dtype) -> Ops[Any, Any] | None:
    """Try each candidate in turn. Compilers and drivers raise all kinds of error, so all but LoadError count."""
    if kernels == "reference":
        return None
    failure = "this processor has no instruction set that they support"
    try:
        for label, build in _candidates(kernels, kvargs.local_size, device, dtype):
            try:
                ops = build()
                check_ops(ops, kvargs.kv_format)
                return ops
            except LoadError:
                raise
            except Exception as error:
                logger.warning("The {} kernels failed their start-up check: {}", label, _describe(error))
                failure = "they failed their start-up check"
    except LoadError:
        raise
    except Exception as error:
        failure = _describe(error)
    message = f"The {kernels} kernels cannot be used: {failure}."
    if kvargs.kernels != "auto":
        raise LoadError(f"{message} {_REMEDIES[kernels]}")
    logger.warning("{} Falling back to the reference kernels, which are much slower.", message)
    return None


def _candidates(
    kernels: str, local_ranks: int, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, Callable[[], Ops[Any, Any]]]]:
    package = import_module(f"tgi_backends.ops.{kernels}")
    if kernels == "triton":
        yield "triton", partial(package.TritonOps, device, dtype)
        return
    for level in package.available_levels():
        yield f"cpu ({level})", partial(package.CpuOps, dtype, package.default_threads(local_ranks), level)


def _share_of_threads(local_ranks: int) -> int:
    try:
        return int(import_module("tgi_backends.ops.cpu").default_threads(local_ranks))
    except ImportError:
        return max((os.cpu_count() or 1) // local_ranks, 1)


def _describe(error: Exception) -> str:
    """A compiler's error quotes the source first and gives the cause last."""
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(".") if lines else type(error).__name__
