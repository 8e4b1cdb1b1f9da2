"""The block format that each float weight is rounded to when it is quantised at load."""

import re

from tgi_backends.checkpoints.sources.stored import SIZES
from tgi_backends.options.schemes import Scheme
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.roles import BY_HEAD
from tgi_backends.specs.weights import WeightSpec

# These are small, and a router's error changes which experts run.
_KEPT_AS_FLOATS = ("router", ".embed", *BY_HEAD)
_VALUE_OR_DOWN = re.compile(r"layers\.(\d+)\.(?:.+\.)?(?:v|down)$")
_MOST_PADDING = 1 / 32  # of a row, to fill its last long block


def block_format(scheme: Scheme, role: str, weight: WeightSpec, model: ModelSpec) -> str | None:
    """None to keep floats. It depends on the whole matrix, not on a rank's slice, so it is the same on any shards."""
    if len(weight.shape) < 2 or role.endswith(_KEPT_AS_FLOATS):
        return None
    if scheme == "int4":
        long, short = ("Q6_K", "Q8_0") if _is_sensitive(role, model) else ("Q4_K", "Q5_0")
    elif scheme == "fp8" and role not in ("embed", "head"):
        long, short = "FP8_G128", "FP8_G32"
    else:
        return "Q8_0"
    width = weight.shape[1]
    return long if -width % SIZES[long][0] <= _MOST_PADDING * width else short


def _is_sensitive(role: str, model: ModelSpec) -> bool:
    """Where GGUF's Q4_K_M spends more bits: the head, and two matrices of the outer layers and every third between."""
    if match := _VALUE_OR_DOWN.search(role):
        layer, count = int(match[1]), len(model.layers)
        return layer not in range(count // 8, 7 * count // 8) or (layer - count // 8) % 3 == 2
    return role == "head" or (role == "embed" and model.tied_head)
