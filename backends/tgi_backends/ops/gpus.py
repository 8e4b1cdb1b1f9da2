"""Which GPU a rank gets, whether the installed torch can run on it, and where its compiled kernels are kept."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.common.scratch import scratch_folder
from tgi_backends.options.kvargs import Kvargs

_TARGET = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")


def claim_gpu(kvargs: Kvargs) -> torch.device:
    """Make this rank's GPU the current one of the calling thread."""
    device = torch.device("cuda", kvargs.tp_rank % kvargs.local_size % torch.cuda.device_count())
    capability, targets = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if not _has_code(targets, capability):
        raise LoadError(
            f"The {torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}, and "
            f"torch {torch.__version__} has code only for {', '.join(targets)}. Install a build of torch for this GPU, "
            "choose another with CUDA_VISIBLE_DEVICES, or pass `--kernels cpu`."
        )
    torch.cuda.set_device(device)
    return device


def settle_kernel_cache() -> None:
    """Triton fails on a cache that it cannot write, such as the image's when root owns the volume."""
    if folder := os.environ.get("TRITON_CACHE_DIR", "").strip():
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            logger.warning("Kernels are compiled at every start: TRITON_CACHE_DIR {}: {}", folder, error.strerror)
            os.environ["TRITON_CACHE_DIR"] = str(scratch_folder("lightshard-kernels-"))
    else:
        os.environ.pop("TRITON_CACHE_DIR", None)  # Compose leaves variables empty


def _has_code(targets: Iterable[str], capability: tuple[int, int]) -> bool:
    """Machine code (`sm_`) also runs on later GPUs of its major version, and PTX (`compute_`) on all later ones.

    The suffix `a` ties either to one version, and `f` to one major version.
    """
    known = list(filter(None, map(_TARGET.fullmatch, targets)))
    for target in known:
        version = int(target["major"]), int(target["minor"])
        is_portable = target["kind"] == "compute" and not target["suffix"]
        serves_later = target["suffix"] != "a" and (is_portable or version[0] == capability[0])
        if version == capability or (version < capability and serves_later):
            return True
    return not known
