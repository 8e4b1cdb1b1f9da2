"""What the machine can do at best, and how much of it a run used."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.load import Run
from benchmarks.workloads import Workload
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, bytes_of
from tgi_backends.ops.cpu import default_threads, machine_limits
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.shares import share_of
from tgi_backends.specs.model import ModelSpec, MoeSpec


@dataclass(frozen=True)
class ModelCost:
    """Of the matmuls and attention's two products, with as many experts as one token uses."""

    bytes_per_step: int
    layer_weights: int
    head_weights: int
    operations_per_key: int  # that a token attends to
    arithmetic: str  # the instructions that suit its weights

    @classmethod
    def of(cls, model: Path) -> "ModelCost":
        checkpoint = open_checkpoint(Kvargs(str(model)))
        share = share_of(checkpoint, 0, 1)
        head = checkpoint.slice("head" if "head" in checkpoint.weights else "embed", share)
        layers = [checkpoint.slice(role, share) for role in checkpoint.weights if _is_used(role, checkpoint.spec)]
        quantised = any(part.dtype not in FLOAT_TYPES.values() for part in layers)
        return cls(
            sum(part.rows * bytes_of(part.held_as, part.held_columns) for part in [*layers, head]),
            sum(part.rows * part.columns for part in layers),
            head.rows * head.columns,
            sum(4 * layer.attention.heads * layer.attention.head_dim for layer in checkpoint.spec.layers),
            "int8" if quantised else checkpoint.config.stored_dtype,
        )


def _is_used(role: str, spec: ModelSpec) -> bool:
    if expert := re.match(r"layers\.(\d+)\.experts\.(\d+)\.", role):
        mlp = spec.layers[int(expert[1])].mlp
        return isinstance(mlp, MoeSpec) and int(expert[2]) < mlp.experts_per_token
    return role.startswith("layers.")


def _keys_attended(workload: Workload) -> int:
    """By all of its tokens together, if a shared prefix is computed once."""
    shared = workload.shared_prefix
    length = shared + workload.own_prompt + workload.new_tokens - 1
    return (shared**2 + workload.requests * (length**2 - shared**2)) // 2


class Machine:
    def __init__(self) -> None:
        self.threads = default_threads()
        self._bandwidth, float32, bfloat16, int8, int16 = machine_limits(self.threads)
        rates = {"float32": float32, "int16": int16, "bfloat16": bfloat16, "int8": int8}
        self._arithmetic = {name: rate for name, rate in rates.items() if rate}

    def describe(self) -> str:
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        name = facts.get("model name", platform.machine())
        if "cpu family" in facts:
            name += f" (family {facts['cpu family']}, model {facts['model']})"
        rates = ", ".join(f"{rate / 1e9:.0f} in {kind}" for kind, rate in self._arithmetic.items())
        return f"{name}, {self.threads} threads. Measured limits: {self._bandwidth / 1e9:.1f} GB/s read; Gop/s {rates}."

    def share_used(self, cost: ModelCost, run: Run) -> str:
        """One client's decoding is bound by memory, and all else by arithmetic."""
        workload = run.workload
        if workload.clients == 1 and not (workload.counts_prompts or workload.counts_all):
            return f"{run.rate * cost.bytes_per_step / self._bandwidth:.0%} of bandwidth"
        rows = run.prompt_tokens + run.generated_tokens - (workload.requests - 1) * workload.shared_prefix
        operations = 2 * ((rows - workload.requests) * cost.layer_weights + run.generated_tokens * cost.head_weights)
        operations += cost.operations_per_key * _keys_attended(workload)
        kinds = ["float32"] if cost.arithmetic == "float32" else [cost.arithmetic, "int16", "float32"]
        peak = next(filter(None, map(self._arithmetic.get, kinds)))
        return f"{operations / run.seconds / peak:.0%} of arithmetic"
