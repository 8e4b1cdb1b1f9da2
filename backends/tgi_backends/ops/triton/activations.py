"""The MLP's activations and the soft cap, on float32 tiles inside a kernel. Each is accurate to about 1e-6."""

import triton
import triton.language as tl


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`ACTIVATION` is a spec's name for one, or "" for none."""
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = 0.5 * x * (1 + _tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x)))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike `tl.maximum`, this keeps a NaN
    else:
        tl.static_assert(ACTIVATION == "", "unknown activation")
    return x


@triton.jit
def clamped_swiglu(gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike `tl.minimum`, this keeps a NaN
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate / (1 + tl.exp(-gate * ALPHA)) * (up + 1)


@triton.jit
def soft_capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """A `CAP` of 0 is none."""
    if CAP > 0:
        x = _tanh(x * (1 / CAP)) * CAP
    return x


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The GPU's own instruction has only 11 bits, and a cap of 50 would multiply its error by 50."""
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    # Near zero `1 - decay` loses its digits, so the Taylor series takes over.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, -magnitude, magnitude))
