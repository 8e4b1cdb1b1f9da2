"""Whether a model's files still hold what a server started with.

Processes read them at different times. One that restarts onto other files would pair one model's weights with another's
tokenizer, and would continue open requests with them.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tgi_backends.checkpoints.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    OWN_ADAPTER,
    OWN_SPECULATOR,
    all_parts,
    find_gguf,
    list_folder,
    present_weight_files,
    speculator_files,
)
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import open_binary, some_of
from tgi_backends.hub.repository import code_files, small_files

WEIGHTS = "the weights"
_VARIABLE = "LIGHTSHARD_FINGERPRINTS"  # from the launcher to its children
_SUBFOLDERS = ("1_Pooling", "2_Dense", "additional_chat_templates")
# Reading all of a large model would take minutes, so its weights are sampled.
_SAMPLES = 4096
_SAMPLE_BYTES = 4096
_GGUF_HEADER_BYTES = 16 << 20  # read whole, since the config and the tokenizer are there

Parts = dict[str, list[Path]]  # by the name that a change is reported under


@dataclass(frozen=True)
class Fingerprint:
    path: str  # of a model, an adapter or a single file
    is_adapter: bool
    stamp: str  # a hash of the files' sizes and times; while it is unchanged, they need not be read again
    digests: dict[str, str]  # hashes of the contents, by file name, with all weight files under `WEIGHTS`

    @classmethod
    def take(cls, path: str | Path, is_adapter: bool = False) -> "Fingerprint":
        parts = _list_parts(Path(path), is_adapter)
        return cls(str(path), is_adapter, _stamp(parts), _digest_parts(parts))

    def changes(self) -> list[str]:
        try:
            parts = _list_parts(Path(self.path), self.is_adapter)
            if _stamp(parts) == self.stamp:
                return []
            now = _digest_parts(parts)
        except (LoadError, OSError):
            return ["files are missing or unreadable"]
        return sorted({name for name, _ in now.items() ^ self.digests.items()})


def require_unchanged(fingerprints: Iterable[Fingerprint]) -> None:
    for fingerprint in fingerprints:
        if changes := fingerprint.changes():
            raise LoadError(
                f"{fingerprint.path} has changed since the server started ({some_of(changes)}), and old and new files "
                "must not serve together. Start the server again to serve the new ones."
            )


def to_environment(fingerprints: Iterable[Fingerprint]) -> dict[str, str]:
    return {_VARIABLE: json.dumps(list(map(asdict, fingerprints)))}


def from_environment(environ: Mapping[str, str]) -> list[Fingerprint]:
    """Empty unless our launcher started this process."""
    return [Fingerprint(**fields) for fields in json.loads(environ.get(_VARIABLE) or "[]")]


def _list_parts(path: Path, is_adapter: bool) -> Parts:
    """Only what serving reads, so that a README or a training checkpoint may come and go."""
    if is_adapter:
        weights = [path / name for name in ADAPTER_WEIGHTS if (path / name).exists()]
        return {ADAPTER_CONFIG: [path / ADAPTER_CONFIG], WEIGHTS: weights[:1]}
    parts = _model_parts(path)
    if (path / OWN_ADAPTER).is_symlink():
        own = _list_parts(path / OWN_ADAPTER, is_adapter=True)
        parts[WEIGHTS] += own[ADAPTER_CONFIG] + own[WEIGHTS]
    if (speculator := path / OWN_SPECULATOR).is_symlink():
        parts[WEIGHTS] += [speculator / "config.json", *speculator_files(speculator)]
    return parts


def _model_parts(path: Path) -> Parts:
    if path.is_file() and not _has_gguf_magic(path):
        return {path.name: [path]}
    if first := find_gguf(path):
        return {WEIGHTS: [first.with_name(name) for name in all_parts(first.name)]}
    names = list_folder(path) + [
        f"{folder}/{file.name}" for folder in _SUBFOLDERS for file in (path / folder).glob("*")
    ]
    code = code_files(path / "config.json", names) if "config.json" in names else []
    files = {name: [path / name] for name in small_files(names) + code if (path / name).is_file()}
    return files | {WEIGHTS: present_weight_files(path)}


def _has_gguf_magic(path: Path) -> bool:
    with open_binary(path) as file:
        return file.read(4) == b"GGUF"


def _stamp(parts: Parts) -> str:
    found = [(str(path), path.stat()) for paths in parts.values() for path in paths]
    facts = [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _digest_parts(parts: Parts) -> dict[str, str]:
    return {name: _digest(paths, samples=name == WEIGHTS) for name, paths in parts.items()}


def _digest(paths: Sequence[Path], samples: bool) -> str:
    digest = hashlib.sha256()
    stride = max(sum(path.stat().st_size for path in paths) // _SAMPLES, _SAMPLE_BYTES)
    for path in paths:
        with open_binary(path) as file:
            if not samples:
                digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
                continue
            size = path.stat().st_size
            digest.update(str(size).encode())
            digest.update(file.read(_GGUF_HEADER_BYTES if _has_gguf_magic(path) else 0))
            for offset in range(0, size, stride):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:12]
