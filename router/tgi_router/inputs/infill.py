"""Prompts that have a code model fill in the middle, between a prefix and a suffix."""

from typing import NamedTuple

from tgi_backends.text.tokenizer import Tokenizer
from tgi_router.http.errors import SuffixGiven
from tgi_router.inputs.prompts import encode_prompt, refuse_if_huge
from tgi_router.service import Service

# The tokens before the prefix, the suffix and the middle.
_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]"),  # Codestral, which reads the suffix first and then goes on from the prefix
)
# These end a middle, though a checkpoint may not list them as EOS.
_ENDINGS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "▁<EOT>")
_LEAD = "☺"  # merges with no text, and takes the space that SentencePiece puts first


class Infill(NamedTuple):
    markers: list[int]
    suffix: list[int]
    end_ids: list[int]

    def around(self, service: Service, prompt: str | list[int]) -> list[int]:
        start, prefix = service.tokenizer.vocabulary.prefix, []
        if isinstance(prompt, str):
            refuse_if_huge(service, prompt)
            prefix = service.tokenizer.encode(prompt, add_special_tokens=False)
        elif prompt:
            prefix = encode_prompt(service, prompt)
        before_prefix, before_suffix, *before_middle = self.markers
        if not before_middle:
            return [*start, before_suffix, *self.suffix, before_prefix, *prefix]
        return [*start, before_prefix, *prefix, before_suffix, *self.suffix, *before_middle]


def plan_infill(service: Service, suffix: str) -> Infill:
    for names in _TOKENS:
        if len(markers := _find(service, names)) == len(names):
            refuse_if_huge(service, suffix)
            return Infill(markers, encode_as_continuation(service.tokenizer, suffix), _find(service, _ENDINGS))
    raise SuffixGiven(" This model has no tokens for filling in the middle.")


def _find(service: Service, names: tuple[str, ...]) -> list[int]:
    tokens = map(service.tokenizer.vocabulary.encoder.find, names)
    return [token for token in tokens if token is not None and token < service.model.vocab_size]


def encode_as_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    if not tokenizer.vocabulary.encoder.adds_space:
        return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode(_LEAD + text, False)[len(tokenizer.encode(_LEAD, False)) :]
