"""Prompts with images. As in transformers' processors, placeholders are replaced as text, and then all is tokenised."""

import base64
import binascii
import re
from collections.abc import Sequence
from functools import partial
from urllib.parse import unquote_to_bytes

from tgi_backends.common.errors import RequestError
from tgi_backends.specs.vision import VisionSpec
from tgi_backends.text.chat import Prompt
from tgi_backends.text.tokenizer import Tokenizer, well_formed

# TGI's form, with no description. The URL may hold brackets in pairs.
_MARKDOWN_IMAGE = re.compile(r"!\[\]\(((?:[^()]++|\([^()]*+\))*+)\)")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def expand_prompt(prompt: Prompt, replacements: Sequence[str], vision: VisionSpec) -> Prompt:
    """`replacements` are those of `Engine.expand_images`. In a chat, a placeholder that a client typed stays text."""
    first, *others = prompt.marked.split(vision.placeholder)
    if len(others) != len(replacements):
        raise RequestError(
            f"the prompt needs one {vision.placeholder} for each of its {len(replacements)} images, and has "
            f"{len(others)}. Do not type it as text, and in a chat put images in the user's messages"
        )
    if not replacements:
        return prompt
    text = first + "".join(image + after for image, after in zip(replacements, others, strict=True))
    for pattern, replacement in vision.rewrites:
        text = re.sub(pattern, replacement, text)
    return prompt.with_text(text, vision.adds_special_tokens)


def plain_prompt(tokenizer: Tokenizer, text: str, add_special_tokens: bool = True) -> Prompt:
    """A prompt with no template, in which control tokens count."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    locate = partial(tokenizer.encode_with_offsets, add_special_tokens=False)
    return Prompt(text, encode, locate, around=tokenizer.vocabulary if add_special_tokens else None)


def prompt_between(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    replacements: Sequence[str],
    vision: VisionSpec,
    add_special_tokens: bool = True,
) -> Prompt:
    """A plain prompt with an image between each two of `texts`."""
    text = (vision.marker or vision.placeholder).join(texts)
    return expand_prompt(plain_prompt(tokenizer, text, add_special_tokens), replacements, vision)


def truncated_ids(tokenizer: Tokenizer, prompt: Prompt, first_text: str, truncate: int | None) -> list[int]:
    """At most `truncate` tokens. Only those of `first_text`, which precedes the first image, may be dropped."""
    ids = prompt.ids
    if not truncate or len(ids) <= truncate:
        return ids
    start, surplus = len(prompt.prefix), len(ids) - truncate
    if ids[start : start + surplus] != tokenizer.encode(first_text, add_special_tokens=False)[:surplus]:
        raise RequestError(
            f"the prompt has {len(ids)} tokens with its images, and cutting it to {truncate} would cut an image: "
            "send less, or raise `truncate` or --max-input-tokens"
        )
    return ids[:start] + ids[start + surplus :]


def split_markdown(text: str) -> tuple[list[str], list[str]]:
    """The texts around the `![](URL)` images of a prompt, and their URLs."""
    pieces = _MARKDOWN_IMAGE.split(text)
    return pieces[::2], pieces[1::2]


def read_data_url(url: str) -> bytes | None:
    """The file that a `data:` URL holds, or None for another URL. Its media type, often wrong, is ignored."""
    if url.lstrip()[:5].lower() != "data:":
        return None
    header, comma, content = url.partition(",")
    if not comma:
        raise RequestError("a `data:` URL has the form data:image/png;base64,DATA")
    data = unquote_to_bytes(well_formed(content))
    if not header.rstrip().lower().endswith("base64"):
        return data
    data = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise RequestError("an image's data is not valid base64") from None
