"""The seam between TGI and the model: flags and environment in, kvargs out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgi_backends.common.errors import LoadError
from tgi_backends.options.modes import normalise_mode

_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n", "off"), False
)
_OLD_VARIABLES = {"max_input_tokens": "MAX_INPUT_LENGTH", "prefix_caching": "USE_PREFIX_CACHING"}


def _boolean(text: str) -> bool:
    return _BOOLEANS[text.lower()]


def _batch_sizes(text: str) -> list[int]:
    return [size for part in text.replace(",", " ").split() if (size := int(part))]


_EXPECTED: dict[Callable[[str], Any], str] = {
    int: "a whole number",
    float: "a number",
    _boolean: "true or false",
    _batch_sizes: "batch sizes separated by commas, or 0 for none",
}

# A setting's name is that of its flag and, in capitals, of its variable. Each gives one kvargs key.
MODEL_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "mode": ("mode", normalise_mode),
    "quantize": ("quantize", str.lower),
    "dtype": ("data_type", str.lower),
    "kernels": ("kernels", str.lower),
    "kv_cache_dtype": ("kv_cache_dtype", str.lower),
    "max_total_tokens": ("max_seq_length", int),
    "max_batch_total_tokens": ("max_total_token_num", int),
    "max_batch_prefill_tokens": ("max_step_tokens", int),
    "max_batch_size": ("max_req_num", int),
    "speculate": ("speculate", int),
    "prefix_caching": ("prefix_caching", _boolean),
    "cuda_graphs": ("cuda_graphs", _batch_sizes),
    "cuda_memory_fraction": ("mem_fraction", float),
    "rope_scaling": ("rope_scaling", str.lower),
    "rope_factor": ("rope_factor", float),
    "watermark_gamma": ("watermark_gamma", float),
    "watermark_delta": ("watermark_delta", float),
    "master_addr": ("master_addr", str),
    "master_port": ("master_port", int),
    "nnodes": ("nnodes", int),
}
# Read like the others, but with no key of their own.
OTHER_SETTINGS = ("max_input_tokens", "lora_adapters")


@dataclass(frozen=True)
class Settings:
    """Flags over variables. An empty value means unset."""

    flags: Mapping[str, str | None]
    environ: Mapping[str, str]

    def get(self, name: str, convert: Callable[[str], Any] = str) -> Any:
        text = self.flags.get(name)
        if text is None:
            text = self.environ.get(name.upper(), "").strip() or self.environ.get(_OLD_VARIABLES.get(name, ""), "")
        if not text.strip():
            return None
        try:
            return convert(text.strip())
        except LoadError:
            raise
        except (ValueError, KeyError):
            raise LoadError(f"{_label(name)} must be {_EXPECTED[convert]}, not {text!r}.") from None


def _label(name: str) -> str:
    is_flag = name in MODEL_SETTINGS or name in OTHER_SETTINGS
    return f"--{name.replace('_', '-')} ({name.upper()})" if is_flag else name.upper()


def build_kvargs(weight_dir: Path, settings: Settings) -> dict[str, Any]:
    """The mapping that a TpPart model is built from. Limits left as None are fitted to the model and to memory."""
    kvargs: dict[str, Any] = {
        "tp_rank": settings.get("rank", int) or 0,
        "world_size": 1 if (size := settings.get("world_size", int)) is None else size,
        "weight_dir": str(weight_dir),
        "load_way": "HF",
        "mode": [],
        "max_total_token_num": None,
        "max_seq_length": None,
    }
    for name, (key, convert) in MODEL_SETTINGS.items():
        if (value := settings.get(name, convert)) is not None:
            kvargs[key] = value
    if settings.get("trust_remote_code", _boolean):
        kvargs["trust_remote_code"] = True
    if settings.get("disable_custom_kernels", _boolean):
        if kvargs.get("kernels", "auto") not in ("auto", "reference"):
            raise LoadError(f"--disable-custom-kernels contradicts --kernels {kvargs['kernels']}: drop one of them.")
        kvargs["kernels"] = "reference"
    return kvargs
