"""Finds a checkpoint's quantised matrices, and checks that `--quantize` and `--mode` suit what it stores."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tgi_backends.checkpoints.quantised import bitsandbytes, compressed, gptq, modelopt, mxfp4
from tgi_backends.checkpoints.quantised.coded import CodedTensor, read_values
from tgi_backends.checkpoints.quantised.parts import INDICES, Parts
from tgi_backends.checkpoints.sources.stored import SIZES, StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.settings import Settings, folder_settings
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.schemes import ALTERNATIVES, AT_LOAD, DESCRIPTIONS, WEIGHT_MODES, Scheme
from tgi_backends.specs.weights import Weights

Finder = Callable[[Parts], CodedTensor | None]

_COMPRESSED_METHODS = ("compressed-tensors", "compressed_tensors", "fp8", "fbgemm_fp8")
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", modelopt.SETTINGS_FILE)
_PARTS = (*gptq.PARTS, *compressed.PARTS, *bitsandbytes.PARTS, *mxfp4.PARTS)
# Fixed scales for activations and the KV cache, where our kernels compute their own.
_UNUSED_SCALE = re.compile(r"[._](input|output|activation|q|k|v|kv)_(scale|scale_ub|zero_point)$")
_LABELS: dict[type, str] = {
    gptq.GptqTensor: "GPTQ",
    gptq.AwqTensor: "AWQ",
    bitsandbytes.FourBitTensor: "bitsandbytes",
    bitsandbytes.Int8Tensor: "bitsandbytes",
}


def declared_settings(config: Settings, folder: Path) -> Settings:
    """The quantisation settings, from config.json or a file of their own. Raises for a kind that we cannot read."""
    settings = config.section(config.first_of("quantization_config", "compression_config"))
    if _says_nothing(settings):
        settings = Settings({}, settings.origin)
    for name in _SETTINGS_FILES:
        if not settings.values:
            settings = folder_settings(folder, name)
    _finders(settings)
    return settings


def _says_nothing(settings: Settings) -> bool:
    """These formats' tensors describe themselves, and a model that was merged into 16 bits often keeps the settings."""
    return bitsandbytes.is_declared(settings) or settings.word("quant_method") == "mxfp4"


def without_stale_settings(config: Settings, names: Callable[[], Iterable[str]]) -> Settings:
    """The config, less quantisation settings that the tensors, whose `names` are asked for only then, have outlived."""
    marks = (*(f".{mark}" for mark in bitsandbytes.MARKS), "_blocks")
    if not _says_nothing(config.section("quantization_config")) or any(name.endswith(marks) for name in names()):
        return config
    return Settings({key: one for key, one in config.values.items() if key != "quantization_config"}, config.origin)


def _finders(settings: Settings) -> list[Finder]:
    method = settings.word("quant_method")
    if modelopt.is_declared(settings):
        return [modelopt.make_reader(settings).find]
    if method in _COMPRESSED_METHODS:
        return [compressed.CompressedReader(settings).find]
    if method in ("gptq", "awq"):
        return [gptq.GptqReader(settings).find]
    if method:
        settings.refuse("quant_method", f"such files are not supported. Instead, {ALTERNATIVES}")
    # Some GPTQ and FP8 checkpoints say nothing in their config either.
    undeclared = compressed.CompressedReader(Settings({}, settings.origin))
    return [gptq.GptqReader(settings).find, bitsandbytes.find, mxfp4.find, undeclared.find]


def matrix_name(part: str) -> str:
    """The name of the matrix that a tensor would be a part of, if that were quantised."""
    return part.removesuffix("_blocks") if part.endswith("_blocks") else part.rpartition(".")[0] + ".weight"


def gather_matrices(
    settings: Settings, weights: Weights, stored: Mapping[str, StoredTensor], origin: str
) -> dict[str, StoredTensor]:
    """The tensors, with the parts of each quantised matrix replaced by one `CodedTensor` under the matrix's name."""
    tensors = dict(stored)
    if (size := tensors.pop("gptq_groupsize", None)) and size.dtype in INDICES and size.size == 1:
        settings = settings.with_defaults(group_size=read_values(size).item())  # as TGI's own quantiser saved it
    tensors.pop("gptq_bits", None)
    finders, specs = _finders(settings), {spec.name: spec for spec in weights.values()}
    for name, spec in specs.items():
        if len(spec.stored_shape) != (2 if name.endswith(".weight") else 3):
            continue
        parts = Parts(stored, spec, origin)
        if coded := next(filter(None, (find(parts) for find in finders)), None):
            for part in _PARTS:
                tensors.pop(parts.name(part), None)
            tensors[name] = coded
    if not settings.values and not any(isinstance(tensor, CodedTensor) for tensor in tensors.values()):
        return tensors
    # AutoGPTQ saves a bias even for a matrix that has none.
    unused = {name for name in tensors.keys() - specs.keys() if name.endswith(".bias") or _UNUSED_SCALE.search(name)}
    return {name: tensor for name, tensor in tensors.items() if name not in unused}


def settle_scheme(kvargs: Kvargs, tensors: Mapping[str, StoredTensor], origin: str) -> tuple[Scheme | None, str | None]:
    """What float weights are quantised to as they load, and a line for the log. No weight is quantised twice."""
    mode = next((mode for mode in kvargs.mode if mode in WEIGHT_MODES), None)
    flag = f"--mode {mode}" if mode else f"--quantize {kvargs.quantize}"
    coded = [tensor for tensor in tensors.values() if isinstance(tensor, CodedTensor)]
    is_gguf = any(SIZES.get(tensor.dtype, (1,))[0] > 1 for tensor in tensors.values())
    if not coded and not is_gguf:
        if kvargs.quantize and not kvargs.scheme:
            raise LoadError(
                f"{flag} serves checkpoints that are stored quantised, and {origin} is not. Give --model-id such a "
                f"version of the model, or quantise this one while it loads with --quantize {', '.join(AT_LOAD)}."
            )
        return kvargs.scheme, kvargs.scheme and f"{flag} gives {DESCRIPTIONS[kvargs.scheme]}"
    # As in TGI, a compressed-tensors config overrides the flag.
    overrides = any(isinstance(tensor, compressed.CompressedTensor) for tensor in coded)
    # TGI takes the flag that a bitsandbytes checkpoint was made with.
    own = {bitsandbytes.FLAGS[tensor.dtype] for tensor in coded if _LABELS.get(type(tensor)) == "bitsandbytes"}
    if kvargs.scheme and own and kvargs.quantize not in own:
        raise LoadError(f"{origin} is already quantised. Leave out {flag}, or give --quantize {min(own)} instead.")
    if (kvargs.scheme and not overrides and not own) or (kvargs.quantize and is_gguf):
        raise LoadError(f"{origin} is already quantised. Leave out {flag}, or give --model-id the 16-bit model.")
    kinds = ", ".join(sorted(set(map(_describe, coded))))
    return None, f"Served as stored: {kinds}" if coded else None


def _describe(tensor: CodedTensor) -> str:
    grouping = f" in groups of {tensor.group_size}" if tensor.groups > 1 else ""
    return f"{_LABELS.get(type(tensor), '')} {tensor.dtype}{grouping}".strip()
