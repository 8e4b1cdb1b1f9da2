"""What a LoRA adapter changes in a model, by role, and which of that a batch can share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from loguru import logger

from tgi_backends.architectures.registry import FAMILIES
from tgi_backends.checkpoints.peft import MERGE, SavedAdapter, bare_name, read_saved_adapter
from tgi_backends.checkpoints.quantised.coded import read_values
from tgi_backends.checkpoints.slices import TensorSlice, own_rows
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.checkpoints.sources.transposed import Transposed
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.weights import Share, Weights, WeightSpec

Tensors = Mapping[str, StoredTensor]

# The matmuls after which the layers can add a low-rank update.
LOW_RANK_ROLE = re.compile(
    r"head|(encoder\.)?layers\.\d+\.(shared\.|cross\.)?(q|k|v|o|gate|up|down|q(_up)?_rotary|[qkv]_up|(q|kv)_down)"
)
# The weights of which the layers can hold a version for each adapter.
_REPLACEABLE_ROLE = re.compile(r"(embed|head|norm|layers\.\d+\.(attention|mlp)_norm)(\.bias)?")
_ROWS_COMPARED = 256


@dataclass(frozen=True)
class Factors:
    """What an adapter adds to one weight: `scale * up @ down`."""

    down: StoredTensor
    up: StoredTensor
    scale: float
    spec: WeightSpec

    def slices(self, share: Share, head_dim: int, held_as: str | None = None) -> tuple[TensorSlice, TensorSlice]:
        """`down` is cut like the weight's columns and `up` like its rows, so the ranks' results still add up."""
        down = WeightSpec(self.spec.name, self.down.shape, columns_by=self.spec.columns_by, head_dim=self.spec.head_dim)
        up = replace(self.spec, shape=(self.spec.shape[0], self.up.columns), columns_by=None)
        up_part = own_rows(TensorSlice(self.up, up, share, head_dim), up, share, head_dim)
        return TensorSlice(self.down, down, share, head_dim, held_as), up_part


@dataclass(frozen=True)
class Replacement:
    """An adapter's own version of a weight."""

    tensor: StoredTensor
    spec: WeightSpec

    def slice(self, share: Share, head_dim: int) -> TensorSlice:
        return own_rows(TensorSlice(self.tensor, self.spec, share, head_dim), self.spec, share, head_dim)


@dataclass(frozen=True)
class Adapter:
    """By the weight's role, such as "layers.0.q". Factors add to a weight's replacement, if it has both."""

    factors: Mapping[str, Factors]
    replacements: Mapping[str, Replacement]

    def changes(self, role: str) -> bool:
        return role in self.factors or role in self.replacements

    def size(self, share: Share, head_dim: int) -> int:
        """The number of weights that one rank holds for it in a shared batch."""
        parts = [one.slice(share, head_dim) for one in self.replacements.values()]
        parts += [part for role, one in self.factors.items() if role != "embed" for part in one.slices(share, head_dim)]
        table = self.factors.get("embed") if "embed" not in self.replacements else None
        return sum(part.rows * part.columns for part in parts) + (len(share.vocab) * table.down.columns if table else 0)


def read_shared_adapter(folder: str, model: ModelSpec, weights: Weights, base: Tensors) -> Adapter:
    """One of --lora-adapters, which applies to some tokens of a batch and not to others."""
    if model.cache_policy.compresses_from or model.task != "generate":
        raise LoadError(f"--lora-adapters does not work with a compressed KV cache or an embedding model: {MERGE}.")
    saved = read_saved_adapter(as_path(folder))
    alone = "Give the adapter as --model-id"
    if (size := vocabulary_size(saved, model, base)) != model.vocab_size:
        raise LoadError(
            f"{saved.file} has a vocabulary of {size} tokens, and the model one of {model.vocab_size}, so they cannot "
            f"share a batch. {alone}, or {MERGE}."
        )
    adapter = match_adapter(saved, model, weights, base)
    unshared = [
        *(one.spec for role, one in adapter.factors.items() if role != "embed" and not LOW_RANK_ROLE.fullmatch(role)),
        *(one.spec for role, one in adapter.replacements.items() if not _REPLACEABLE_ROLE.fullmatch(role)),
    ]
    saved.refuse_tensors(sorted({spec.name for spec in unshared}), f"These cannot vary within a batch. {alone}")
    return adapter


def vocabulary_size(saved: SavedAdapter, model: ModelSpec, base: Tensors) -> int:
    """Training may have added tokens, and then PEFT saves the embedding."""
    table = saved.replacements.get(_spelling(saved, model, base)["embed"].name)
    is_matrix = table and len(table.shape) == 2 and table.size
    return table.shape[0] - model.input_only_tokens if table and is_matrix else model.vocab_size


def match_adapter(saved: SavedAdapter, model: ModelSpec, weights: Weights, base: Tensors) -> Adapter:
    if saved.changes_tower and model.vision:
        logger.warning("{} also changes the vision tower, which is left as it is. For images, {}.", saved.file, MERGE)
    specs = _spelling(saved, model, base)
    known = {spec.name for spec in specs.values()}
    matrices = {spec.name for spec in specs.values() if len(spec.stored_shape) == 2}
    unknown = [*(saved.loras.keys() - matrices), *(saved.replacements.keys() - known)]
    saved.refuse_tensors(sorted(unknown), "Check that it was made for this model")
    factors, replacements = {}, {}
    for role, spec in specs.items():
        if spec.name in saved.loras:
            factors[role] = Factors(*saved.checked_lora(spec.name, *spec.stored_shape), spec)
        if tensor := saved.replacements.get(spec.name):
            tensor = Transposed(tensor) if spec.transposed else tensor
            saved.require_shape(spec.name, "", tensor, spec.stored_shape)
            may_be_copy = role in ("embed", "head") and not saved.trains_whole(spec.name)
            original = base.get(weights.get(role, weights["embed"]).name)
            if not (may_be_copy and _is_copy(tensor, original, spec.name in saved.loras)):
                replacements[role] = Replacement(tensor, spec)
    if model.tied_head and (table := replacements.get("embed")) and saved.keeps_tied(table.spec.name):
        replacements.setdefault("head", table)
    return Adapter(factors, replacements)


def _spelling(saved: SavedAdapter, model: ModelSpec, base: Tensors) -> Weights:
    """By the family's own names, which a GGUF file does not keep. Of those that suit the adapter, the checkpoint's."""
    names = {*saved.loras, *saved.replacements}

    def matches(weights: Weights) -> tuple[int, int]:
        found = {weight.name for weight in weights.values()}
        return len(names.intersection(map(bare_name, found))), len(found & base.keys())

    forms = (form for spelling in FAMILIES[model.family].spellings for form in (spelling, spelling.without_base()))
    best = max((form.locate(model) for form in forms), key=matches)
    if "lm_head.weight" in names:  # as transformers 5 calls every head
        best["head"] = replace(best["head"], name="lm_head.weight")
    return {role: replace(weight, name=bare_name(weight.name)) for role, weight in best.items()}


def _is_copy(tensor: StoredTensor, original: StoredTensor | None, is_adapted: bool) -> bool:
    """PEFT saves the embedding and the head beside an adapter that targets either."""
    if original is None or original.shape != tensor.shape:
        return False
    if original.dtype not in FLOAT_TYPES.values():
        return is_adapted  # a quantised base cannot be compared, but PEFT does not train what it wraps
    rows = tensor.shape[0]
    spans = (range(start, min(start + _ROWS_COMPARED, rows)) for start in range(0, rows, _ROWS_COMPARED))
    # Training may have held the base in a narrower type.
    return all(np.allclose(read_values(tensor, span), read_values(original, span), 2**-7, 1e-6) for span in spans)
