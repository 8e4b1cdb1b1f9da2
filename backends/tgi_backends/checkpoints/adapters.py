"""LoRA adapters as PEFT saves them, checked against the model that they adapt."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tgi_backends.architectures.registry import FAMILIES
from tgi_backends.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tgi_backends.checkpoints.quantised.coded import read_values
from tgi_backends.checkpoints.slices import TensorSlice, own_rows
from tgi_backends.checkpoints.sources.folder import read_weight_files
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path, is_present, read_json, some_of
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.weights import Share, WeightSpec

_MERGE = "merge the adapter into the model's weights and serve those"
_ADAPTABLE_ROLE = re.compile(r"head|layers\.\d+\.(shared\.)?(q|k|v|o|gate|up|down)")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.\w+)?\.weight")
# The other ways to initialise change the base weights too.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal")
# Any other key that is set is refused, since each release of PEFT brings variants that keep the tensors' names.
_KNOWN_KEYS = re.compile(
    "peft_type|r|lora_alpha|alpha_pattern|rank_pattern|use_rslora|bias|init_lora_weights"  # this file reads these
    "|target_(modules|parameters)|exclude_modules|layers_pattern|layers_to_transform|modules_to_save"  # seen in tensors
    "|auto_mapping|base_model_name_or_path|revision|task_type|peft_version|inference_mode|runtime_config"
    "|lora_dropout|fan_in_fan_out|merge_weights|ensure_weight_tying|megatron_core|qalora_group_size"
    "|(loftq|eva|corda|astra|lora_ga)_config"
)
_ROWS_COMPARED = 256


@dataclass(frozen=True)
class Factors:
    """What an adapter adds to one weight: `scale * up @ down`."""

    down: StoredTensor
    up: StoredTensor
    scale: float
    spec: WeightSpec

    def slices(self, share: Share, head_dim: int) -> tuple[TensorSlice, TensorSlice]:
        """`down` is cut like the weight's columns and `up` like its rows, so the ranks' results still add up."""
        down = WeightSpec(self.spec.name, self.down.shape, columns_by=self.spec.columns_by)
        up = replace(self.spec, shape=(self.spec.shape[0], self.up.columns), columns_by=None)
        up_part = own_rows(TensorSlice(self.up, up, share, head_dim), up, share, head_dim)
        return TensorSlice(self.down, down, share, head_dim), up_part


Adapter = Mapping[str, Factors]  # by the weight's role, such as "layers.0.q"


def read_adapter(name: str, folder: str, model: ModelSpec, base: Mapping[str, StoredTensor]) -> Adapter:
    if model.cache_policy.compresses_from or model.task != "generate":
        raise LoadError(f"--lora-adapters does not work with a compressed KV cache or an embedding model: {_MERGE}.")
    path = as_path(folder)
    weights = next((path / file for file in ADAPTER_WEIGHTS if is_present(path / file)), None)
    if weights is None or not is_present(path / ADAPTER_CONFIG):
        raise LoadError(
            f"The adapter {name} needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]} in {path}. "
            "Point --lora-adapters at a folder that PEFT saved."
        )
    settings = Settings(read_json(path / ADAPTER_CONFIG), str(path / ADAPTER_CONFIG))
    _check_options(settings)
    stored = read_weight_files([weights])
    tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in stored.items()}
    # By the family's own names, which a GGUF file or a quantised checkpoint does not keep.
    specs = FAMILIES[model.family].spellings[0].locate(model)
    adaptable = {role: spec for role, spec in specs.items() if _ADAPTABLE_ROLE.fullmatch(role)}
    pairs = _pair_factors(weights, tensors, {_module(spec) for spec in adaptable.values()}, base)
    return {
        role: _checked_factors(weights, settings, spec, pairs[_module(spec)])
        for role, spec in adaptable.items()
        if _module(spec) in pairs
    }


def adapter_size(adapter: Adapter, share: Share, head_dim: int) -> int:
    """The number of weights that one rank holds."""
    return sum(part.rows * part.columns for factors in adapter.values() for part in factors.slices(share, head_dim))


def _module(spec: WeightSpec) -> str:
    return spec.name.removesuffix(".weight")


def _check_options(settings: Settings) -> None:
    settings.choice("peft_type", ("lora",))
    if settings.word("bias", "none") != "none":
        settings.refuse("bias", f"trained biases are not computed, so {_MERGE}")
    if settings.word("init_lora_weights", "true") not in _PLAIN_INITIALISATIONS:
        settings.refuse("init_lora_weights", f"this changes the base weights, so convert it to plain LoRA or {_MERGE}")
    for key, value in settings.values.items():
        if value and settings.word(key) not in ("", "false") and not _KNOWN_KEYS.fullmatch(key):
            settings.refuse(key, f"this option is not computed, so {_MERGE}")


def _pair_factors(
    file: Path, tensors: Mapping[str, StoredTensor], modules: set[str], base: Mapping[str, StoredTensor]
) -> dict[str, dict[str, StoredTensor]]:
    pairs: dict[str, dict[str, StoredTensor]] = {}
    unused = []
    for name, tensor in tensors.items():
        factor = _FACTOR.fullmatch(name)
        if factor and factor["module"] in modules:
            pairs.setdefault(factor["module"], {})[factor["factor"]] = tensor
        elif not _is_copy_of_base(name, tensor, base):
            unused.append(name)
    if unused or not pairs:
        raise LoadError(
            f"{file} has {'tensors that cannot be applied: ' + some_of(unused) if unused else 'no LoRA tensors'}. "
            "An adapter may change this model's attention, its dense MLPs and its head. "
            f"Check that it was made for this model, or {_MERGE}."
        )
    return pairs


def _is_copy_of_base(name: str, tensor: StoredTensor, base: Mapping[str, StoredTensor]) -> bool:
    """PEFT saves the embedding and the head beside an adapter that targets either."""
    is_adapted, name = ".base_layer." in name, name.replace(".base_layer.", ".")
    if name not in ("lm_head.weight", "model.embed_tokens.weight"):
        return False
    original = base.get(name) or base.get("model.embed_tokens.weight")
    if original is None or original.dtype not in FLOAT_TYPES.values():
        return is_adapted  # a quantised base cannot be compared, but PEFT does not train what it wraps
    if original.shape != tensor.shape or tensor.dtype not in FLOAT_TYPES.values():
        return False
    rows = tensor.shape[0]
    spans = (range(start, min(start + _ROWS_COMPARED, rows)) for start in range(0, rows, _ROWS_COMPARED))
    # Training may have held the base in a narrower type.
    return all(np.allclose(read_values(tensor, span), read_values(original, span), 2**-7, 1e-6) for span in spans)


def _checked_factors(file: Path, settings: Settings, spec: WeightSpec, pair: Mapping[str, StoredTensor]) -> Factors:
    module = _module(spec)
    rank = _option(settings, "r", "rank_pattern", module)
    outputs, inputs = spec.stored_shape
    for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
        tensor = pair.get(factor)
        if tensor is None or tensor.shape != shape or tensor.dtype not in FLOAT_TYPES.values():
            found = f"{tensor.dtype} {list(tensor.shape)}" if tensor else "missing"
            raise LoadError(
                f"{module}.lora_{factor} in {file} is {found}, and its config and the model call for floats of shape "
                f"{[int(size) for size in shape]}. Check that the adapter was made for this model."
            )
    divisor = math.sqrt(rank) if settings.flag("use_rslora") else rank
    return Factors(pair["A"], pair["B"], _option(settings, "lora_alpha", "alpha_pattern", module) / divisor, spec)


def _option(settings: Settings, key: str, patterns_key: str, module: str) -> float:
    """A number that a pattern on the end of the module's name may override. PEFT's default is 8 for both."""
    patterns = settings.section(patterns_key)
    for pattern in patterns.values:
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return patterns.number(pattern)
        except re.error:
            settings.refuse(patterns_key, "each key must be a module's name or a regular expression")
    return settings.number(key, 8)
