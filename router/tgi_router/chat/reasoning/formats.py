"""The markers that each family of models puts around its thinking, and around the answer that follows."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from tgi_backends.text.chat import Chat
from tgi_backends.text.tokenizer import Tokenizer

_TOKEN = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")
_FIRST_SURROGATE = 0xD800


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str  # one token, or plain text
    header: str = ""  # of the next message, where the thinking is a message of its own
    answer_opening: str = ""
    answer_closing: str = ""


_THINK = ReasoningFormat("<think>", "</think>")
_MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
_HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>", "<|end|>"
)
# By a text that gives the format away, in a chat template or as a token. The first that is found counts.
_FORMATS = {
    "<|channel|>": _HARMONY,  # gpt-oss
    "<channel|>": ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    "<|START_THINKING|>": ReasoningFormat(  # Command R7B
        "<|START_THINKING|>", "<|END_THINKING|>", "", "<|START_RESPONSE|>", "<|END_RESPONSE|>"
    ),
    "[THINK]": _MISTRAL,
    "<think></think> and write your response between <response>": _THINK._replace(  # Granite 3.3
        answer_opening="<response>", answer_closing="</response>"
    ),
    "</think>": _THINK,
    "<think>": _THINK,
}


class Markers(NamedTuple):
    """A format as one model's tokenizer writes it.

    In the text that the parser reads, a special token is a stand-in: a lone surrogate, which no decoded text holds.
    So the token differs from the same letters spelt out, and is never cut in two.
    """

    written: ReasoningFormat  # as in a prompt
    spoken: ReasoningFormat  # with stand-ins
    stand_ins: dict[int, str]  # by token id
    inner_ids: list[int]  # the special tokens that may come inside the thinking
    known: bool  # false if neither the template nor the tokenizer shows that the model thinks


@lru_cache(maxsize=8)
def find_markers(chat: Chat, tokenizer: Tokenizer) -> Markers:
    source, find = "".join(chat.templates.values()), tokenizer.vocabulary.encoder.find
    signs = [sign for sign in _FORMATS if sign in source] or [sign for sign in _FORMATS if find(sign) is not None]
    written = _FORMATS[signs[0]] if signs else _THINK
    stand_ins: dict[int, str] = {}

    def speak(found: re.Match[str]) -> str:
        if (token := find(found[0])) is None or token not in tokenizer.special_ids:
            return found[0]
        return stand_ins.setdefault(token, chr(_FIRST_SURROGATE + len(stand_ins)))

    spoken = ReasoningFormat(*(_TOKEN.sub(speak, marker) for marker in written))
    in_template = {token for token in tokenizer.special_ids if (name := tokenizer.token_text(token)) and name in source}
    inner_ids = sorted(in_template - tokenizer.eos_ids - {find(written.closing)})
    return Markers(written, spoken, stand_ins, inner_ids, bool(signs))


def with_past_reasoning(message: dict[str, Any], reasoning: str, source: str) -> dict[str, Any]:
    """A message for the template in `source`, with its thinking in the place where that template looks for it."""
    if not reasoning or message["role"] != "assistant":
        return message
    text = message.get("content")
    if _MISTRAL.opening in source and "reasoning_content" not in source:
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text or ""}]
        return message | {"content": parts}
    if _HARMONY.opening in source and text and message.get("tool_calls"):  # it has one place for both
        reasoning = f"{reasoning}\n\n{text}"
        message = message | {"content": "", "thinking": reasoning}
    return message | {"reasoning_content": reasoning}
