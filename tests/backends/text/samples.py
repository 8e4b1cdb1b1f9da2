"""Texts and tokenizers that the tests of this folder share."""

import random
from functools import cache

import pytest

from tests.backends.checkpoints.folders import FIXTURES
from tgi_backends.text.tokenizer import load_tokenizer

GGUF_VOCAB = FIXTURES.parents[2] / "shared" / "fixtures" / "gguf-vocab"
needs_gguf_vocab = pytest.mark.skipif(not GGUF_VOCAB.is_dir(), reason="needs llama.cpp's vocabularies")
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))

_PARTS = (
    *(" ", "  ", "     ", "\n", "\r\n", "\t", ".", ", ", "'s", "'LL", "12345", "3.14"),
    *("the", " the", "Hello", " world", " information", "é", "e\u0301", "你好", "。", "😀", "👩‍🔬", "Привет", "\u00a0"),
)


def texts(count=150, extra=()):
    generator = random.Random(0)
    return ["", *("".join(generator.choices(_PARTS + tuple(extra), k=generator.randint(1, 9))) for _ in range(count))]


@cache
def tokenizer_of(name):
    return load_tokenizer(FIXTURES / name)
