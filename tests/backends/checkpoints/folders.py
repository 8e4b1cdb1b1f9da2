"""Making and editing model folders, and reading weights back."""

import json
import shutil
from pathlib import Path

import pytest

from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.common.errors import LoadError
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.shares import share_of

FIXTURES = Path(__file__).parents[2] / "fixtures"
ABSENT = object()


def copy_fixture(name, parent, **config):
    folder = Path(shutil.copytree(FIXTURES / name, parent / name, copy_function=shutil.copyfile))
    folder.chmod(0o755)
    if config:
        edit_json(folder / "config.json", **config)
    return folder


def edit_json(path, **changes):
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ABSENT}))


def kvargs(path, **more):
    return Kvargs.parse({"weight_dir": path, "max_seq_length": None, **more})


def load(path, **more):
    checkpoint = open_checkpoint(kvargs(path, **more))
    checkpoint.verify_load()
    return checkpoint


def refusal(call, *arguments, **keywords):
    with pytest.raises(LoadError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def values(checkpoint, role, rank=0, world_size=1):
    """A float weight's slice as a torch tensor."""
    import torch

    part = checkpoint.slice(role, share_of(checkpoint, rank, world_size))
    dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[part.dtype]
    return torch.from_numpy(part.read(0, part.rows)).view(dtype)
