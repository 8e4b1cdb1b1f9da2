"""What the driver says about the NVIDIA GPUs, without the seconds that importing torch takes."""

import importlib.util
import os
import subprocess
from pathlib import Path

from tgi_backends.options.kvargs import Kvargs

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits")


def free_on_gpus(kvargs: Kvargs) -> list[int | None]:
    """The bytes that the ranks may use on each visible GPU, None if unknown. Empty if they will use the CPU."""
    if kvargs.device == "cpu" or kvargs.kernels == "cpu" or not _torch_has_cuda():
        return []
    return visible_gpus(kvargs)


def visible_gpus(kvargs: Kvargs) -> list[int | None]:
    """The same for each GPU that the driver and CUDA_VISIBLE_DEVICES show, whether or not torch can use it."""
    try:
        lines = subprocess.run(_QUERY, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    gpus: dict[str, int | None] = {}
    indexes = []
    for fields in ([field.strip() for field in line.split(",")] for line in lines if line.count(",") == 3):
        index, uuid, total, free = fields
        known = total.isdigit() and free.isdigit()
        room = int(free) - (1 - kvargs.mem_fraction) * int(total) if known else 0
        gpus[index] = gpus[uuid] = max(int(room), 0) << 20 if known else None
        indexes.append(index)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(indexes))
    names = [name.strip() for name in visible.split(",")]
    return [gpus.get(name) for name in names if name in gpus or name.startswith(("GPU-", "MIG-"))]


def _torch_has_cuda() -> bool:
    torch = importlib.util.find_spec("torch")
    return bool(torch and torch.origin and any(Path(torch.origin).parent.glob("lib/*torch_cuda*")))
