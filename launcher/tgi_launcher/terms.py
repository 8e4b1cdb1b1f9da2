"""What the hosts of one model must agree on."""

import hashlib
import json
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from tgi_backends.checkpoints.kvargs import normalise_mode
from tgi_launcher.flags import Flags, flag_name

# Those that shape what every rank computes. The rest concern one host, or rank 0 alone.
_SHARED_FLAGS = (
    "nnodes",
    "num_shard",
    "dtype",
    "quantize",
    "kernels",
    "disable_custom_kernels",
    "kv_cache_dtype",
    "cuda_graphs",
    "rope_scaling",
    "rope_factor",
    "max_total_tokens",
    "max_batch_total_tokens",
    "max_batch_prefill_tokens",
    "max_batch_size",
)
# Reading all of a large model would take minutes, so its files are sampled.
_SAMPLES = 1024
_SAMPLE_BYTES = 4096


def state_terms(flags: Flags, model: Path, device: str | None) -> dict[str, str]:
    """By the name that a disagreement is reported under."""
    adapters = [re.split("[=@]", entry)[0].strip() for entry in (flags.lora_adapters or "").split(",")]
    terms: dict[str, object] = {
        "the version of Lightshard": installed_version("lightshard"),
        "the version of torch": installed_version("torch"),
        "the model's config (its digest)": _digest_config(model),
        "the model's weights (their digest)": _digest_weights(model),
        "the device": device,
        "--mode": ",".join(sorted(normalise_mode(flags.mode))),
        "--lora-adapters": ",".join(filter(None, adapters)),
    }
    terms |= {flag_name(name): getattr(flags, name) for name in _SHARED_FLAGS}
    return {name: str(value or "unset").lower() for name, value in terms.items()}


def describe_disagreement(first: Mapping[str, str], other: Mapping[str, object], node: int) -> str | None:
    """`first` are node 0's terms, and `other` those of `node`."""
    differences = [
        f"{name} is {value} on node 0 and {other.get(name, 'unknown')!s:.100} on node {node}"
        for name, value in first.items()
        if other.get(name) != value
    ]
    if not differences:
        return None
    return f"The nodes disagree: {'; '.join(differences)}. Give every node the same release, model and model flags."


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _digest_config(model: Path) -> str | None:
    """Of its values, whatever the file's layout. A GGUF file's config is part of its weights' digest."""
    if not (model / "config.json").is_file():
        return None
    content = (model / "config.json").read_bytes()
    try:
        content = json.dumps(json.loads(content), sort_keys=True).encode()
    except ValueError:
        content = b"".join(content.split())
    return hashlib.sha256(content).hexdigest()[:12]


def _digest_weights(model: Path) -> str:
    kinds = (sorted(model.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin", "*.gguf"))
    digest = hashlib.sha256()
    for path in next(filter(None, kinds), []) if model.is_dir() else [model]:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
