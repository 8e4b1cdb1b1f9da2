"""What a model keeps of earlier tokens in its KV cache, where a slot holds one token."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tgi_backends.specs.weights import Weights


@dataclass(frozen=True)
class CacheSpec:
    """What one layer stores for each token: a key and a value for each KV head."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # the most tokens that it needs to keep, if not all
    rotary: int = 0  # if not 0, it stores instead one latent of `head_dim` and one rotary key of this size

    def slot_bytes(self, kv_heads: int, value_bytes: int, scale_bytes: int) -> int:
        """For a rank that has so many KV heads. Each vector may have a scale."""
        return kv_heads * ((self.head_dim + (self.rotary or self.head_dim)) * value_bytes + 2 * scale_bytes)


class CompressionRate(NamedTuple):
    """Each full `window` of a sequence's cached tokens is replaced by `kept` summary tokens."""

    window: int
    kept: int


def peak_cache_length(tokens: int, rate: CompressionRate | None) -> int:
    """The most slots held on the way to `tokens` tokens. A window and its summary are briefly held together."""
    if rate is None or tokens < rate.window:
        return tokens
    return tokens // rate.window * rate.kept + rate.window


@dataclass(frozen=True)
class CachePolicy:
    """Which tokens stay in the cache. This one keeps them all; a subclass may compress older ones."""

    @property
    def compresses_from(self) -> int | None:
        """The length at which compression starts, if it ever does."""
        return None

    def rate(self, prompt_length: int) -> CompressionRate | None:
        return None

    def longest_sequence(self, positions: int) -> int:
        return positions

    def slots_for_prompts(self, tokens: int) -> int:
        """The most slots that any prompt of up to `tokens` tokens needs."""
        return tokens

    def own_weights(self, model: "Weights") -> "Weights":
        """The weights that the policy needs beside those of the `model`."""
        return {}
