"""Tokenising prompts. A huge text is tokenised only as far as is needed to refuse or truncate it."""

from typing import Any

from tgi_backends.text.chat import Prompt
from tgi_backends.text.tokenizer import Tokenizer
from tgi_backends.text.vocabulary import Span
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.http.bodies import Prompts
from tgi_router.http.errors import InvalidInput
from tgi_router.service import Service
from tgi_router.settings import MAX_ECHOED_CHARACTERS, MAX_EMBEDDING_INPUTS, MAX_LISTED_TOKENS, MAX_TEXT_CHARACTERS
from tgi_router.slices import slices

_FIRST_WINDOW = 32_768  # characters
_MARGIN = 64  # tokens next to a cut, which may differ from the whole text's


def as_list(given: Prompts) -> list[str | list[int]]:
    if not given:
        raise InvalidInput("`inputs` cannot be empty")
    prompts: Any = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    return prompts


def locate_tokens(service: Service, prompt: str | Prompt) -> list[Span]:
    """The tokens with their offsets, for an answer that lists them."""
    limit = max(MAX_LISTED_TOKENS, service.model.max_input_tokens)
    too_many = f"up to {limit} tokens are listed at once: send the text in parts. Given:"
    if count := _count_past(service, prompt, limit):
        raise InvalidInput(f"{too_many} more than {count}", flag="--max-input-tokens")
    spans = service.tokenizer.encode_with_offsets(prompt) if isinstance(prompt, str) else prompt.spans()
    if len(spans) > limit:
        raise InvalidInput(f"{too_many} {len(spans)}", flag="--max-input-tokens")
    return spans


def refuse_if_huge(service: Service, prompt: str | Prompt) -> None:
    """Refuse a text whose beginning alone is too long."""
    limit = service.model.max_input_tokens
    if count := _count_past(service, prompt, limit):
        raise too_long(limit, f"more than {count}")


def _count_past(service: Service, prompt: str | Prompt, limit: int) -> int | None:
    """A number of tokens, above `limit`, that a long text has at least. None if it is safe to tokenise whole.

    A tokenizer takes some 500 bytes for each token, so the text is counted a window at a time.
    """
    text = prompt if isinstance(prompt, str) else prompt.text
    if len(text) < 2 * _FIRST_WINDOW or len(text) <= limit // 4:  # a character is at most four tokens
        return None
    most = max(MAX_TEXT_CHARACTERS, service.settings.payload_limit)
    if len(text) > most:
        problem = f"a prompt has up to {most} characters. Given: {len(text)}"
        raise InvalidInput(problem, code="context_length_exceeded", flag="--payload-limit")
    windows = (text[start : start + _FIRST_WINDOW] for start in range(0, len(text), _FIRST_WINDOW))
    plain = (len(service.tokenizer.encode(window, False)) for window in windows)
    count = 0
    for tokens in plain if isinstance(prompt, str) else prompt.count_by_window(_FIRST_WINDOW):
        count += tokens - _MARGIN
        if count > limit:
            return count
    return None


def prompt_texts(service: Service, prompts: list[str | list[int]], repeats: int) -> list[str]:
    """The prompts as text, for an answer that holds each `repeats` times. Refuses one that would be too large."""
    tokenizer = service.tokenizer
    size = sum(len(one) if isinstance(one, str) else sum(map(len, map(tokenizer.token_bytes, one))) for one in prompts)
    most = max(MAX_ECHOED_CHARACTERS, service.settings.payload_limit)
    if size * repeats > most:
        raise InvalidInput(
            f"an answer repeats up to {most} characters of its prompts: lower `n` or `best_of`, "
            f"or turn off `echo` or `return_full_text`. Given: {size} times {repeats}",
            flag="--payload-limit",
        )
    return [one if isinstance(one, str) else tokenizer.decode(one) for one in prompts]


def too_long(limit: int, given: int | str) -> InvalidInput:
    problem = f"`inputs` must have less than {limit} tokens. Given: {given}"
    return InvalidInput(problem, code="context_length_exceeded", flag="--max-input-tokens")


def encode_prompt(service: Service, prompt: str | list[int], truncate: int | None = None) -> list[int]:
    if not prompt:
        raise InvalidInput("`inputs` cannot be empty")
    if isinstance(prompt, list):
        if (largest := max(map(max, slices(prompt)))) >= service.model.vocab_size:
            raise InvalidInput(f"token ids must be < {service.model.vocab_size}. Given: {largest}")
        return prompt[-truncate:] if truncate else prompt
    if truncate:
        return service.tokenizer.encode(_enough_of(service.tokenizer, prompt, truncate, from_end=True), True, truncate)
    refuse_if_huge(service, prompt)
    return service.tokenizer.encode(prompt)


def encode_for_embedding(service: Service, given: Prompts, truncate: str | None = None) -> list[pb.TokenIds]:
    """`truncate` is the side, "left" or "right", on which an input that is too long loses tokens."""
    if not service.model.embeds:
        raise InvalidInput(f"{service.settings.model_id} generates text, and is not an embedding model")
    if len(inputs := as_list(given)) > MAX_EMBEDDING_INPUTS:
        raise InvalidInput(f"a request has up to {MAX_EMBEDDING_INPUTS} inputs. Given: {len(inputs)}")
    return [pb.TokenIds(ids=_encode_to_fit(service, one, truncate)) for one in inputs]


def _encode_to_fit(service: Service, prompt: str | list[int], truncate: str | None) -> list[int]:
    limit, tokenizer = service.model.max_input_tokens, service.tokenizer
    if truncate != "right" or not prompt:
        ids = encode_prompt(service, prompt, limit if truncate else None)
    elif isinstance(prompt, list):
        ids = encode_prompt(service, prompt[:limit])
    elif len(ids := tokenizer.encode(_enough_of(tokenizer, prompt, limit, from_end=False))) > limit:
        appended = tokenizer.vocabulary.suffix  # such as EOS, which stays
        ids = [*ids[: limit - len(appended)], *appended]
    if len(ids) > limit:
        raise too_long(limit, len(ids))
    return ids


def _enough_of(tokenizer: Tokenizer, text: str, tokens: int, from_end: bool) -> str:
    """A beginning or end of the text that has more than `tokens` tokens, or else all of it."""
    window = max(_FIRST_WINDOW, tokens)
    while 2 * window <= len(text):
        part = text[-window:] if from_end else text[:window]
        # Cut between words where there are any: a run of digits splits according to where it starts.
        if from_end and (space := part.find(" ")) >= 0:
            part = part[space:]
        if len(tokenizer.encode(part, False)) > tokens + _MARGIN:
            return part
        window *= 2
    return text
