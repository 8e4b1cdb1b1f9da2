"""What is known about a model before any weight is loaded."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from tgi_backends.checkpoints.checkpoint import Checkpoint, Tensors, open_checkpoint
from tgi_backends.checkpoints.verification import Findings
from tgi_backends.common.cgroups import available_memory
from tgi_backends.common.errors import LoadError
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.modes import idle_mode_notes
from tgi_backends.planning.gpus import free_on_gpus
from tgi_backends.planning.memory import (
    Limits,
    RankMemory,
    cpu_memory,
    fit_cache,
    fit_limits,
    heaviest_host,
    rank_memory,
    readable_size,
    window_split,
)
from tgi_backends.specs.config import ModelConfig
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.positions import Alibi, RelativeBuckets

_MODEL_FIELDS = (
    "family",
    "variant",
    "task",
    "layers",
    "heads",
    "kv_heads",
    "hidden_size",
    "vocab_size",
    "max_positions",
)


@dataclass
class Report:
    """Filled in as far as the checks got. The model can be served if there are no `problems`."""

    kvargs: Kvargs
    config: ModelConfig | None = None
    positions: str = ""
    findings: Findings | None = None
    quantisation: str | None = None
    device: str | None = None
    ranks: list[RankMemory] = field(default_factory=list)
    free_bytes: int | None = None  # of the host, or of the GPU that has the least
    slots_that_fit: int | None = None
    limits: Limits | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        config = self.config
        return json.dumps(
            {
                **{name: getattr(config, name, None) for name in _MODEL_FIELDS},
                "dtype": config and (self.kvargs.data_type or config.stored_dtype),
                "quantisation": self.quantisation,
                "kvargs": self._kvargs(),
                "tensors": self.findings and asdict(self.findings),
                "device": self.device,
                "free_bytes": self.free_bytes,
                "rank_bytes": [asdict(rank) for rank in self.ranks],
                "slots_that_fit": self.slots_that_fit,
                "limits": self.limits and asdict(self.limits),
                "notes": self.notes,
                "problems": self.problems,
            }
        )

    def to_text(self) -> str:
        rows = [("Model", self.kvargs.weight_dir)]
        if config := self.config:
            rows += [
                ("Family", f"{config.family} {config.variant}".strip() + f", to {config.task}"),
                (
                    "Shape",
                    f"{config.layers} layers, {config.heads} heads, {config.kv_heads} KV heads, {self.positions}",
                ),
                ("Type", self.kvargs.data_type or config.stored_dtype),
            ]
        if self.quantisation:
            rows.append(("Weights", self.quantisation))
        rows.append(("kvargs", json.dumps(self._kvargs())))
        if self.findings:
            rows.append(("Tensors", ", ".join(f"{len(names)} {kind}" for kind, names in asdict(self.findings).items())))
        for number, rank in enumerate(self.ranks):
            weights, working, per_slot = map(readable_size, (rank.weights, rank.working, rank.per_slot))
            rows.append((f"Rank {number}", f"{weights} of weights, {working} to work in, {per_slot} per KV token"))
        if self.free_bytes is not None:
            room = f"{readable_size(self.free_bytes)} free ({self.device}), room for {self.slots_that_fit} KV tokens"
            rows.append(("Memory", room))
        if self.limits:
            rows.append(("Limits", f"{self.limits.slots} KV tokens, sequences of up to {self.limits.max_seq_length}"))
            if self.limits.window_slots:
                rows.append(("Windows", f"{self.limits.window_slots} KV tokens in the layers that keep only a window"))
            rows += [("Note", note) for note in self.limits.notes]
        rows += [("Note", note) for note in self.notes]
        rows += [("Problem", problem) for problem in self.problems] or [("Result", "ready to serve")]
        return "\n".join(f"{label:<8} {text}" for label, text in rows)

    def _kvargs(self) -> dict[str, Any]:
        return {key.name: getattr(self.kvargs, key.name) for key in fields(self.kvargs) if key.repr}


def check_model(kvargs: Kvargs, stored: Tensors | None = None) -> Report:
    """Check a model from its config and its tensors' headers. What is wrong goes into the report."""
    report = Report(kvargs, notes=idle_mode_notes(kvargs.mode))
    try:
        checkpoint = open_checkpoint(kvargs, quick=True, stored=stored)
        report.config, report.findings = checkpoint.config, checkpoint.findings
        report.quantisation, report.positions = checkpoint.quantisation, _describe_positions(checkpoint.spec)
        report.notes += checkpoint.notes
        if saved := checkpoint.speculator:
            report.notes.append(f"{saved.origin} ({saved.spec.name}) drafts up to {saved.draft_length} tokens a step.")
        report.problems += checkpoint.findings.problems(checkpoint.origin)
        if not report.problems:
            _check_memory(report, checkpoint, kvargs)
    except LoadError as error:
        report.problems.append(str(error))
    return report


def _describe_positions(spec: ModelSpec) -> str:
    if spec.ropes:
        return f"RoPE ({spec.ropes[0].scaling})"
    if isinstance(spec.attention.positions, RelativeBuckets):
        return "relative positions"
    return "ALiBi" if spec.attention.positions == Alibi() else "learned positions" if spec.learned_positions else "-"


def _check_memory(report: Report, checkpoint: Checkpoint, kvargs: Kvargs) -> None:
    gpus = free_on_gpus(kvargs)[: kvargs.local_size]
    report.device = "cuda" if gpus or kvargs.device == "cuda" else "cpu"
    checkpoint = checkpoint.on_device(report.device, kvargs)
    report.quantisation = checkpoint.quantisation
    estimate = cpu_memory if report.device == "cpu" else rank_memory
    report.ranks = [estimate(checkpoint, kvargs, rank) for rank in range(kvargs.world_size)]
    ranks = heaviest_host(report.ranks, kvargs)
    split = window_split(checkpoint, kvargs, report.device)
    most_slots = split.most_slots if split else int
    if report.device == "cpu":
        report.free_bytes = available_memory()
        room = report.free_bytes - sum(rank.weights + rank.working for rank in ranks)
        report.slots_that_fit = most_slots(max(room // sum(rank.per_slot for rank in ranks), 0))
        report.limits = fit_limits(checkpoint, kvargs, report.free_bytes)
    elif len(known := [free for free in gpus if free is not None]) == len(ranks):
        # Only the shards can measure their working memory, so this refuses no more than what surely cannot fit.
        report.free_bytes = min(known)
        slots = min((free - rank.weights) // rank.per_slot for free, rank in zip(known, ranks, strict=True))
        report.slots_that_fit = most_slots(max(slots, 0))
        report.limits = fit_cache(checkpoint, kvargs, slots)
