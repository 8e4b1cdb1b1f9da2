"""For the CPU image: remove what torch's CUDA build needs only on a GPU, and hide the GPUs.

That build cannot be imported without some of NVIDIA's libraries, so those that it and torchvision map are kept.
"""

import shutil
from pathlib import Path

import torchvision

packages = Path(torchvision.__file__).parents[1]
mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
for path in [*packages.glob("nvidia/**/*"), *packages.glob("torch/lib/*cuda*")]:
    if path.is_file() and path.resolve() not in mapped:
        path.unlink()
for folder in [packages / "torch/include", *packages.glob("triton"), *packages.glob("triton-*.dist-info")]:
    shutil.rmtree(folder)
# What is left would still find a GPU, and then fail on it. Python runs this line whenever it starts, so unlike an ENV
# it holds whatever variables the container is given.
(packages / "hide_gpus.pth").write_text('import os; os.environ["CUDA_VISIBLE_DEVICES"] = ""\n')
