"""Tokenising that costs what the model's context does, however large the text."""

from tgi_backends.text.chat import Prompt
from tgi_backends.text.tokenizer import Tokenizer
from tgi_router.http.errors import InvalidInput
from tgi_router.service import Service
from tgi_router.settings import MAX_ECHOED_CHARACTERS, MAX_TEXT_CHARACTERS
from tgi_router.slices import slices

_FIRST_WINDOW = 32_768  # characters
_MARGIN = 64  # tokens next to a cut, which may differ from the whole text's


def refuse_if_huge(service: Service, prompt: str | Prompt) -> None:
    """Refuse a text whose beginning alone is too long."""
    limit = service.model.max_input_tokens
    if count := count_past(service, prompt, limit):
        raise too_long(limit, f"more than {count}")


def count_past(service: Service, prompt: str | Prompt, limit: int) -> int | None:
    """A number of tokens, above `limit`, that a long text has at least. None if it is safe to tokenise whole.

    A tokenizer takes some 500 bytes for each token, so the text is counted a window at a time.
    """
    text = prompt if isinstance(prompt, str) else prompt.text
    if len(text) < 2 * _FIRST_WINDOW or len(text) <= limit // 4:  # a character is at most four tokens
        return None
    most = max(MAX_TEXT_CHARACTERS, service.settings.payload_limit)
    if len(text) > most:
        raise InvalidInput(f"a prompt has up to {most} characters. Given: {len(text)}", code="context_length_exceeded")
    windows = (text[start : start + _FIRST_WINDOW] for start in range(0, len(text), _FIRST_WINDOW))
    plain = (len(service.tokenizer.encode(window, False)) for window in windows)
    count = 0
    for tokens in plain if isinstance(prompt, str) else prompt.count_by_window(_FIRST_WINDOW):
        count += tokens - _MARGIN
        if count > limit:
            return count
    return None


def prompt_texts(service: Service, prompts: list[str | list[int]], repeats: int) -> list[str]:
    """For an answer that holds each prompt `repeats` times."""
    tokenizer = service.tokenizer
    size = sum(len(one) if isinstance(one, str) else sum(map(len, map(tokenizer.token_bytes, one))) for one in prompts)
    most = max(MAX_ECHOED_CHARACTERS, service.settings.payload_limit)
    if size * repeats > most:
        raise InvalidInput(
            f"an answer repeats up to {most} characters of its prompts: lower `n` or `best_of`, "
            f"or turn off `echo` or `return_full_text`. Given: {size} times {repeats}"
        )
    return [one if isinstance(one, str) else tokenizer.decode(one) for one in prompts]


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
