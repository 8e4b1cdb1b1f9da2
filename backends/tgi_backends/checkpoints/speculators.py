"""A speculator's config and tensors, matched against the model that it drafts for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tgi_backends.checkpoints.eagle import TOKEN_MASK, TOKEN_OFFSETS, eagle_weights, read_eagle, read_token_ids
from tgi_backends.checkpoints.layout import list_folder, medusa_files, speculator_kind
from tgi_backends.checkpoints.sources.folder import read_folder, read_weight_files
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.checkpoints.verification import compare
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import read_json
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.roles import with_biases
from tgi_backends.specs.speculators import Medusa, MlpSpeculator, SpeculatorSpec
from tgi_backends.specs.weights import Weights, WeightSpec

_MOST_HEADS = 64
_EAGLE_DRAFT_LENGTH = 4

Tensors = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class SavedSpeculator:
    origin: str
    spec: SpeculatorSpec
    draft_length: int
    weights: Weights  # by role. Only those that drafts of this length need
    tensors: Tensors
    borrowed: str | None = None  # the role of a matrix of the model that it uses too
    token_ids: Sequence[int] = ()  # of EAGLE's logits
    quantize: str | None = None  # --draft-quantize. Without it, the weights are rounded as the model's are


def read_speculator(folder: Path, model: ModelSpec, speculate: int) -> SavedSpeculator:
    """Raises a LoadError unless every tensor has its place, and fits the model."""
    settings = Settings(read_json(folder / "config.json"), str(folder / "config.json"))
    medusa = medusa_files(list_folder(folder))
    tensors = read_weight_files([folder / medusa[0]]) if medusa else read_folder(folder)
    if (kind := speculator_kind(folder)) == "eagle":
        eagle = read_eagle(settings, tensors, model)
        _require_fit(settings, model, eagle.feature_size, eagle.network.vocab_size)
        used = _verified(folder, model, eagle_weights(eagle), _without(tensors, {TOKEN_OFFSETS, TOKEN_MASK}))
        token_ids = read_token_ids(eagle, tensors.get(TOKEN_OFFSETS), str(folder))
        length, borrowed = speculate or _EAGLE_DRAFT_LENGTH, "embed" if eagle.shares_embedding else None
        return SavedSpeculator(str(folder), eagle, length, eagle_weights(eagle), used, borrowed, token_ids)
    spec, kept = _read_medusa(settings, tensors, model) if kind == "medusa" else _read_mlp(settings, tensors, model)
    if (length := speculate or spec.heads) > spec.heads:
        raise LoadError(
            f"--speculate is {speculate}, but {folder} has only {spec.heads} heads. Lower it, or leave it out."
        )
    _verified(folder, model, _weights(spec, model, spec.heads), kept)
    weights = _weights(spec, model, length)
    used = {weight.name: tensors[weight.name] for weight in weights.values()}
    shares_head = isinstance(spec, Medusa) and spec.shares_head
    borrowed = ("embed" if model.tied_head else "head") if shares_head else None
    return SavedSpeculator(str(folder), spec, length, weights, used, borrowed)


def _verified(folder: Path, model: ModelSpec, weights: Weights, tensors: Tensors) -> Tensors:
    if problems := compare(model, weights, tensors).problems(str(folder)):
        raise LoadError(" ".join(problems))
    return tensors


def _read_medusa(settings: Settings, tensors: Tensors, model: ModelSpec) -> tuple[Medusa, Tensors]:
    heads = settings.integer("medusa_num_heads", most=_MOST_HEADS)
    blocks = settings.integer("medusa_num_layers", 1, least=0, most=_MOST_HEADS)
    output, first = tensors.get(f"0.{blocks}.weight"), tensors.get("0.0.linear.weight")
    if known := output or first:
        _require_fit(settings, model, known.columns, output.shape[0] if output and output.shape else model.vocab_size)
    # The authors' files hold more heads than their configs count.
    spare = {name for name in tensors if (head := re.match(r"(\d{1,9})\.\d+\.", name)) and int(head[1]) >= heads}
    return Medusa(heads, blocks, shares_head=output is None and blocks > 0), _without(tensors, spare)


def _read_mlp(settings: Settings, tensors: Tensors, model: ModelSpec) -> tuple[MlpSpeculator, Tensors]:
    hidden = settings.integer("emb_dim", model.hidden_size)
    _require_fit(settings, model, hidden, settings.integer("vocab_size", model.vocab_size))
    heads, width = settings.integer("n_predict", most=_MOST_HEADS), settings.integer("inner_dim", 0, least=0) or hidden
    spec = MlpSpeculator(heads, width, settings.flag("tie_weights"), settings.flag("scale_input"))
    # Tied weights may be stored once for each head.
    untied = _weights(MlpSpeculator(heads, width, False, False), model, heads)
    copies = {untied[role].name for role in untied.keys() - _weights(spec, model, heads).keys()}
    return spec, _without(tensors, copies)


def _weights(spec: Medusa | MlpSpeculator, model: ModelSpec, heads: int) -> Weights:
    hidden, vocab = model.hidden_size, model.vocab_size
    weights: Weights = {}
    for head in range(heads):
        if isinstance(spec, Medusa):
            names = [f"{head}.{block}" for block in range(spec.blocks)]
            weights |= with_biases({one: WeightSpec(f"{one}.linear.weight", (hidden, hidden)) for one in names}, names)
            if not spec.shares_head:
                weights[f"{head}.head"] = WeightSpec(f"{head}.{spec.blocks}.weight", (vocab, hidden))
            continue
        for part, stored, shape in (
            ("embed", "emb", (vocab, spec.width)),
            ("proj", "proj", (spec.width, spec.width if head else hidden)),
            ("norm", "ln", (spec.width,)),
            ("head", "head", (vocab, spec.width)),
        ):
            role = spec.role(part, head)
            weights[role] = WeightSpec(f"speculator.{stored}.{role.partition('.')[0]}.weight", shape)
        weights = with_biases(weights, [spec.role("norm", head)])
    return weights


def _require_fit(settings: Settings, model: ModelSpec, hidden: int, vocab: int) -> None:
    if (hidden, vocab) != (model.hidden_size, model.vocab_size):
        raise LoadError(
            f"{Path(settings.origin).parent} drafts for a model with a hidden size of {hidden} and {vocab} tokens, and "
            f"its base has {model.hidden_size} and {model.vocab_size}. Pair it with the model that it was trained on."
        )


def _without(tensors: Tensors, names: set[str]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name not in names}
