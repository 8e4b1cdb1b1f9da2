"""How a model's weights are declared, and the part of them that one rank holds."""

from dataclasses import dataclass
from typing import Literal

# The fields of `Share`: the dimensions along which ranks divide the model.
Axis = Literal["heads", "kv_heads", "vocab", "input_vocab", "mlp", "expert", "shared_expert"]


@dataclass(frozen=True)
class WeightSpec:
    """One weight, `[out, in]` or a vector, and where the checkpoint keeps it. With no axis, every rank holds it all."""

    name: str
    shape: tuple[int, ...]
    rows_by: Axis | None = None
    columns_by: Axis | None = None
    packed_shape: tuple[int, ...] | None = None  # of the stored tensor, where that holds several weights
    first_row: int = 0  # within that tensor
    paired_rows: bool = False  # each head's rows are stored as rotary pairs, as GGUF does for Llama
    transposed: bool = False  # stored as `[in, out]`, unless it is quantised
    reshaped: bool = False  # stored in the same order under some other shape
    # Weights that take turns in their tensor: this one has `run` rows of every `stride`.
    run: int = 0
    stride: int = 0
    head_dim: int = 0  # one head's rows or columns, if that is not the attention's `head_dim`

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.packed_shape or self.shape


# By role, which is our name for a weight in every family: "embed", "layers.0.q", "layers.0.q.bias" and so on.
Weights = dict[str, WeightSpec]


@dataclass(frozen=True)
class Share:
    """One rank's part of each dimension."""

    heads: range
    kv_heads: range
    vocab: range
    input_vocab: range  # the same, and on the last rank the tokens that have no logit
    mlp: range
    expert: range  # of the width of every expert
    shared_expert: range
