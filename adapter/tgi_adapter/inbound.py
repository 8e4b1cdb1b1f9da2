"""A request on the wire becomes a request to the engine."""

from typing import TYPE_CHECKING, Literal

from tgi_backends.engine.requests import Grammar, Request, Sampling
from tgi_proto.v3 import generate_pb2 as pb

if TYPE_CHECKING:
    from tgi_backends.text.tokenizer import Tokenizer

_GRAMMAR_KINDS: dict[int, Literal["regex", "json", "lark"]] = {
    pb.GRAMMAR_TYPE_JSON: "json",
    pb.GRAMMAR_TYPE_REGEX: "regex",
    pb.GRAMMAR_TYPE_LARK: "lark",
}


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
    choice, stopping = wire.parameters, wire.stopping_parameters
    kind = _GRAMMAR_KINDS.get(choice.grammar_type)
    return Request(
        id=engine_id,
        prompt_ids=tuple(prompt),
        max_new_tokens=stopping.max_new_tokens,
        sampling=Sampling(
            watermark=choice.watermark,
            repetition_penalty=choice.repetition_penalty or 1.0,
            frequency_penalty=choice.frequency_penalty,
            count_penalty=choice.count_penalty,
            presence_penalty=choice.presence_penalty,
            logit_bias=dict(choice.logit_bias),
            temperature=choice.temperature or 1.0,
            top_k=choice.top_k,
            top_p=choice.top_p or 1.0,
            min_p=choice.min_p,
            typical_p=choice.typical_p or 1.0,
            do_sample=choice.do_sample,
            seed=choice.seed,
        ),
        stop=tuple(stopping.stop_sequences),
        ignore_eos=stopping.ignore_eos_token,
        min_new_tokens=stopping.min_new_tokens,
        stop_until=stopping.stop_until,
        top_n=wire.top_n_tokens,
        prompt_logprobs=prompt_logprobs,
        adapter_id=adapter_id,
        priority=wire.priority,
        grammar=Grammar(kind, choice.grammar) if kind and choice.grammar else None,
    )
