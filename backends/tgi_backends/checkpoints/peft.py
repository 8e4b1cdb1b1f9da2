"""A LoRA adapter's files as PEFT saves them, whatever the model."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tgi_backends.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tgi_backends.checkpoints.sources.folder import read_weight_files
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.checkpoints.sources.transposed import Transposed
from tgi_backends.checkpoints.verification import TRAINING_HEAD
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import is_present, read_json, some_of
from tgi_backends.common.settings import Settings

MERGE = "merge the adapter into the model's weights and serve those"
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(\.\w+)??(\.weight)?")
# PEFT, TRL and vision models each wrap the decoder, and releases of transformers nest it differently.
_WRAPPERS = re.compile(r"^((base_model|pretrained_model|model|language_model|text_model)\.)+")
_WRAPPED_MODULE = re.compile(r"\.(base_layer|modules_to_save(\.\w+(?=\.))?)(?=\.)")
_TOWER = re.compile(r"(vision_(tower|model)|visual|multi_modal_projector|connector)\.")
# The other ways to initialise change the base weights too.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal")
# Any other key that is set is refused, since each release of PEFT brings variants that keep the tensors' names.
_KNOWN_KEYS = re.compile(
    "peft_type|r|lora_alpha|alpha_pattern|rank_pattern|use_rslora|init_lora_weights|ensure_weight_tying"  # read here
    "|target_(modules|parameters)|exclude_modules|layers_pattern|layers_to_transform"  # seen in the tensors
    "|bias|modules_to_(save|tie)|target_modules_to_tie"
    "|auto_mapping|base_model_name_or_path|revision|task_type|peft_version|inference_mode|runtime_config"
    "|lora_dropout|fan_in_fan_out|merge_weights|megatron_core|qalora_group_size"
    "|(loftq|eva|corda|astra|lora_ga)_config"
)


class Lora(NamedTuple):
    """It adds `scale * up @ down` to a weight."""

    down: StoredTensor
    up: StoredTensor
    scale: float


@dataclass(frozen=True)
class SavedAdapter:
    """Both mappings go by the `bare_name` of the model's tensor that is changed."""

    file: Path
    settings: Settings
    loras: Mapping[str, Lora]
    replacements: Mapping[str, StoredTensor]  # `modules_to_save`, trained biases, and a saved embedding or head
    changes_tower: bool = False  # it also has tensors for a vision tower, which are in neither

    def trains_whole(self, name: str) -> bool:
        module = name.rpartition(".")[0]
        return any(module.endswith(bare_name(str(each))) for each in self.settings.items("modules_to_save"))

    def keeps_tied(self, name: str) -> bool:
        """Whether replacing a tied embedding or head replaces the other too. `modules_to_save` trains a copy."""
        return self.settings.flag("ensure_weight_tying") or not self.trains_whole(name)

    def refuse_tensors(self, names: list[str], advice: str) -> None:
        if names:
            raise LoadError(f"{self.file} has tensors that cannot be applied: {some_of(names)}. {advice}, or {MERGE}.")

    def require_shape(self, name: str, what: str, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape or tensor.dtype not in FLOAT_TYPES.values():
            raise LoadError(
                f"{name.removesuffix('.weight')}{what} in {self.file} is {tensor.dtype} {list(tensor.shape)}, and its "
                f"config and the model call for floats of shape {list(shape)}. "
                "Check that the adapter was made for this model."
            )

    def checked_lora(self, name: str, outputs: int, inputs: int) -> Lora:
        lora = self.loras[name]
        self.require_shape(name, ".lora_A", lora.down, (*lora.down.shape[:1], inputs))
        self.require_shape(name, ".lora_B", lora.up, (outputs, lora.up.columns))
        return lora


def bare_name(name: str) -> str:
    return _WRAPPERS.sub("", _WRAPPED_MODULE.sub("", name))


def read_saved_adapter(folder: Path) -> SavedAdapter:
    file = next((folder / name for name in ADAPTER_WEIGHTS if is_present(folder / name)), None)
    if file is None or not is_present(folder / ADAPTER_CONFIG):
        raise LoadError(
            f"An adapter needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]} in {folder}. Name a folder that PEFT saved."
        )
    settings = Settings(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
    _check_options(settings)
    pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    replacements = {}
    tensors = read_weight_files([file])
    for_tower = {name for name in tensors if _TOWER.match(bare_name(name))}
    for name, tensor in tensors.items():
        if name in for_tower or ".original_module." in name or TRAINING_HEAD.match(bare_name(name)):
            continue
        if not (factor := _FACTOR.fullmatch(name.removeprefix("base_model.model."))):
            replacements[bare_name(name)] = tensor
        elif factor["embedding"]:  # a table is the transpose of the matmul that it stands for
            pairs[factor["module"]]["B" if factor["factor"] == "A" else "A"] = Transposed(tensor)
        else:
            pairs[factor["module"]][factor["factor"]] = tensor
    if not pairs and not replacements:
        raise LoadError(f"{file} has no LoRA tensors. Save the adapter again.")
    loras = {f"{bare_name(module)}.weight": _lora(file, settings, module, pair) for module, pair in pairs.items()}
    return SavedAdapter(file, settings, loras, replacements, bool(for_tower))


def _check_options(settings: Settings) -> None:
    settings.choice("peft_type", ("lora",))
    if settings.word("init_lora_weights", "true") not in _PLAIN_INITIALISATIONS:
        settings.refuse("init_lora_weights", f"this changes the base weights, so convert it to plain LoRA or {MERGE}")
    for key, value in settings.values.items():
        if value and settings.word(key) not in ("", "false") and not _KNOWN_KEYS.fullmatch(key):
            settings.refuse(key, f"this option is not computed, so {MERGE}")


def _lora(file: Path, settings: Settings, module: str, pair: Mapping[str, StoredTensor]) -> Lora:
    rank = _option(settings, "r", "rank_pattern", module)
    for factor, axis in (("A", 0), ("B", 1)):
        tensor = pair.get(factor)
        if tensor is None or len(tensor.shape) != 2 or tensor.shape[axis] != rank:
            found = f"{tensor.dtype} {list(tensor.shape)}" if tensor else "missing"
            raise LoadError(
                f"{module}.lora_{factor} in {file} is {found}, and its config calls for a matrix of rank {rank:g}. "
                f"Check that the two files belong together, or {MERGE}."
            )
    divisor = math.sqrt(rank) if settings.flag("use_rslora") else rank
    return Lora(pair["A"], pair["B"], _option(settings, "lora_alpha", "alpha_pattern", module) / divisor)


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
