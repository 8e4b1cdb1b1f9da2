"""Sampling parameters to and from a `Request`, by name. TGI spreads them over that message and two inside it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from tgi_proto.v3 import generate_pb2 as pb

_WIRE_NAMES = {"stop": "stop_sequences", "ignore_eos": "ignore_eos_token", "prompt_logprobs": "prefill_logprobs"}
_GRAMMAR_TYPES = {"json": pb.GRAMMAR_TYPE_JSON, "regex": pb.GRAMMAR_TYPE_REGEX, "lark": pb.GRAMMAR_TYPE_LARK}
_GRAMMAR_KINDS: dict[int, str] = {number: kind for kind, number in _GRAMMAR_TYPES.items()}
_MESSAGES = {"parameters": pb.NextTokenChooserParameters, "stopping_parameters": pb.StoppingCriteriaParameters}


def to_wire(values: Mapping[str, Any]) -> pb.Request:
    """None is left out. A grammar is a pair of its kind and its source."""
    parts: dict[str, dict[str, Any]] = {"": {}, **{part: {} for part in _MESSAGES}}
    for name, value in values.items():
        part, wire_name = _place(name)
        if name == "grammar" and value:
            parts[part]["grammar_type"], value = _GRAMMAR_TYPES[value[0]], value[1]
        parts[part][wire_name] = value
    arguments: dict[str, Any] = parts.pop("") | parts
    return pb.Request(**arguments)


def from_wire(request: pb.Request, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the parameters in `defaults` that the request sets.

    Protobuf cannot tell zero from unset, so a zero counts only for a parameter whose default is None, such as a seed.
    """
    parts = {"": request, **{part: getattr(request, part) for part in _MESSAGES}}
    values = {}
    for name, default in defaults.items():
        part, wire_name = _place(name)
        value = getattr(parts[part], wire_name)
        if name == "grammar":
            kind = _GRAMMAR_KINDS.get(request.parameters.grammar_type)
            value = (kind, value) if kind and value else None
        if value or default is None:
            values[name] = value
    return values


@cache
def _place(name: str) -> tuple[str, str]:
    """The field of `Request` that holds a parameter, or "" if it does so itself, and the parameter's name there."""
    wire_name = _WIRE_NAMES.get(name, name)
    holders = (part for part, message in _MESSAGES.items() if wire_name in message.DESCRIPTOR.fields_by_name)
    return next(holders, ""), wire_name
