"""Putting a request's images, which the pipeline has loaded, into its prompts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tgi_backends.common.errors import RequestError
from tgi_backends.text.chat import Prompt
from tgi_backends.text.images import expand_prompt, prompt_between, split_markdown, truncated_ids
from tgi_router.backend.images import Images
from tgi_router.backend.jobs import Files
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.prompts import encode_prompt, refuse_if_huge
from tgi_router.service import Service


def markdown_urls(prompts: Iterable[str | list[int]]) -> list[str]:
    return [url for prompt in prompts if isinstance(prompt, str) for url in split_markdown(prompt)[1]]


def expand_chat(service: Service, prompt: Prompt, urls: list[str], images: Images) -> Prompt:
    if not (urls and service.model.vision):
        return prompt
    with _as_invalid():
        return expand_prompt(prompt, [images[url].replacement for url in urls], service.model.vision)


def expand_markdown(service: Service, text: str, images: Images) -> str | Prompt:
    """The text itself, unless it has images."""
    return _expand(service, *split_markdown(text), images) if images else text


def encode_with_images(
    service: Service, given: str | list[int], images: Images, truncate: int | None = None
) -> tuple[list[int], Files]:
    """A plain prompt's tokens, and the files of its Markdown images."""
    texts, urls = split_markdown(given) if images and isinstance(given, str) else ([], [])
    if not urls:
        return encode_prompt(service, given, truncate), ()
    prompt = _expand(service, texts, urls, images)
    refuse_if_huge(service, prompt)
    with _as_invalid():
        return truncated_ids(service.tokenizer, prompt, texts[0], truncate), tuple(images[url].file for url in urls)


def _expand(service: Service, texts: list[str], urls: list[str], images: Images) -> Prompt:
    assert service.model.vision
    with _as_invalid():
        return prompt_between(service.tokenizer, texts, [images[url].replacement for url in urls], service.model.vision)


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise InvalidInput(str(error)) from None
