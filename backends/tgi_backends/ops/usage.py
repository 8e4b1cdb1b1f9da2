"""Which ops, options and formats one rank of a model uses, so that the self-check can try exactly those."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES
from tgi_backends.ops.interface import Heads, Routing
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.shares import share_of
from tgi_backends.specs.model import Activation, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, NormSpec
from tgi_backends.specs.roles import BY_HEAD
from tgi_backends.specs.speculators import Medusa
from tgi_backends.specs.weights import Share


class MatrixUse(NamedTuple):
    op: str
    block_format: str | None  # None for floats
    reordered: bool = False  # it has a `WeightRows.order`, for act-order or padding
    biased: bool = False
    one_scale_per_row: bool = False
    activation: Activation | None = None


class Scaling(NamedTuple):
    """The arguments of one call of `scale`."""

    factor: float = 1
    soft_cap: float | None = None
    clip: float | None = None
    of_logits: bool = False  # which are float32


@dataclass(frozen=True)
class Usage:
    spec: ModelSpec
    heads: Heads
    kv_format: str | None = None
    matrices: frozenset[MatrixUse] = frozenset()  # none where transformers runs the layers
    embedding_rows: frozenset[int] = frozenset()  # of each matrix that `embed` reads
    lora: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, kvargs: Kvargs) -> "Usage":
        spec, weights = checkpoint.spec, checkpoint.weights
        if checkpoint.no_family:  # transformers runs it, and its real heads are checked once it has loaded
            return cls(spec, Heads(query=4, kv=2, size=64, group=2), kvargs.kv_format)
        share = share_of(checkpoint, kvargs.tp_rank, kvargs.world_size)
        matrices = _matrix_uses(checkpoint, share)
        if checkpoint.speculator and not kvargs.tp_rank:
            heads = checkpoint.of_speculator()
            uses = _matrix_uses(heads, share_of(heads, 0, 1))
            is_medusa = isinstance(checkpoint.speculator.spec, Medusa)
            matrices |= {use._replace(activation="silu") if is_medusa and use.biased else use for use in uses}
        # FP8 weights with one scale in each row take another kernel. Only their values would tell, so try both.
        matrices |= {use._replace(one_scale_per_row=True) for use in matrices if "FP8" in (use.block_format or "")}
        return cls(
            spec,
            rank_heads(spec.attention, share),
            kvargs.kv_format,
            matrices,
            embedding_rows=frozenset(checkpoint.slice(role, share).rows for role in weights if role.endswith("embed")),
            lora=bool(kvargs.lora_adapters or kvargs.lora_adapter_dir or checkpoint.unmerged),
        )

    @property
    def layers(self) -> list[LayerSpec]:
        """The distinct layers that our ops compute. There are none where transformers runs them."""
        encoding = self.spec.encoder.layers if self.spec.encoder else ()
        return list(dict.fromkeys((*self.spec.layers, *encoding))) if self.matrices else []

    @property
    def norms(self) -> list[tuple[NormSpec, int]]:
        """Those that `add_norm` computes, each with its width."""
        spec = self.spec
        of_residual = [*(layer.norm for layer in self.layers), spec.final_norm, spec.embedding_norm]
        norms = [(norm, spec.hidden_size) for norm in of_residual if norm]
        for one in (layer.attention for layer in self.layers):
            if one.qk_norm and one.qk_norm_over == "all heads":
                norms += [(one.qk_norm, heads * one.head_dim) for heads in (one.heads, one.kv_heads)]
        return list(dict.fromkeys(norms)) if self.layers else []

    @property
    def scalings(self) -> list[Scaling]:
        spec = self.spec
        every = [Scaling(spec.embedding_scale), Scaling(spec.logit_scale, spec.logit_soft_cap, of_logits=True)]
        for layer in self.layers:
            every += [Scaling(layer.residual_scale), Scaling(clip=layer.attention.clip)]
        return [one for one in dict.fromkeys(every) if one.factor != 1 or one.soft_cap or one.clip]

    @property
    def gates(self) -> list[bool]:
        """For each way in which `add_gated` is used, whether it has a gate."""
        gates = {moe.shared_is_gated for moe in self.moes if moe.shared}
        # LoRA uses it for the modules that an adapter replaces whole.
        if self.lora or any(layer.mlp_needs_memory for layer in self.layers):
            gates.add(True)
        if self.spec.vision or any(layer.parallel or layer.norms_at == "output" for layer in self.layers):
            gates.add(False)
        return sorted(gates)

    @property
    def moes(self) -> list[MoeSpec]:
        return list(dict.fromkeys(layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeSpec)))

    @property
    def dense_mlps(self) -> list[MlpSpec]:
        """Shared experts included."""
        every = (layer.mlp.shared if isinstance(layer.mlp, MoeSpec) else layer.mlp for layer in self.layers)
        return list(dict.fromkeys(filter(None, every)))


def rank_heads(attention: AttentionSpec, share: Share) -> Heads:
    if latent := attention.latent:
        return Heads(len(share.heads), 1, latent.rank, len(share.heads), rotary=latent.rotary)
    group = attention.heads // attention.kv_heads
    return Heads(len(share.heads), len(share.kv_heads), attention.head_dim, group, share.heads.start % group)


def routing_of(moe: MoeSpec, correction: Tensor | None) -> Routing:
    weighting = (moe.normalise_top_k, moe.weight_scale, moe.scales_inputs, moe.jitter)
    return Routing(moe.experts_per_token, moe.scoring, correction, moe.groups, moe.groups_kept, *weighting)


def kernel_name(op: str, block_format: str | None) -> str:
    """An op that reads weights has a kernel for each format, and each falls back alone."""
    return f"{op} ({block_format or 'floats'})"


def _matrix_uses(checkpoint: Checkpoint, share: Share) -> frozenset[MatrixUse]:
    weights = checkpoint.weights
    parts = {role: checkpoint.slice(role, share) for role, weight in weights.items() if len(weight.shape) > 1}
    return frozenset(
        MatrixUse(
            op,
            None if part.held_as in FLOAT_TYPES.values() else part.held_as,
            reordered=part.order is not None,
            biased=f"{role}.bias" in weights,
            activation=activation,
        )
        for role, part in parts.items()
        for op, activation in _ops_that_read(role, checkpoint.spec)
    )


def _ops_that_read(role: str, spec: ModelSpec) -> list[tuple[str, Activation | None]]:
    if role.endswith("embed"):
        return [("embed", None), ("linear", None)] if spec.tied_head and role == "embed" else [("embed", None)]
    if role.endswith(BY_HEAD):
        return []
    if not role.endswith((".gate", ".up")):
        return [("mix_experts" if ".experts." in role else "linear", None)]
    mlp = spec.layers[0 if spec.encoder else int(role.split(".")[1])].mlp  # an encoder's are like the decoder's
    if isinstance(mlp, MoeSpec):
        if ".experts." in role or mlp.shared is None:
            return [("mix_experts", None)]
        mlp = mlp.shared
    # Under LoRA the activation is a step of its own.
    return [("gated_linear" if mlp.gated else "linear", mlp.activation), ("linear", None)]
