"""The models whose shapes the CUDA programs use."""

from dataclasses import dataclass

import torch

from tgi_backends.ops.interface import Heads


@dataclass(frozen=True)
class Shape:
    name: str
    dtype: torch.dtype
    layers: int
    hidden: int
    intermediate: int
    query_heads: int
    kv_heads: int
    vocabulary: int
    alibi: bool = False

    @property
    def heads(self) -> Heads:
        return Heads(
            self.query_heads, self.kv_heads, self.hidden // self.query_heads, self.query_heads // self.kv_heads
        )

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.kv_heads) * self.heads.size

    @property
    def bytes_per_token(self) -> int:
        """The weights that one decoding step reads: all but the embedding."""
        layer = self.qkv_width + self.hidden + 3 * self.intermediate
        return (self.layers * layer + self.vocabulary) * self.hidden * self.dtype.itemsize


MODELS = (
    Shape("Llama-3.1-8B", torch.bfloat16, 32, 4096, 14336, 32, 8, 128256),
    Shape("Baichuan-13B", torch.float16, 40, 5120, 13696, 40, 40, 64000, alibi=True),
)
# DeepSeek V2-Lite has as many heads as one of V3's eight shards.
LATENT_HEADS = {"V2-Lite": Heads(16, 1, 512, 16, rotary=64), "V3": Heads(128, 1, 512, 128, rotary=64)}
# For trying the programs themselves in the interpreter.
TOYS = (
    Shape("toy Llama", torch.float32, 1, 256, 256, 2, 1, 300),
    Shape("toy Baichuan", torch.float32, 1, 32, 48, 2, 2, 300, alibi=True),
)
