"""The block format that each float weight is rounded to when it is quantised at load."""

from tgi_backends.checkpoints.sources.stored import SIZES
from tgi_backends.options.schemes import Scheme
from tgi_backends.specs.roles import BY_HEAD
from tgi_backends.specs.weights import WeightSpec

# Rows are padded to whole blocks. The format that then takes the least memory is used, and the first on a tie.
_FORMATS: dict[Scheme, tuple[str, ...]] = {"int8": ("Q8_0",), "int4": ("Q4_K", "Q4_1"), "fp8": ("FP8_G128", "FP8_G32")}
# These are small, and a router's error changes which experts run.
_KEPT_AS_FLOATS = ("router", ".embed", *BY_HEAD)


def block_format(scheme: Scheme, role: str, spec: WeightSpec) -> str | None:
    """None to keep floats. It depends on the whole matrix, not on a rank's slice, so it is the same on any shards."""
    if len(spec.shape) < 2 or role.endswith(_KEPT_AS_FLOATS):
        return None
    if role in ("embed", "head"):
        return "Q8_0"
    return min(_FORMATS[scheme], key=lambda name: -(-spec.shape[1] // SIZES[name][0]) * SIZES[name][1])
