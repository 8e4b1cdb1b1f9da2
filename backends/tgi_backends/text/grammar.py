"""Constraining output to a regex, a JSON schema or a Lark grammar, with llguidance."""

import json
import re
import threading
from collections import OrderedDict

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from tgi_backends.text.grammar_trial import survives_trial
from tgi_backends.text.schema_rules import schema_rules
from tgi_backends.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64
_LONGEST_MESSAGE = 500
_LONGEST_UNTRIED = 2048  # characters; a longer grammar could crash llguidance, so a child process compiles it first
# llguidance quotes the Lark text that it was given, which is not what the client wrote.
_LARK_DETAILS = re.compile(r"^at 1\(8\): |\n +\d+ \| .*|<non-verbose/>", re.DOTALL)
# Otherwise, where a grammar allows only one continuation, llguidance scans all of it again at every token.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class GrammarError(ValueError):
    """A grammar is invalid, or too complex to follow."""


class Matcher:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._words = -(-vocab_size // 32)

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocab_size)

    def fill_mask(self, row: np.ndarray) -> None:
        """Set bit `id % 32` of int32 `row[id // 32]` for each token that may come next. At the end, only EOS may."""
        if row.dtype != np.int32 or row.ndim != 1 or len(row) < self._words or not row.flags.carray:
            raise TypeError(f"the mask must be a writable, contiguous int32 row of at least {self._words} words")
        self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, 4 * self._words)
        row[self._words :] = 0
        _check(self._matcher)

    def mask(self) -> np.ndarray:
        self.fill_mask(row := np.empty(self._words, np.int32))
        return row

    def advance(self, token_id: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
        _check(self._matcher)


class GrammarCompiler:
    """Safe to share between threads. Compiling releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """`vocab_size` is the model's, which sets the width of the masks."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._token_trie: LLTokenizer | None = None
        self._cache_lock = threading.Lock()
        self._cache: OrderedDict[tuple[str, str], Matcher] = OrderedDict()

    def has(self, kind: str, source: str) -> bool:
        """Whether the grammar is cached, so that `compile` will be quick."""
        return (kind, source) in self._cache

    def compile(self, kind: str, source: str) -> Matcher:
        """`kind` is "regex", "json" or "lark"."""
        matcher = self._cache.get((kind, source)) or Matcher(self._compile(kind, source), self._vocab_size)
        with self._cache_lock:
            self._cache[kind, source] = matcher
            self._cache.move_to_end((kind, source))
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return matcher.copy()

    def _compile(self, kind: str, source: str) -> LLMatcher:
        try:
            grammar = LLMatcher.grammar_from_lark(as_lark(kind, source) + _NO_FORCING)
        except (ValueError, RecursionError) as error:
            raise GrammarError(f"the {kind} grammar is invalid: {str(error)[:_LONGEST_MESSAGE]}") from None
        if len(source) > _LONGEST_UNTRIED and not survives_trial(grammar):
            raise GrammarError(f"the {kind} grammar is too large or too deeply nested. Simplify it")
        matcher = LLMatcher(self._trie(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        # The first mask finds grammars that nothing satisfies, and is the slowest to compute.
        matcher.compute_bitmask()
        _check(matcher)
        return matcher

    def _trie(self) -> LLTokenizer:
        """Built for the first grammar, so that a server that sees none does not pay for it."""
        with self._lock:
            if self._token_trie is None:
                tokens = _Tokens(self._tokenizer, self._vocab_size)
                self._token_trie = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.eos_ids)
            return self._token_trie


class _Tokens:
    """A tokenizer as llguidance wants to see it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.eos_ids = [token for token in tokenizer.vocabulary.eos_ids if token < vocab_size]
        if not self.eos_ids:
            raise GrammarError("this model has no end-of-sequence token, so it cannot follow a grammar")
        self.eos_token_id = self.eos_ids[0]
        # Ids that decode to nothing count as special tokens, which no regex or schema matches.
        data = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        special = {token for token in range(vocab_size) if token in tokenizer.special_ids or not data[token]}
        self.special_token_ids = sorted(special | set(self.eos_ids))
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(data)]
        self._single_bytes = {piece[0]: token for token, piece in enumerate(data) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """llguidance tokenizes text only to force tokens, which is switched off. So any split will do."""
        return [self._single_bytes[byte] for byte in data if byte in self._single_bytes]


def as_lark(kind: str, source: str, name: str = "start") -> str:
    """`name` is for the top rule of a regex or a schema."""
    if kind == "lark":
        return source
    if kind == "regex":
        return f"{name}: /{regex_to_lark(source, 'd')}/"  # \d means 0 to 9, not every script's digits
    if kind != "json":
        raise ValueError("the kinds are regex, json and lark")
    schema = json.loads(source)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return schema_rules(name, schema)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = _LARK_DETAILS.sub("", matcher.get_error()).replace("NoExtensionBias", "no text satisfies it").strip()
        raise GrammarError(f"the grammar cannot be followed: {reason[:_LONGEST_MESSAGE]}")
