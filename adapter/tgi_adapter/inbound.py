"""A request on the wire becomes a request to the engine."""

from typing import TYPE_CHECKING

from tgi_backends.engine.requests import Request
from tgi_backends.options.sampling import DEFAULTS, SamplingParams
from tgi_proto.sampling import from_wire
from tgi_proto.v3 import generate_pb2 as pb

if TYPE_CHECKING:
    from tgi_backends.text.tokenizer import Tokenizer


def read_prompt(wire: pb.Request, tokenizer: "Tokenizer", says_special_tokens: bool) -> list[int]:
    """`says_special_tokens` is false under routers too old to set `add_special_tokens`."""
    if wire.input_ids:
        return wire.input_ids[-wire.truncate :]
    if says_special_tokens:
        return tokenizer.encode(wire.inputs, wire.add_special_tokens, wire.truncate or None)
    ids = tokenizer.encode(wire.inputs, True, wire.truncate or None)
    # Their chat text has the template's BOS already.
    doubled = len(ids) > 1 and ids[0] == ids[1] and tokenizer.encode("")[:1] == ids[:1]
    return ids[1:] if doubled else ids


def read_request(
    wire: pb.Request, engine_id: int, prompt: list[int], prompt_logprobs: bool, adapter_id: str | None
) -> Request:
    """Leaves out the router's slots and chunks."""
    given = from_wire(wire, DEFAULTS)
    given["prompt_logprobs"] = prompt_logprobs
    return Request(
        engine_id,
        tuple(prompt),
        SamplingParams(**given),
        generated_ids=tuple(wire.generated_ids),
        adapter_id=adapter_id,
        priority=wire.priority,
    )
