"""Compiling grammars away from the engine's thread, each once however many requests wait for it."""

import threading
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from loguru import logger

from tgi_backends.common.errors import RequestError
from tgi_backends.engine.generation import Generation
from tgi_backends.options.sampling import Grammar
from tgi_backends.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tgi_backends.text.grammar import GrammarCompiler

# A thread pool for each range of sizes, so that no grammar waits for a much larger one. Cached ones have their own.
_SIZES = (2048, 32_768)  # the bounds between the ranges, in characters
_THREADS = (16, 4, 2)


class GrammarQueue:
    """Safe to call from any thread. `done` gets each generation once it has its matcher or its error."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, done: Callable[[Generation], None]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._done = done
        self._by_size = [ThreadPoolExecutor(threads, "grammar") for threads in _THREADS]
        self._for_cached = ThreadPoolExecutor(1, "grammar")
        self._lock = threading.Lock()
        self._waiting: dict[Grammar, dict[int, Generation]] = {}
        self._open: dict[int, Generation] = {}

    def __len__(self) -> int:
        return len(self._open)

    def check(self, grammar: Grammar) -> None:
        """Compile it on the caller's thread, and into the cache."""
        try:
            self._compiler.compile(*grammar)
        except ValueError as error:
            raise RequestError(f"`grammar`: {error}") from None

    def add(self, generation: Generation) -> None:
        grammar = generation.params.grammar
        assert grammar
        with self._lock:
            if grammar not in self._waiting:
                queue = self._by_size[bisect_left(_SIZES, len(grammar.source))]
                cached = "_compiler" in vars(self) and self._compiler.has(*grammar)
                (self._for_cached if cached else queue).submit(self._compile, grammar)
                self._waiting[grammar] = {}
            self._open[generation.request.id] = self._waiting[grammar][generation.request.id] = generation

    def cancel(self, request_id: int) -> None:
        with self._lock:
            if (generation := self._open.pop(request_id, None)) and generation.params.grammar:
                self._waiting.get(generation.params.grammar, {}).pop(request_id, None)

    def claim(self, generation: Generation) -> bool:
        """Remove a generation that `done` was called for. Returns False if it was cancelled meanwhile."""
        with self._lock:
            if self._open.get(generation.request.id) is not generation:
                return False
            del self._open[generation.request.id]
            return True

    def close(self) -> None:
        for queue in (*self._by_size, self._for_cached):
            queue.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        """Imported late, so that the engine also runs where llguidance is not installed."""
        from tgi_backends.text.grammar import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._vocab_size)

    def _compile(self, grammar: Grammar) -> None:
        with self._lock:
            if not self._waiting[grammar]:
                del self._waiting[grammar]
                return
        matcher, problem = None, None
        try:
            matcher = self._compiler.compile(*grammar)
        except Exception as error:  # whatever went wrong, the requests must end
            problem = f"`grammar`: {error}"
            if not isinstance(error, ValueError):
                logger.opt(exception=error).error("Compiling a grammar failed")
        with self._lock:
            generations = self._waiting.pop(grammar)
        for generation in generations.values():
            generation.matcher, generation.error = matcher.copy() if matcher else None, problem
            self._done(generation)
