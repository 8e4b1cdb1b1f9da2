"""`--lora-adapters`, and which adapter a request means."""

import re
from collections.abc import Collection
from typing import NamedTuple

from tgi_backends.common.errors import LoadError

_ENTRY = re.compile(r"(?P<id>[^=@]+?)\s*(?:=\s*(?P<path>.+)|@\s*(?P<revision>[^=]+))?", re.DOTALL)


class AdapterSource(NamedTuple):
    id: str
    path: str | None
    revision: str | None


def parse_adapters(text: str) -> list[AdapterSource]:
    sources: dict[str, AdapterSource] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        match = _ENTRY.fullmatch(entry)
        if not match:
            raise LoadError(f"--lora-adapters has the entry {entry!r}. Write each as id, id@revision or id=folder.")
        source = AdapterSource(**match.groupdict())
        if sources.setdefault(source.id, source) != source:
            raise LoadError(f"--lora-adapters has two adapters named {source.id!r}. Rename one, as in name=folder.")
    return list(sources.values())


def adapter_of_tgi_request(name: str, is_chat: bool, loaded: Collection[str], model_path: str) -> str | None:
    """The adapter to use, or None for the base model. An unknown name is returned for the engine to refuse.

    TGI's routers also pass an OpenAI request's `model` as its adapter, and clients put anything there.
    """
    if name in loaded:
        return name
    names_model = model_path.endswith("/" + name.strip("/")) or f"/models--{name.replace('/', '--')}/" in model_path
    return None if is_chat or names_model or not loaded else name or None
