"""Finds a checkpoint's quantised matrices, and checks that `--quantize` and `--mode` suit what it stores."""

import re
from collections.abc import Mapping
from pathlib import Path

from tgi_backends.checkpoints.quantised import compressed, gptq
from tgi_backends.checkpoints.quantised.coded import CodedTensor, read_values
from tgi_backends.checkpoints.quantised.parts import INDICES, Parts
from tgi_backends.checkpoints.sources.stored import SIZES, StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import read_optional_json
from tgi_backends.common.settings import Settings
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.schemes import ALTERNATIVES, AT_LOAD, DESCRIPTIONS, WEIGHT_MODES, Scheme
from tgi_backends.specs.weights import Weights

Reader = gptq.GptqReader | compressed.CompressedReader

_READERS: dict[str, type[Reader]] = {
    "gptq": gptq.GptqReader,
    "awq": gptq.GptqReader,
    "compressed-tensors": compressed.CompressedReader,
    "compressed_tensors": compressed.CompressedReader,
    "fp8": compressed.CompressedReader,
    "fbgemm_fp8": compressed.CompressedReader,
}
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
# AutoGPTQ saves a bias even for a matrix that has none. The others are fixed scales for activations and the KV cache,
# where our kernels compute their own.
_UNUSED = re.compile(r"\.(bias|(input|output|q|k|v|kv)_(scale|scale_ub|zero_point))$")
_LABELS: dict[type, str] = {gptq.GptqTensor: "GPTQ", gptq.AwqTensor: "AWQ"}


def declared_settings(config: Settings, folder: Path) -> Settings:
    """The quantisation settings, from config.json or a file of their own. Raises for a kind that we cannot read."""
    settings = config.section(config.first_of("quantization_config", "compression_config"))
    for name in _SETTINGS_FILES:
        if not settings.values:
            settings = Settings(read_optional_json(folder / name), str(folder / name))
    _reader(settings)
    return settings


def _reader(settings: Settings) -> Reader:
    method = settings.word("quant_method", "gptq")
    if method not in _READERS:
        settings.refuse("quant_method", f"such files are not supported. Instead, {ALTERNATIVES}")
    return _READERS[method](settings)


def gather_matrices(
    settings: Settings, weights: Weights, stored: Mapping[str, StoredTensor], origin: str
) -> dict[str, StoredTensor]:
    """The tensors, with the parts of each quantised matrix replaced by one `CodedTensor` under the matrix's name."""
    tensors = dict(stored)
    if (size := tensors.pop("gptq_groupsize", None)) and size.dtype in INDICES and size.size == 1:
        settings = settings.with_defaults(group_size=read_values(size).item())  # as TGI's own quantiser saved it
    tensors.pop("gptq_bits", None)
    readers = [_reader(settings)]
    if not settings.has("quant_method"):  # some FP8 checkpoints say nothing in their config
        readers.append(compressed.CompressedReader(Settings({}, origin)))
    shapes = {spec.name: spec.stored_shape for spec in weights.values()}
    for name, shape in shapes.items():
        if len(shape) != 2 or not name.endswith(".weight"):
            continue
        parts = Parts(stored, name.removesuffix(".weight"), shape, origin)
        if coded := next(filter(None, (reader.find(parts) for reader in readers)), None):
            for part in (*gptq.PARTS, *compressed.PARTS):
                tensors.pop(f"{parts.stem}.{part}", None)
            tensors[name] = coded
    if not settings.values and not any(isinstance(tensor, CodedTensor) for tensor in tensors.values()):
        return tensors
    return {name: tensor for name, tensor in tensors.items() if name in shapes or not _UNUSED.search(name)}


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
    if (kvargs.scheme and not overrides) or (kvargs.quantize and is_gguf):
        raise LoadError(f"{origin} is already quantised. Leave out {flag}, or give --model-id the 16-bit model.")
    kinds = ", ".join(sorted(set(map(_describe, coded))))
    return None, f"Served as stored: {kinds}" if coded else None


def _describe(tensor: CodedTensor) -> str:
    grouping = f" in groups of {tensor.group_size}" if tensor.groups > 1 else ""
    return f"{_LABELS.get(type(tensor), '')} {tensor.dtype}{grouping}".strip()
