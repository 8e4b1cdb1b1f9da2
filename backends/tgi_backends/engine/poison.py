"""Keeps one request's NaN from failing others through the prefix cache.

Attention masks a later token by giving it a weight of zero, and zero times NaN is NaN. So a bad token also spoils
the keys and values of the good ones before it in its chunk, and those are shared before any result is known.
"""

from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.sequence import Sequence


def after_nan(pool: SlotPool, sequence: Sequence) -> Sequence | None:
    """Invalidate what a failed sequence computed. If it had prefix cache hits, return a second try without them."""
    pool.invalidate(sequence, sequence.cached_tokens)
    if not sequence.cached_tokens or sequence.first_try:
        return None
    return Sequence(
        sequence.id,
        sequence.tokens[:],
        sequence.prompt_length,
        sequence.max_length,
        cache_scope=object(),  # equal to no other, so that it shares nothing
        adapter=sequence.adapter,
        layout=sequence.layout,
        priority=sequence.priority,
        arrival=sequence.arrival,
        first_try=sequence,
    )


def after_success(pool: SlotPool, sequence: Sequence) -> None:
    """A second try that gets further than the first shows that the cached prefix was at fault."""
    if sequence.first_try:
        pool.invalidate(sequence.first_try, 0)
        sequence.first_try = None
