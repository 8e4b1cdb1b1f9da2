"""Tokenising that costs what the model's context does, however large the text."""

from tgi_backends.text.tokenizer import Tokenizer
from tgi_router.errors import InvalidInput
from tgi_router.service import Service
from tgi_router.slices import slices

_FIRST_WINDOW = 32_768  # characters
_MARGIN = 64  # tokens next to a cut, which may differ from the whole text's


def refuse_if_huge(service: Service, text: str) -> None:
    """Refuse a text whose beginning alone is too long."""
    limit = service.model.max_input_tokens
    window = max(_FIRST_WINDOW, 4 * limit)
    while 2 * window <= len(text):
        if (count := len(service.tokenizer.encode(text[:window], False)) - _MARGIN) > limit:
            raise too_long(limit, f"more than {count}")
        window *= 2


def too_long(limit: int, given: int | str) -> InvalidInput:
    return InvalidInput(f"`inputs` must have less than {limit} tokens. Given: {given}", code="context_length_exceeded")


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


def encode_beginning(tokenizer: Tokenizer, text: str, limit: int) -> list[int]:
    """The first tokens of a text, still followed by whatever the tokenizer appends."""
    ids = tokenizer.encode(_enough_of(tokenizer, text, limit, from_end=False))
    if len(ids) <= limit:
        return ids
    appended = tokenizer.vocabulary.suffix
    return [*ids[: limit - len(appended)], *appended]


def _enough_of(tokenizer: Tokenizer, text: str, tokens: int, from_end: bool) -> str:
    window = max(_FIRST_WINDOW, 4 * tokens)
    while 2 * window <= len(text):
        part = text[-window:] if from_end else text[:window]
        # Cut between words where there are any: a run of digits splits according to where it starts.
        if from_end and (space := part.find(" ")) >= 0:
            part = part[space:]
        if len(tokenizer.encode(part, False)) > tokens + _MARGIN:
            return part
        window *= 2
    return text
