"""The cluster config: what all the nodes that serve one model must agree on."""

import hashlib
import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from tgi_backends.checkpoints.layout import ADAPTER_CONFIG
from tgi_backends.hub.identity import WEIGHTS
from tgi_backends.options.schema import OPTIONS, Options
from tgi_launcher.model_files import ModelFiles


def cluster_config(options: Options, files: ModelFiles, device: str | None) -> dict[str, str]:
    """Its keys are the words that a disagreement is reported in."""
    adapters = [
        f"{adapter.digests[WEIGHTS]}{_digest_config(Path(adapter.path) / ADAPTER_CONFIG)}"
        for adapter in files.adapters.values()
    ]
    config: dict[str, object] = {
        "the version of Lightshard": installed_version("lightshard"),
        "the version of torch": installed_version("torch"),
        "the model's config (its digest)": _digest_config(files.path / "config.json"),
        "the model's weights (their digest)": files.model.digests[WEIGHTS],
        "the device": device,
        "--lora-adapters": ",".join(files.adapters),
        "the adapters' files (their digest)": adapters and hashlib.sha256("".join(adapters).encode()).hexdigest()[:12],
    }
    for name, option in OPTIONS.items():
        if option.same_on_all_nodes:
            config[option.flag] = option.is_set(options) and option.kind.write(getattr(options, name))
    return {name: str(value or "unset").lower() for name, value in config.items()}


def describe_disagreement(first: Mapping[str, str], other: Mapping[str, object], node: int) -> str | None:
    """`first` is node 0's cluster config, and `other` that of `node`."""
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


def _digest_config(path: Path) -> str | None:
    """A digest of a JSON file's values, whatever its layout. None for GGUF, whose config is among its weights."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    try:
        content = json.dumps(json.loads(content), sort_keys=True).encode()
    except ValueError:
        content = b"".join(content.split())
    return hashlib.sha256(content).hexdigest()[:12]
