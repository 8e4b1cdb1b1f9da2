"""From a model id to a local folder or GGUF file."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.checkpoints.layout import (
    ADAPTER_CONFIG,
    choose_gguf,
    find_gguf,
    is_adapter,
    list_folder,
    speculator_kind,
    weight_entries,
)
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path, is_present, read_json, stays_inside
from tgi_backends.common.settings import Settings, is_switched_on
from tgi_backends.hub.repository import Wanted, complete_model
from tgi_backends.hub.views import with_adapter, with_speculator, with_weights
from tgi_backends.options.kvargs import Kvargs

if TYPE_CHECKING:
    from tgi_backends.hub.download import Download

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")

Report = Callable[[str], None]  # takes a line for the log


@dataclass(frozen=True)
class Found:
    """A model's folder or GGUF file. With a `download`, its weights are still on the Hub."""

    path: Path
    download: "Download | None" = None
    # If an adapter or a speculator was named, this shows it together with its base model, as `path` does.
    view: Callable[[Path], Path] | None = None

    @property
    def headers(self) -> Mapping[str, StoredTensor] | None:
        """Stand-ins for the tensors that are still on the Hub, if their format allows."""
        return self.download.headers if self.download else None

    def refuse_unservable(self, trust_remote_code: bool) -> None:
        """Raise now what loading would raise after the download, whatever the flags and the machine."""
        if self.download and self.download.has_config:
            kvargs = Kvargs.parse(
                {"weight_dir": self.path, "max_seq_length": None, "trust_remote_code": trust_remote_code}
            )
            checkpoint = open_checkpoint(kvargs, quick=True, stored=self.headers or {})
            if self.headers:
                checkpoint.verify_load()

    def complete(self, trust_remote_code: bool = False) -> Path:
        if self.download:
            self.refuse_unservable(trust_remote_code)
            self.download.finish()
            if self.view:
                return self.view(self.download.model)
        return self.path


def locate_model(model_id: str, revision: str | None = None, *, trust_remote_code: bool = False, **where: Any) -> Path:
    """`find_model`, and then the download of any weights that are missing."""
    return find_model(model_id, revision, **where).complete(trust_remote_code)


def find_model(
    model_id: str,
    revision: str | None = None,
    *,
    cache_dir: str | Path | None = None,
    weights_override: str | Path | None = None,
    weights: bool = True,
    adapter: bool = False,
    with_base: bool = False,
    report: Report = lambda line: None,
) -> Found:
    """Look on disk and in the caches, and only then on the Hub. No weights are downloaded.

    `model_id` is a folder, a GGUF file or a repository; `NAME:Q4_K_M` chooses among GGUF files.
    Without `weights` the config and the tokenizer are enough. `weights_override` is a folder that has the weights.
    `adapter` insists on a LoRA adapter. `with_base` makes a whole model of one, or of a speculator, with the base that
    its config names.
    """
    model_id = str(model_id).strip()
    if not model_id:
        raise LoadError("--model-id is empty. Set it to a model's folder, a GGUF file or a Hub repository.")
    override = as_path(weights_override) if weights_override and weights else None
    if override and not weight_entries(list_folder(override) if override.is_dir() else []):
        raise LoadError(f"--weights-cache-override {override} has no .safetensors or .bin files. Check the folder.")
    name, _, quantisation = model_id.rpartition(":") if ":" in model_id else (model_id, "", "")
    where: dict[str, Any] = {"cache_dir": cache_dir, "weights_override": override, "weights": weights, "report": report}
    if local := _local_model(model_id, name, quantisation):
        return _with_base(model_id, local, **where) if with_base and _needs_base(local) else Found(local)
    if override and is_present(override / "config.json") and any(override.glob("tokenizer*")):
        return Found(override)

    revision = (revision or "").strip() or "main"
    if not stays_inside(revision):
        raise LoadError(f"--revision {revision!r} is not a branch, a tag or a commit. Correct it or leave it out.")
    wanted = Wanted(name, revision, quantisation or None, weights and not override, adapter, with_base)
    found = _hub_model(model_id, wanted, cache_dir, report)
    if found.download and ((with_base and found.download.is_adapter) or speculator_kind(found.path)):
        found = Found(found.complete())
    if with_base and not found.download and _needs_base(found.path):
        return _with_base(model_id, found.path, **where)
    if override and not found.download and found.path.is_dir() and not speculator_kind(found.path):
        return Found(with_weights(found.path, override))
    return found


def _needs_base(path: Path) -> bool:
    return is_adapter(path) or bool(speculator_kind(path))


def _with_base(model_id: str, folder: Path, **where: Any) -> Found:
    if speculator_kind(folder):
        config, view = folder / "config.json", partial(with_speculator, speculator=folder)
        relation, other_way = "is a speculator for {}", "the speculator as --draft-model"
    else:
        config, view = folder / ADAPTER_CONFIG, partial(with_adapter, adapter=folder)
        relation, other_way = "is an adapter of {}, and applies to every request", "the adapter in --lora-adapters"
    settings = Settings(read_json(config), str(config))
    key = "base_model_name_or_path"
    if (verifier := settings.section("speculators_config").section("verifier")).has("name_or_path"):
        settings, key = verifier, "name_or_path"
    remedy = f"give the base model as --model-id, and {other_way}"
    if not settings.has(key):
        settings.refuse(key, f"set it, or {remedy}")
    name = str(settings.values[key]).strip()
    where["report"](f"{model_id} {relation.format(name)}")
    try:
        # A relative path is from where training ran, which may have been beside the adapter.
        # An adapter's folder may also be named after its base, such as "gpt2".
        places = (path for path in (Path(name), folder / name, folder.parent / name) if path != folder)
        place = next(filter(is_present, places), name)
        base = find_model(str(place), str(settings.values.get("revision") or ""), **where)
        if not base.download and is_adapter(base.path):
            raise LoadError(f"{name} is an adapter too.")
        if speculator_kind(base.path):
            raise LoadError(f"{name} is a speculator.")
    except LoadError as error:
        advice = str(error).replace("--model-id", key).replace("--revision", "revision")
        raise LoadError(f"{settings.origin} names a base model that cannot be used. {advice} Or {remedy}.") from None
    return Found(view(base.path), base.download, view)


def _hub_model(model_id: str, wanted: Wanted, cache_dir: str | Path | None, report: Report) -> Found:
    # huggingface_hub is slow to import, and a local model does not need it.
    from tgi_backends.hub.cache import cache_folders, files_in_doubt, find_snapshot
    from tgi_backends.hub.download import Download, complete_snapshot

    caches = cache_folders(cache_dir)
    offline = list(filter(is_switched_on, _OFFLINE_VARIABLES))
    for cache in caches:
        if (snapshot := find_snapshot(cache, wanted)) and (model := complete_model(snapshot, wanted)):
            has_config = model.is_dir() and (model / "config.json").is_file() and not wanted.adapter
            has_config = has_config and not speculator_kind(model)
            reads_settings = has_config or (wanted.with_base and is_adapter(model))
            if reads_settings and not offline and (doubted := files_in_doubt(cache, wanted, snapshot)):
                try:
                    complete_snapshot(wanted, cache, snapshot)
                except LoadError as error:
                    report(
                        f"Serving the cached {model_id} without {' and '.join(doubted)}. If the Hub has that, answers "
                        f"may not end where they should, or images be refused. Asking for it failed: {error}"
                    )
            return Found(model)
    if offline:
        raise LoadError(
            f"{model_id} is not a local folder, and {caches[0]} has no complete copy of its revision "
            f"{wanted.revision}. Check --model-id and --huggingface-hub-cache, or unset {offline[0]} to download it."
        )
    download = Download(wanted, caches[0], report)
    if download.missing:
        return Found(download.model, download)
    download.finish()
    return Found(download.model)


def _local_model(model_id: str, name: str, quantisation: str) -> Path | None:
    whole, folder = as_path(model_id), as_path(name)
    # Unlike pathlib, os.path does not raise if the working directory is unreadable, so the Hub is still tried.
    exists = os.path.lexists(whole)
    if name and not exists and os.path.isdir(folder):  # noqa: PTH112
        files = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
        if not (parts := choose_gguf(files, quantisation, name)):
            raise LoadError(f"{name} has no GGUF files. Take :{quantisation} off --model-id.")
        return folder / parts[0]
    if exists or not _REPOSITORY.fullmatch(name) or (name.endswith(".gguf") and not quantisation):
        return find_gguf(whole) or whole
    return None
