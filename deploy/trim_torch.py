"""For the CPU image: remove what torch's CUDA build needs only on a GPU.

That build cannot be imported without some of NVIDIA's libraries, so those that the import maps are kept.
"""

import shutil
from pathlib import Path

import torch

packages = Path(torch.__file__).parents[1]
mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
for path in [*packages.glob("nvidia/**/*"), *packages.glob("torch/lib/*cuda*")]:
    if path.is_file() and path.resolve() not in mapped:
        path.unlink()
for folder in [packages / "torch/include", packages / "triton", *packages.glob("triton-*.dist-info")]:
    shutil.rmtree(folder)
