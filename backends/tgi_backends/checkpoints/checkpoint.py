"""A model's config and its tensors, whatever they are stored in."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tgi_backends.architectures.registry import FAMILIES, configure, has_family
from tgi_backends.architectures.rope import override_rope
from tgi_backends.checkpoints.adapters import Adapter, read_adapter
from tgi_backends.checkpoints.gguf_model import gguf_config, gguf_weights
from tgi_backends.checkpoints.layout import find_gguf
from tgi_backends.checkpoints.quantised.at_load import block_format
from tgi_backends.checkpoints.quantised.coded import CodedSlice, CodedTensor
from tgi_backends.checkpoints.quantised.detection import declared_settings, gather_matrices, settle_scheme
from tgi_backends.checkpoints.slices import TensorSlice, spans_of
from tgi_backends.checkpoints.sources.folder import read_folder
from tgi_backends.checkpoints.sources.gguf_file import read_gguf
from tgi_backends.checkpoints.sources.memory import read_weight_dict
from tgi_backends.checkpoints.sources.stored import BLOCKS, SIZES, StoredTensor
from tgi_backends.checkpoints.transformers_backend import float_weights, transformers_spec
from tgi_backends.checkpoints.verification import Findings, compare
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path, is_present, read_json, read_optional_json
from tgi_backends.common.settings import Settings
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.schemes import Scheme
from tgi_backends.specs.model import DtypeName, ModelConfig
from tgi_backends.specs.weights import Axis, Share, Weights, WeightSpec, divide

_ROWS_PER_COMPARISON = 256
_STORED_DTYPES: dict[str, DtypeName] = {"F32": "float32", "BF16": "bfloat16"}

Tensors = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # how errors name it
    config: ModelConfig
    weights: Mapping[str, WeightSpec]  # by role
    tensors: Tensors  # by stored name
    scheme: Scheme | None = None  # what float matrices are rounded to while they load
    quantisation: str | None = None  # that, or how they are stored, in words
    adapter_folders: tuple[tuple[str, str], ...] = ()

    @cached_property
    def adapters(self) -> list[Adapter]:
        return [read_adapter(name, folder, self.config, self.tensors) for name, folder in self.adapter_folders]

    @cached_property
    def findings(self) -> Findings:
        return compare(self.config, self.weights, self.tensors)

    def verify_load(self) -> None:
        """Raise a LoadError unless the tensors are exactly those that the config calls for."""
        if problems := self.findings.problems(self.origin):
            raise LoadError(" ".join(problems))

    def share(self, rank: int, world_size: int) -> Share:
        block_sizes: dict[Axis, int] = {}
        for role, spec in self.weights.items():
            if spec.columns_by and (tensor := self.tensors.get(spec.name)):
                if isinstance(tensor, CodedTensor):
                    size = tensor.block_size
                else:
                    size = SIZES.get(self._rounded_to(role) or tensor.dtype, (1,))[0]
                block_sizes[spec.columns_by] = max(block_sizes.get(spec.columns_by, 1), size)
        return divide(self.config, rank, world_size, block_sizes)

    def slice(self, role: str, share: Share) -> TensorSlice | CodedSlice:
        if self.findings.missing or self.findings.misshapen or self.findings.unusable:
            self.verify_load()
        spec = self.weights[role]
        tensor, head_dim = self.tensors[spec.name], self.config.head_dim
        if isinstance(tensor, CodedTensor):
            return CodedSlice(tensor, *spans_of(spec, share, head_dim))
        return TensorSlice(tensor, spec, share, head_dim, self._rounded_to(role))

    def _rounded_to(self, role: str) -> str | None:
        return self.scheme and block_format(self.scheme, role, self.weights[role])


def open_checkpoint(kvargs: Kvargs, *, quick: bool = False, stored: Tensors | None = None) -> Checkpoint:
    """Read the config and the tensors' headers. `stored` stands in for a folder's weight files.

    A tied model may store a head all the same, which is used if it differs from the embedding.
    With `quick` they are taken to be equal, which is enough for an estimate of memory.
    """
    return replace(_open_model(kvargs, quick, stored), adapter_folders=kvargs.lora_adapters)


def _open_model(kvargs: Kvargs, quick: bool, stored: Tensors | None) -> Checkpoint:
    path = as_path(kvargs.weight_dir)
    if gguf_path := find_gguf(path):
        if kvargs.weight_dict:
            raise LoadError(f"weight_dict needs a weight_dir with a config.json, and {gguf_path} is a GGUF file.")
        file = read_gguf(gguf_path)
        config = _with_overrides(gguf_config(gguf_path, file), kvargs)
        return _assemble(str(gguf_path), config, gguf_weights(config, file), file.tensors, kvargs, quick)

    settings = read_settings(path)
    if not has_family(settings):
        config = transformers_spec(settings, kvargs)
        weights, floats = float_weights(read_folder(path) if stored is None else dict(stored))
        config = replace(config, stored_dtype=_commonest_dtype(config, weights, floats))
        return Checkpoint(str(path), config, weights, floats)
    config = _with_overrides(configure(settings), kvargs)
    if _pools_last_token(path):
        config = replace(config, task="embed")
    quantisation = declared_settings(settings, path)
    if (tensors := stored) is None:
        tensors = read_weight_dict(kvargs.weight_dict) if kvargs.weight_dict else read_folder(path)
    weights = FAMILIES[config.family].weights(config, settings, tensors.keys())
    if not any(name.startswith("model.layers.") for name in tensors) and "norm.weight" in tensors:
        weights = {role: replace(spec, name=spec.name.removeprefix("model.")) for role, spec in weights.items()}
    origin = "weight_dict" if kvargs.weight_dict else str(path)
    return _assemble(origin, config, weights, gather_matrices(quantisation, weights, tensors, origin), kvargs, quick)


def read_settings(folder: Path) -> Settings:
    path = folder / "config.json"
    if not is_present(path):
        if is_present(folder / "adapter_config.json"):
            raise LoadError(f"{folder} is an adapter. Give its base model as --model-id, and it in --lora-adapters.")
        raise LoadError(f"{folder} has no config.json and no GGUF file. Set --model-id to the model's own folder.")
    return Settings(read_json(path), str(path))


def _pools_last_token(folder: Path) -> bool:
    """Sentence-transformers models declare their pooling beside a config that may name a generating class."""
    path = folder / "1_Pooling" / "config.json"
    pooling = Settings(read_optional_json(path), str(path))
    pooling.choice("pooling_mode", ("lasttoken",))
    for key in pooling.values:
        if key.startswith("pooling_mode_") and key != "pooling_mode_lasttoken" and pooling.flag(key):
            pooling.refuse(key, "only embedding models that pool the last token are supported")
    for module in ("2_Dense", "3_Dense"):
        if is_present(folder / module):
            raise LoadError(f"{folder / module} projects the embedding, which is not supported. Choose another model.")
    return bool(pooling.values)


def _with_overrides(config: ModelConfig, kvargs: Kvargs) -> ModelConfig:
    return replace(override_rope(config, kvargs), vocab_size=kvargs.vocab_size or config.vocab_size)


def _assemble(
    origin: str, config: ModelConfig, weights: Weights, tensors: Tensors, kvargs: Kvargs, quick: bool
) -> Checkpoint:
    embed, head = weights["embed"], weights["head"]
    if config.tied_head and head.name in tensors:
        if embed.name not in tensors:  # of two tied tensors, safetensors may keep either
            weights["embed"] = head
        elif not _are_equal(tensors[embed.name], tensors[head.name], quick):
            config = replace(config, tied_head=False)
    if config.tied_head or config.task == "embed":
        del weights["head"]

    stored_dtype = _commonest_dtype(config, weights, tensors)
    scheme, quantisation = settle_scheme(kvargs, tensors, origin)
    if scheme and stored_dtype == "float32":  # which would make the kernels widen every weight at every step
        stored_dtype = "float16"
    return Checkpoint(origin, replace(config, stored_dtype=stored_dtype), weights, tensors, scheme, quantisation)


def _commonest_dtype(config: ModelConfig, weights: Weights, tensors: Tensors) -> DtypeName:
    sizes: Counter[DtypeName] = Counter()
    for name in {spec.name for spec in weights.values()} & tensors.keys():
        if not isinstance(tensors[name], CodedTensor):
            sizes[_STORED_DTYPES.get(tensors[name].dtype, "float16")] += tensors[name].size
    return max(sorted(sizes), key=sizes.__getitem__, default=config.stored_dtype)


def _are_equal(first: StoredTensor, second: StoredTensor, quick: bool) -> bool:
    if first == second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype) or first.dtype not in BLOCKS or len(first.shape) != 2:
        return False
    rows = first.shape[0]
    spans = [(start, min(start + _ROWS_PER_COMPARISON, rows)) for start in range(0, rows, _ROWS_PER_COMPARISON)]
    return quick or all(np.array_equal(first.read(*span), second.read(*span)) for span in spans)
