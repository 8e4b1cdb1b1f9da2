"""LightLLM's modes: reading them, and which of them do nothing here."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tgi_backends.common.errors import LoadError
from tgi_backends.options.kinds import Kind
from tgi_backends.options.schemes import GROUP_MODE, WEIGHT_MODES

# In order of precedence: the first that is given decides the format of the KV cache.
MODES = (
    "ppl_int8kv",
    "ppl_fp16",
    "ppl_fp16_flashdecoding",
    "triton_int8kv",
    "triton_flashdecoding",
    "triton_gqa_attention",
    "triton_gqa_flashdecoding",
)
_NAMED = (*MODES, *WEIGHT_MODES)


def normalise_mode(value: str | Iterable[str | None] | None) -> list[str]:
    """The distinct names in a mode string or a list of them, in order. An empty option gives no name."""
    entries = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    text = ",".join(str(entry) for entry in entries if entry is not None)
    return list(dict.fromkeys(re.findall(r"""[^\s,\[\]'"]+""", text.lower())))


def _known_modes(value: Any) -> tuple[str, ...]:
    modes = normalise_mode(value)
    for mode in modes:
        if mode not in _NAMED and not GROUP_MODE.fullmatch(mode):
            raise LoadError(f"Unknown --mode {mode!r}. Leave it empty or choose from: {', '.join(_NAMED)}.")
    return tuple(modes)


MODE_LIST = Kind("LightLLM's modes", _known_modes, "LIST", lambda modes: ",".join(sorted(modes)))


def read_mode_variable(text: str) -> tuple[str, str | None]:
    """The modes in MODE, and a warning if it holds anything else: other programs use that name too."""
    words = normalise_mode(text)
    modes = [word for word in words if word in _NAMED or GROUP_MODE.fullmatch(word)]
    stray = ",".join(word for word in words if word not in modes)
    warning = f"Ignoring {stray!r} in the variable MODE: it is not a value of --mode. Set --mode to silence this."
    return ",".join(modes), warning if stray else None


def leading_mode(modes: Sequence[str]) -> str:
    return next((mode for mode in MODES if mode in modes), "")


def idle_mode_notes(modes: Sequence[str]) -> list[str]:
    leading = leading_mode(modes)
    notes = []
    for mode in modes:
        if mode in MODES and not mode.endswith("int8kv"):
            notes.append(f"--mode {mode} has no effect on attention: its kernel follows from the model and the device")
        elif mode in MODES and not leading.endswith("int8kv"):
            notes.append(f"--mode {mode} has no effect: {leading} takes precedence, as in LightLLM")
    return notes
