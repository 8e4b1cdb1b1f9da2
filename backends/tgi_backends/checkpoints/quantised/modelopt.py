"""The settings of NVIDIA's ModelOpt. Its 8-bit tensors are laid out as those of compressed-tensors are."""

from tgi_backends.checkpoints.quantised.compressed import CompressedReader
from tgi_backends.common.settings import Settings
from tgi_backends.options.schemes import ALTERNATIVES

SETTINGS_FILE = "hf_quant_config.json"
# None is named where only the KV cache was calibrated.
_ALGORITHMS = ("", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "w8a16", "mixed_precision")
_BLOCK = [128, 128]  # the only one that it exports


def is_declared(settings: Settings) -> bool:
    if settings.has("quant_method"):
        return settings.word("quant_method").startswith("modelopt")
    return _own(settings).has("quant_algo")


def make_reader(settings: Settings) -> CompressedReader:
    own = _own(settings)
    layers = own.section("quantized_layers")
    for part in (own, *map(layers.section, layers.values)):
        if part.word("quant_algo") not in _ALGORITHMS:
            part.refuse("quant_algo", f"of ModelOpt's forms, FP8 and W8A16 are supported. Instead, {ALTERNATIVES}")
    return CompressedReader(Settings({"weight_block_size": _BLOCK}, settings.origin))


def _own(settings: Settings) -> Settings:
    """Its own file keeps them one level further down than config.json does."""
    return settings.section("quantization") if settings.has("quantization") else settings
