"""Speculators: small networks that guess a model's next tokens from its hidden states."""

from dataclasses import dataclass
from typing import ClassVar

from tgi_backends.specs.model import ModelSpec


@dataclass(frozen=True)
class Medusa:
    """Head i reads the final state, and guesses the token that comes i + 1 after the sampled one."""

    name: ClassVar[str] = "Medusa"
    heads: int
    blocks: int  # of each head: x + silu(linear(x))
    shares_head: bool  # version 2: all end in the model's own LM head


@dataclass(frozen=True)
class MlpSpeculator:
    """Each head turns a state and the last token into the next state, and guesses the next token from that."""

    name: ClassVar[str] = "MLP speculator"
    heads: int
    width: int
    tied: bool  # all heads have the same weights, but for the first one's projection
    scales_input: bool

    def role(self, part: str, head: int) -> str:
        return f"{min(head, part == 'proj') if self.tied else head:d}.{part}"


@dataclass(frozen=True)
class Eagle3:
    """A decoder of one layer with a KV cache of its own. It reads what enters several of the model's layers."""

    name: ClassVar[str] = "EAGLE-3"
    network: ModelSpec
    feature_size: int  # the model's hidden size
    logits: int  # it guesses only the commonest tokens
    feature_layers: tuple[int, ...]
    norms_residual: bool  # attention's output is added to the state after its norm, not before
    norms_features: bool
    shares_embedding: bool
    prefix: str  # of its layer's tensors


SpeculatorSpec = Medusa | MlpSpeculator | Eagle3
