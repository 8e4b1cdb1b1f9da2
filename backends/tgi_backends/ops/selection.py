"""Choose a rank's device, weight type and kernels, once, at load. All ranks of a model choose the same."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.common.settings import is_switched_on
from tgi_backends.ops.compact import CompactOps
from tgi_backends.ops.fallback import Checked, FallbackOps
from tgi_backends.ops.gpus import claim_gpu, settle_kernel_cache
from tgi_backends.ops.interface import Ops
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.ops.self_check import check_ops, describe
from tgi_backends.ops.usage import Usage
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.gpus import visible_gpus
from tgi_backends.specs.model import ModelSpec

Build = Callable[[], Ops[Any, Any]]
AllGather = Callable[[Any], list[Any]]  # gives every rank's value, in order of rank

_OLDEST_FOR_TRITON = (7, 5)
_OLDEST_WITH_BFLOAT16 = (8, 0)
_ALL = "all"  # in place of a kernel's name
_NEEDS = {
    "cpu": "They are built when the package is installed with a C++ compiler at hand.",
    "triton": "They need the `triton` package and a C compiler.",
}


def select_device(kvargs: Kvargs) -> torch.device:
    if kvargs.device == "cpu" or (kvargs.device is None and kvargs.kernels == "cpu"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return claim_gpu(kvargs)
    problem = _why_gpus_are_unusable() if visible_gpus(kvargs) else None
    if kvargs.device == "cuda":
        raise LoadError(
            problem or "No CUDA GPU is visible. Check the driver and CUDA_VISIBLE_DEVICES, or run on the CPU."
        )
    if problem:
        logger.warning("SERVING ON THE CPU, far more slowly. {} If the CPU is meant, pass `--kernels cpu`.", problem)
    return torch.device("cpu")


def _why_gpus_are_unusable() -> str:
    cause = "has no CUDA support. Install"
    if cuda := torch.version.cuda:
        cause = f"cannot use them. Update the driver until `nvidia-smi` shows CUDA {cuda} or later, or install"
    return (
        f"The driver shows GPUs, but torch {torch.__version__} {cause} a build of torch for the driver's CUDA "
        "version: for the image, as in `--build-arg TORCH_BACKEND=cu128`."
    )


def select_ops(kvargs: Kvargs, usage: Usage, device: torch.device, all_gather: AllGather) -> Ops[Any, Any]:
    """Give the fastest kernels that `kvargs` allows and that agree with the reference on every rank."""
    kernels = kvargs.kernels
    if kernels == "auto":
        kernels = "triton" if device.type == "cuda" else "cpu"
    _refuse_wrong_device(kernels, device)
    if kernels == "triton":
        settle_kernel_cache()
    if kernels == "cpu":
        torch.set_num_threads(1)  # for the self-check: its threads would spin for cores that the router's start needs
    dtype_name = _agree_on_dtype(kvargs, usage.spec, device, all_gather)
    dtype = getattr(torch, dtype_name)
    ops: Ops[Any, Any] = ReferenceOps(device, dtype)
    if kernels != "reference":
        ops = _checked_ops(kernels, kvargs, usage, CompactOps(device, dtype), all_gather)
    # Torch's idle threads spin, which would take the cores from the C++ kernels' own.
    has_own_threads = kernels == "cpu" and ops.name != ReferenceOps.name
    torch.set_num_threads(1 if has_own_threads else _share_of_threads(kvargs.local_size))
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    logger.info("Using the {} kernels in {} on {}", ops.name, dtype_name, place)
    return ops


def _refuse_wrong_device(kernels: str, device: torch.device) -> None:
    if kernels == "cpu" and device.type != "cpu":
        raise LoadError("The C++ kernels do not run on a GPU. Pass `--kernels auto`.")
    interpreted = is_switched_on("TRITON_INTERPRET")
    if kernels == "triton" and device.type != "cuda" and not interpreted:
        raise LoadError(
            "The Triton kernels need a CUDA GPU, and none is in use. "
            "Pass `--kernels auto`, or set TRITON_INTERPRET=1 to emulate them very slowly."
        )


def _agree_on_dtype(kvargs: Kvargs, spec: ModelSpec, device: torch.device, all_gather: AllGather) -> str:
    name, lacks_bfloat16 = kvargs.data_type or spec.stored_dtype, False
    if device.type == "cuda":
        is_wide = spec.overflows_float16 or spec.stored_dtype == "bfloat16"
        name = kvargs.data_type or ("bfloat16" if is_wide else "float16")
        lacks_bfloat16 = torch.cuda.get_device_capability(device) < _OLDEST_WITH_BFLOAT16
    elif kvargs.kernels == "triton" and name == "bfloat16":
        name = "float32"  # Triton's interpreter has no arithmetic in bfloat16
    settings, lacking = zip(*all_gather([f"{name} and --kernels {kvargs.kernels}", lacks_bfloat16]), strict=True)
    if len(set(settings)) > 1:
        raise LoadError(f"The shards differ: {'; '.join(settings)}. Give them all the same --dtype and --kernels.")
    if name == "bfloat16" and any(lacking):
        logger.warning("Using float16, since the GPU of rank {} has no bfloat16", lacking.index(True))
        return "float16"
    return name


def _checked_ops(
    kernels: str, kvargs: Kvargs, usage: Usage, stand_in: CompactOps, all_gather: AllGather
) -> Ops[Any, Any]:
    """With `--kernels auto`, `stand_in` replaces each kernel that fails in every candidate; otherwise that raises."""
    candidates, obstacle = _shared_candidates(kernels, kvargs.local_size, stand_in.device, stand_in.dtype, all_gather)
    chain = _check_in_turn(candidates, usage, all_gather)
    if not chain:
        cause = "they failed their start-up check" if candidates else obstacle
        problem = f"The {kernels} kernels cannot be used: {cause}. {_NEEDS[kernels]}"
        if kvargs.kernels != "auto":
            raise LoadError(f"{problem} Pass `--kernels auto` to fall back to slower ones.")
        logger.warning("{}", problem)
    elif kvargs.kernels != "auto" and (unsolved := _failed_in_all(chain.values())):
        raise LoadError(
            f"The {kernels} kernels failed their start-up check in {', '.join(unsolved)}. "
            "Pass `--kernels auto` to replace only those."
        )

    links = [*chain.values(), Checked(stand_in)]
    ops = FallbackOps(links, usage.embedding_rows) if links[0].failed else links[0].ops
    if next(iter(candidates), None) not in chain:
        ops.fallbacks = {_ALL: ops.name, **ops.fallbacks}
    for name, replacement in ops.fallbacks.items():
        logger.warning("Falling back to the slower {} kernels for: {}", replacement, name)
    if links[0].ops.captures_buckets and not ops.captures_buckets:
        logger.warning("CUDA graphs are off, since a kernel that fell back cannot be captured")
    return ops


def _check_in_turn(candidates: dict[str, Build], usage: Usage, all_gather: AllGather) -> dict[str, Checked]:
    """Check candidates until every kernel has passed in one. Candidates in which nothing works are left out."""
    chain: dict[str, Checked] = {}
    for label, build in candidates.items():
        failures = _failures_on_any_rank(build, usage, all_gather)
        for name, reason in failures.items():
            subject = "kernels failed their" if name == _ALL else f"kernel `{name}` failed its"
            logger.warning("The {} {} start-up check: {}", label, subject, reason)
        if _ALL not in failures:
            # Built anew, so that it has none of the check's shapes to tune and none of its buffers.
            chain[label] = Checked(build(), failures.keys())
            if not _failed_in_all(chain.values()):
                break
    return chain


def _failed_in_all(chain: Iterable[Checked]) -> list[str]:
    return sorted(set.intersection(*(set(one.failed) for one in chain)))


def _shared_candidates(
    kernels: str, local_ranks: int, device: torch.device, dtype: torch.dtype, all_gather: AllGather
) -> tuple[dict[str, Build], str]:
    """The implementations that every rank has, best first, and the reason if there are none."""
    own: dict[str, Build] = {}
    obstacle = None
    try:
        package = import_module(f"tgi_backends.ops.{kernels}")
        if kernels == "cpu":
            threads = package.default_threads(local_ranks)
            for level in package.available_levels():
                own[f"cpu ({level})"] = partial(package.CpuOps, dtype, threads, level)
        elif device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_FOR_TRITON:
            obstacle = f"they need compute capability 7.5, which the {torch.cuda.get_device_name(device)} lacks"
        else:
            own["triton"] = partial(package.TritonOps, device, dtype)
    except LoadError:
        raise
    except Exception as error:
        obstacle = describe(error)
    labels, obstacles = zip(*all_gather([list(own), obstacle]), strict=True)
    shared = {label: own[label] for label in labels[0] if all(label in theirs for theirs in labels)}
    return shared, next(filter(None, obstacles), "no instruction set that they support is on every host")


def _failures_on_any_rank(build: Build, usage: Usage, all_gather: AllGather) -> dict[str, str]:
    """Run the self-check on every rank, and give the reason for each failure by its kernel's name."""
    try:
        verdicts = check_ops(build(), usage)
    except LoadError:
        raise
    except Exception as error:
        verdicts = {_ALL: describe(error)}
    own = {name: reason for name, reason in verdicts.items() if reason}
    reports = all_gather({_ALL: next(iter(own.values()))} if len(own) == len(verdicts) else own)
    return {
        name: f"{reason} (rank {rank})" if len(reports) > 1 else reason
        for rank, report in enumerate(reports)
        for name, reason in report.items()
    }


def _share_of_threads(local_ranks: int) -> int:
    try:
        return int(import_module("tgi_backends.ops.cpu").default_threads(local_ranks))
    except ImportError:
        return max((os.cpu_count() or 1) // local_ranks, 1)
