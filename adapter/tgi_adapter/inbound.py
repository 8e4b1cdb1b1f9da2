"""A request on the wire becomes a request to the engine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tgi_adapter.images import split_inputs
from tgi_backends.engine.requests import Request
from tgi_backends.options.sampling import DEFAULTS, SamplingParams
from tgi_backends.specs.vision import ImageFile
from tgi_backends.text.images import prompt_between, truncated_ids
from tgi_proto.sampling import from_wire
from tgi_proto.v3 import generate_pb2 as pb

if TYPE_CHECKING:
    from tgi_backends.engine.engine import Engine


def read_prompt(wire: pb.Request, engine: "Engine", says_special_tokens: bool) -> tuple[list[int], tuple[bytes, ...]]:
    """Its tokens and its images. `says_special_tokens` is false under routers too old to set `add_special_tokens`."""
    if wire.input_ids:
        return wire.input_ids[-wire.truncate :], tuple(wire.images)
    tokenizer, vision = engine.tokenizer, engine.info.vision
    adds = wire.add_special_tokens or not says_special_tokens
    texts, files = split_inputs(wire) if vision else ([], [])
    if vision and files:
        prompt = prompt_between(tokenizer, texts, engine.expand_images(files), vision, adds)
        ids = truncated_ids(tokenizer, prompt, texts[0], wire.truncate)
    else:
        ids = tokenizer.encode(wire.inputs, adds, wire.truncate or None)
    # The older routers' chat text has the template's BOS already.
    doubled = not says_special_tokens and len(ids) > 1 and ids[0] == ids[1] and tokenizer.encode("")[:1] == ids[:1]
    return ids[1:] if doubled else ids, tuple(files)


def read_request(
    wire: pb.Request,
    engine_id: int,
    prompt: list[int],
    images: Sequence[bytes | ImageFile],
    prompt_logprobs: bool,
    adapter_id: str | None,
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
        images=images,
    )
