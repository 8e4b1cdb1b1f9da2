"""A model's config and its tensors, whatever they are stored in."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tgi_backends.architectures.parts.names import best_match
from tgi_backends.architectures.parts.rope import override_rope
from tgi_backends.architectures.registry import FAMILIES, VISION_FAMILIES, describe, identify_vision
from tgi_backends.checkpoints.adapter_dir import check_adapter_dir
from tgi_backends.checkpoints.adapters import Adapter, Factors, read_shared_adapter
from tgi_backends.checkpoints.baichuan import settle_generation
from tgi_backends.checkpoints.gguf_model import gguf_spec, gguf_tensors, gguf_weights
from tgi_backends.checkpoints.layout import OWN_ADAPTER, OWN_SPECULATOR, find_gguf, speculator_kind
from tgi_backends.checkpoints.own_adapter import apply_adapter
from tgi_backends.checkpoints.peft import SavedAdapter, read_saved_adapter
from tgi_backends.checkpoints.quantised.at_load import block_format
from tgi_backends.checkpoints.quantised.coded import CodedSlice, CodedTensor
from tgi_backends.checkpoints.quantised.detection import (
    declared_settings,
    gather_matrices,
    matrix_name,
    settle_scheme,
    without_stale_settings,
)
from tgi_backends.checkpoints.slices import TensorSlice, own_rows, spans_of
from tgi_backends.checkpoints.sources.folder import read_folder
from tgi_backends.checkpoints.sources.gguf_file import read_gguf
from tgi_backends.checkpoints.sources.joined import join_rows
from tgi_backends.checkpoints.sources.memory import read_weight_dict
from tgi_backends.checkpoints.sources.reshaped import reshaped
from tgi_backends.checkpoints.sources.stored import BLOCKS, FLOAT_TYPES, SIZES, StoredTensor
from tgi_backends.checkpoints.sources.transposed import Transposed
from tgi_backends.checkpoints.speculators import SavedSpeculator, read_speculator
from tgi_backends.checkpoints.tower import why_no_images
from tgi_backends.checkpoints.transformers_backend import float_weights, transformers_spec
from tgi_backends.checkpoints.verification import Findings, compare
from tgi_backends.common.errors import Inexpressible, LoadError
from tgi_backends.common.files import as_path, is_present, read_json
from tgi_backends.common.settings import Settings, folder_settings
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.schemes import AT_LOAD, DESCRIPTIONS, Scheme
from tgi_backends.specs.config import ModelConfig, summarise
from tgi_backends.specs.model import DtypeName, ModelSpec
from tgi_backends.specs.speculators import Eagle3
from tgi_backends.specs.weights import Share, WeightSpec

_ROWS_PER_COMPARISON = 256
_STORED_DTYPES: dict[str, DtypeName] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

Tensors = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # how errors name it
    spec: ModelSpec
    weights: Mapping[str, WeightSpec]  # by role, such as "layers.0.q"
    tensors: Tensors  # by stored name
    settings: Settings  # what the spec was read from
    scheme: Scheme | None = None  # what float matrices are rounded to while they load
    quantisation: str | None = None  # for the log: the scheme, or the stored format
    adapter_folders: tuple[tuple[str, str], ...] = ()
    own_adapter: SavedAdapter | None = None  # one that was given as the model
    own_factors: Mapping[str, Factors] = field(default_factory=dict)  # its low-rank part, by role
    no_family: str | None = None  # why it runs on the transformers back end, if it does
    notes: tuple[str, ...] = ()  # what the operator should be told
    tower: Tensors = field(default_factory=dict)  # the vision tower's and the projector's, if images are served
    declared: Settings = field(default_factory=lambda: Settings({}, ""))  # how its files say that they are quantised
    no_images: str = "This model reads only text. Leave the images out."  # the answer to them without `spec.vision`
    speculator: SavedSpeculator | None = None

    @property
    def model_type(self) -> str:
        """Of the whole model, where `spec.family` is its decoder's."""
        return identify_vision(self.settings) or self.spec.family

    @cached_property
    def config(self) -> ModelConfig:
        return summarise(self.spec, self.settings.integer("intermediate_size", 0))

    @cached_property
    def adapters(self) -> list[Adapter]:
        weights = dict(self.weights)
        return [read_shared_adapter(folder, self.spec, weights, self.tensors) for _, folder in self.adapter_folders]

    @cached_property
    def unmerged(self) -> dict[str, Factors]:
        """Those of `own_factors` whose weights are stored quantised. They are computed in every step instead."""
        types = {role: self.tensors[self.weights[role].name].dtype for role in self.own_factors}
        return {role: one for role, one in self.own_factors.items() if types[role] not in FLOAT_TYPES.values()}

    @cached_property
    def findings(self) -> Findings:
        return compare(self.spec, self.weights, self.tensors)

    def of_speculator(self) -> "Checkpoint":
        """Its weights, to be read like the model's."""
        saved = self.speculator
        assert saved
        spec = saved.spec.network if isinstance(saved.spec, Eagle3) else self.spec
        scheme = AT_LOAD.get(saved.quantize) if saved.quantize else self.scheme
        return Checkpoint(saved.origin, spec, saved.weights, saved.tensors, Settings({}, saved.origin), scheme)

    def verify_load(self) -> None:
        """Raise a LoadError unless the tensors are exactly those that the config calls for."""
        if problems := self.findings.problems(self.origin):
            raise LoadError(" ".join(problems))

    def on_device(self, device: str, kvargs: Kvargs) -> "Checkpoint":
        """The C++ kernels must widen FP8 to multiply it. Int8 has the same size, and is faster and more accurate."""
        if self.scheme != "fp8" or device != "cpu" or kvargs.kernels not in ("auto", "cpu"):
            return self
        line = f"--quantize fp8 gives {DESCRIPTIONS['int8']}, since a CPU has no FP8 arithmetic"
        return replace(self, scheme="int8", quantisation=line)

    def block_size(self, role: str) -> int:
        """How many of a weight's columns are quantised together."""
        tensor = self.tensors.get(self.weights[role].name)
        if isinstance(tensor, CodedTensor):
            return tensor.block_size
        return SIZES.get(self._rounded_to(role) or tensor.dtype, (1,))[0] if tensor else 1

    def slice(self, role: str, share: Share) -> TensorSlice | CodedSlice:
        if self.findings.missing or self.findings.misshapen or self.findings.unusable:
            self.verify_load()
        weight = self.weights[role]
        tensor, head_dim = self.tensors[weight.name], self.spec.attention.head_dim
        if isinstance(tensor, CodedTensor):
            return own_rows(CodedSlice(tensor, *spans_of(weight, share, head_dim)), weight, share, head_dim)
        return own_rows(TensorSlice(tensor, weight, share, head_dim, self._rounded_to(role)), weight, share, head_dim)

    def _rounded_to(self, role: str) -> str | None:
        return self.scheme and block_format(self.scheme, role, self.weights[role], self.spec)


def open_checkpoint(kvargs: Kvargs, *, quick: bool = False, stored: Tensors | None = None) -> Checkpoint:
    """Read the config and the tensors' headers. `stored` stands in for a folder's weight files.

    A tied model may store a head all the same, which is used if it differs from the embedding.
    With `quick` they are taken to be equal, which is enough for an estimate of memory.
    """
    path = as_path(kvargs.weight_dir)
    checkpoint = _open_model(path, kvargs, quick, stored)
    if is_present(path / OWN_SPECULATOR) and kvargs.draft_model:
        raise LoadError("--model-id is a speculator already. Leave out --draft-model, or serve the speculator's base.")
    folder = as_path(kvargs.draft_model) if kvargs.draft_model else (path / OWN_SPECULATOR).resolve()
    if not kvargs.may_draft or not speculator_kind(folder):
        return checkpoint
    if checkpoint.no_family or checkpoint.spec.task == "embed":
        cause = "runs through transformers" if checkpoint.no_family else "generates no text"
        raise LoadError(f"{folder} cannot draft for a model that {cause}. Serve the model without it.")
    speculator = read_speculator(folder, checkpoint.spec, kvargs.speculate)
    return replace(checkpoint, speculator=replace(speculator, quantize=kvargs.draft_quantize))


def _open_model(path: Path, kvargs: Kvargs, quick: bool, stored: Tensors | None) -> Checkpoint:
    gguf_path = find_gguf(path)
    checkpoint = _open_gguf(gguf_path, kvargs) if gguf_path else _open_folder(path, kvargs, stored)
    if is_present(path / OWN_ADAPTER):
        checkpoint = replace(checkpoint, own_adapter=read_saved_adapter((path / OWN_ADAPTER).resolve()))
    if checkpoint.no_family:
        return _settle_types(checkpoint, kvargs)
    if kvargs.lora_adapter_dir:
        check_adapter_dir(kvargs.lora_adapter_dir, checkpoint.spec)
    checkpoint = replace(_settle_types(_settle_head(checkpoint, quick), kvargs), adapter_folders=kvargs.lora_adapters)
    if not checkpoint.own_adapter:
        return checkpoint
    adapted = apply_adapter(checkpoint.own_adapter, checkpoint.spec, dict(checkpoint.weights), checkpoint.tensors)
    return replace(checkpoint, **adapted._asdict())


def _open_gguf(path: Path, kvargs: Kvargs) -> Checkpoint:
    if kvargs.weight_dict:
        raise LoadError(f"weight_dict needs a weight_dir with a config.json, and {path} is a GGUF file.")
    file = read_gguf(path)
    spec = _with_overrides(gguf_spec(path, file, kvargs.baichuan_generation), kvargs)
    return Checkpoint(str(path), spec, gguf_weights(spec, file), gguf_tensors(spec, file), Settings({}, str(path)))


def _open_folder(path: Path, kvargs: Kvargs, stored: Tensors | None) -> Checkpoint:
    settings, notes = settle_generation(read_settings(path), path, kvargs.baichuan_generation)
    try:
        spec = _with_overrides(describe(settings), kvargs)
    except Inexpressible as reason:
        settings = without_stale_settings(settings, lambda: read_folder(path) if stored is None else stored)
        spec = transformers_spec(settings, kvargs, reason)
        weights, floats = float_weights(read_folder(path) if stored is None else dict(stored))
        return Checkpoint(str(path), spec, weights, floats, settings, no_family=str(reason), notes=notes)
    if _pools_last_token(path):
        spec = replace(spec, task="embed")
    quantisation = declared_settings(settings, path)
    if stored is None:
        stored = read_weight_dict(kvargs.weight_dict) if kvargs.weight_dict else read_folder(path)
    origin = "weight_dict" if kvargs.weight_dict else str(path)
    spellings, tower = list(FAMILIES[spec.family].spellings), {}
    if spec.vision:
        family = VISION_FAMILIES[spec.vision.model_type]
        spellings = family.spellings(spellings)
        tower = {name: tensor for name, tensor in stored.items() if family.is_in_tower(name)}
        stored = {name: tensor for name, tensor in stored.items() if name not in tower}
    # A quantised matrix is stored in parts, under other suffixes than ".weight".
    names, weights = best_match(spellings, spec, {*stored, *map(matrix_name, stored)})
    tensors = gather_matrices(quantisation, weights, join_rows(stored, names.continued), origin)
    for name, weight in {weight.name: weight for weight in weights.values()}.items():
        if name in tensors and not isinstance(tensors[name], CodedTensor):
            tensors[name] = _upright(tensors[name], weight)
    used = {name: tensor for name, tensor in tensors.items() if not re.search(names.unused, name)}
    checkpoint = Checkpoint(origin, spec, weights, used, settings, notes=notes, tower=tower, declared=quantisation)
    return _settle_images(checkpoint, path, kvargs)


def _settle_images(checkpoint: Checkpoint, folder: Path, kvargs: Kvargs) -> Checkpoint:
    spec = checkpoint.spec
    if not spec.vision:
        return checkpoint
    text_only = replace(checkpoint, spec=replace(spec, vision=None), tower={})
    if not kvargs.max_images or spec.task == "embed":
        return replace(text_only, no_images="This server takes no images. Leave them out, or raise --max-images.")
    if not (problem := why_no_images(folder, checkpoint.tower)):
        return checkpoint
    if not VISION_FAMILIES[spec.vision.model_type].is_optional:
        raise LoadError(f"{problem} Or serve only text, with --max-images 0.")
    return replace(text_only, no_images=problem, notes=(*checkpoint.notes, f"Serving only text. {problem}"))


def _upright(tensor: StoredTensor, weight: WeightSpec) -> StoredTensor:
    """A view of `tensor` in the weight's `stored_shape`."""
    if weight.reshaped:
        shape = weight.stored_shape
        tensor = reshaped(tensor, shape[:-2] + shape[-2:][::-1] if weight.transposed else shape)
    return Transposed(tensor) if weight.transposed else tensor


def read_settings(folder: Path) -> Settings:
    path = folder / "config.json"
    if not is_present(path):
        if is_present(folder / "adapter_config.json"):
            raise LoadError(f"{folder} is an adapter. Give it to `LLM`, or in lora_adapters beside its base model.")
        raise LoadError(f"{folder} has no config.json and no GGUF file. Set --model-id to the model's own folder.")
    if speculator_kind(folder):
        raise LoadError(f"{folder} is a speculator. Give it to `LLM`, or as draft_model beside its base model.")
    return Settings(read_json(path), str(path))


def _pools_last_token(folder: Path) -> bool:
    """Sentence-transformers models declare their pooling beside a config that may name a generating class."""
    pooling = folder_settings(folder / "1_Pooling", "config.json")
    pooling.choice("pooling_mode", ("lasttoken",))
    for key in pooling.values:
        if key.startswith("pooling_mode_") and key != "pooling_mode_lasttoken" and pooling.flag(key):
            pooling.refuse(key, "only embedding models that pool the last token are supported")
    for module in ("2_Dense", "3_Dense"):
        if is_present(folder / module):
            raise LoadError(f"{folder / module} projects the embedding, which is not supported. Choose another model.")
    return bool(pooling.values)


def _with_overrides(spec: ModelSpec, kvargs: Kvargs) -> ModelSpec:
    return replace(override_rope(spec, kvargs), vocab_size=kvargs.vocab_size or spec.vocab_size)


def _settle_head(checkpoint: Checkpoint, quick: bool) -> Checkpoint:
    spec, weights, tensors = checkpoint.spec, dict(checkpoint.weights), dict(checkpoint.tensors)
    embed, head = weights["embed"], weights["head"]
    if spec.tied_head and head.name in tensors:
        if embed.name not in tensors:  # of two tied tensors, safetensors may keep either
            weights["embed"] = head
        elif not _are_equal(tensors[embed.name], tensors[head.name], quick):
            spec = replace(spec, tied_head=False)
    if spec.tied_head or spec.task == "embed":
        del weights["head"]
        if bias := weights.pop("head.bias", None):
            tensors.pop(bias.name, None)
        if weights["embed"] is not head:
            tensors.pop(head.name, None)
    return replace(checkpoint, spec=spec, weights=weights, tensors=tensors)


def _settle_types(checkpoint: Checkpoint, kvargs: Kvargs) -> Checkpoint:
    tensors = checkpoint.tensors
    sizes: Counter[DtypeName] = Counter()
    for name in {weight.name for weight in checkpoint.weights.values()} & tensors.keys():
        if not isinstance(tensors[name], CodedTensor):
            sizes[_STORED_DTYPES.get(tensors[name].dtype, checkpoint.spec.stored_dtype)] += tensors[name].size
    dtype = max(sorted(sizes), key=sizes.__getitem__, default=checkpoint.spec.stored_dtype)
    scheme, quantisation = settle_scheme(kvargs, tensors, checkpoint.origin)
    if scheme and dtype == "float32":  # which would make the kernels widen every weight at every step
        dtype = "float16"
    spec = replace(checkpoint.spec, stored_dtype=dtype)
    return replace(checkpoint, spec=spec, scheme=scheme, quantisation=quantisation)


def _are_equal(first: StoredTensor, second: StoredTensor, quick: bool) -> bool:
    if first == second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype) or first.dtype not in BLOCKS or len(first.shape) != 2:
        return False
    rows = first.shape[0]
    spans = [(start, min(start + _ROWS_PER_COMPARISON, rows)) for start in range(0, rows, _ROWS_PER_COMPARISON)]
    return quick or all(np.array_equal(first.read(*span), second.read(*span)) for span in spans)
