"""Schedule a step, queue it on the device, hand out its tokens. All of it runs on the engine's thread."""

from collections.abc import Hashable
from concurrent.futures import Future
from copy import copy
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from tgi_backends.engine import poison
from tgi_backends.engine.generation import NOT_FINITE, Generation, SampledToken
from tgi_backends.engine.isolation import Isolation
from tgi_backends.engine.logits_processors import LogitsProcessors
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.requests import Output, StepTime
from tgi_backends.engine.sampler import SampledTokens, Sampler
from tgi_backends.engine.scheduler import Budget, Scheduler, Work
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation.forced import ForcedTokens
from tgi_backends.engine.speculation.proposer import Proposer
from tgi_backends.engine.speculation.speculator import Speculator
from tgi_backends.engine.telemetry import Counts, StepTimes
from tgi_backends.engine.windows import WindowPool
from tgi_backends.models.runner import Runner
from tgi_backends.models.tppart import TpPartModel
from tgi_backends.models.transfer import Download

# By device: how many seconds a step may take while others wait for tokens, and the fewest prompt tokens in a step.
_PACES = {"cuda": (0.04, 128), "cpu": (0.26, 16)}
# Checking forced tokens suspends overlap for the whole batch, so they must come to this many for each sequence.
_OVERLAP_WORTH = 0.25


class QueuedStep(NamedTuple):
    """A step that the device has been given, and whose results the host has not read."""

    works: list[Work]  # each sequence's part in it
    results: SampledTokens | Download
    prompts: int  # how many of the works are chunks of prompts
    prompt_cost: float  # of those chunks, in `Pacer`'s units
    started: float
    queueing: float  # the seconds that the host took


class _StepFailed(Exception):
    """The engine can recover: one request may be the cause, and no other rank is left waiting in a collective."""


class StepLoop:
    def __init__(
        self, model: TpPartModel, eos_ids: frozenset[int], mailbox: Mailbox, proposer: Proposer | None = None
    ) -> None:
        self._model = model
        self._runner = runner = model.runner
        self._group = runner.decoder.group
        self._mailbox = mailbox
        kvargs, capacity, device = model.kvargs, runner.capacity, runner.decoder.ops.device.type
        budget = Budget(capacity.step_tokens, capacity.output_rows, min(capacity.sequences, capacity.output_rows))
        self._pacer = pacer = _make_pacer(runner)
        self.counts, self.step_times = Counts(), StepTimes()
        self._new_scheduler = lambda: Scheduler(_make_pool(model), budget, pacer, self.counts)
        self.scheduler = self._new_scheduler()
        may_overlap = device == "cuda" if kvargs.overlap is None else kvargs.overlap
        self._overlaps = may_overlap and not (proposer and proposer.reads_states)
        self._speculator = proposer and Speculator(proposer, kvargs.speculate, device, kvargs.adaptive_speculation)
        # A cache that transformers keeps cannot drop a rejected draft.
        self._forced = ForcedTokens() if runner.caches else None
        self._awaits_forced = False  # the queued step is worth waiting for, since forced tokens will follow it
        self._sampler = Sampler(runner, LogitsProcessors(model, eos_ids, budget.sequences), self._overlaps)
        self._generations: dict[Hashable, Generation] = {}
        self._need_host: set[Hashable] = set()  # those with a grammar or a watermark
        self._embeds, self._vocab_size = model.spec.task == "embed", model.vocab_size
        self._embeddings: dict[Hashable, Future[np.ndarray]] = {}
        self._paused: list[Sequence] = []  # too far ahead of their readers
        self._queued: QueuedStep | None = None
        self._last_read = 0.0
        self._isolation: Isolation | None = None

    def add(self, generation: Generation) -> None:
        self._generations[generation.request.id] = generation
        if generation.needs_host:
            self._need_host.add(generation.request.id)
        self._enqueue(generation.sequence)
        self._end_if_unloaded(generation)

    def add_embedding(self, sequence: Sequence, result: Future[np.ndarray]) -> None:
        self._embeddings[sequence.id] = result
        self._enqueue(sequence)

    def remove(self, request_id: Hashable) -> None:
        self._need_host.discard(request_id)
        if generation := self._generations.pop(request_id, None):
            self.scheduler.remove(generation.sequence)
            if self._speculator:
                self._speculator.forget(generation.sequence)

    def end_unloaded(self) -> None:
        """End the requests whose adapter has gone, which would otherwise go on with the base model."""
        for generation in list(self._generations.values()):
            self._end_if_unloaded(generation)

    def _end_if_unloaded(self, generation: Generation) -> None:
        request, adapters = generation.request, self._model.loaded_adapters
        if adapters and generation.sequence.adapter > len(self._model.adapter_ids):
            loaded = adapters.by_id.get(request.adapter_id or "")
            if not loaded or loaded.number != generation.sequence.adapter:
                self.remove(request.id)
                self._mailbox.post({request.id: Output(finish=generation.fail("The request's adapter was unloaded."))})

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    def step(self) -> bool:
        """False if there was nothing to do. With overlap, a step is queued before the one before it is read."""
        if self._paused:
            for sequence in self._paused:
                sequence.paused = sequence.id in self._generations and self._mailbox.is_full(sequence.id)
            self._paused = [sequence for sequence in self._paused if sequence.paused]
        if self._isolation:
            self._isolate(self._isolation)
        running, had_queued = len(self.scheduler.running), bool(self._queued)
        try:
            queued = self._queue_step()
        except _StepFailed as failure:
            self._recover(failure.__cause__ or failure)
            return True
        busy = bool(had_queued or queued) or running != len(self.scheduler.running)
        if not busy and not self.scheduler.running:
            self.scheduler.queues.most_running = None
        self.read_queued()
        self._queued = queued
        if not self._overlaps or (queued and (self._need_host or self._speculator) and self._holds_up_next(queued)):
            self.read_queued()
        return busy

    def _holds_up_next(self, step: QueuedStep) -> bool:
        """A draft can be made only from tokens that have been read, and no step planned until it is checked."""
        wants_tokens = self._awaits_forced or (self._speculator and self._speculator.wants_tokens)
        return wants_tokens or any(work.sampled > 1 for work in step.works)

    def _enqueue(self, sequence: Sequence) -> None:
        if self._isolation:
            self._isolation.held.append(sequence)
        else:
            self.scheduler.add(sequence)

    def _is_open(self, sequence: Sequence) -> bool:
        generation = self._generations.get(sequence.id)
        return generation.sequence is sequence if generation else sequence.id in self._embeddings

    def _recover(self, error: BaseException) -> None:
        """Start again from an empty cache, since the prefix cache lists tokens that the failed step never computed."""
        logger.opt(exception=error).error("A step failed")
        self._check_device()
        old, suspects = self.scheduler, self.scheduler.running[:]
        held = self._isolation.held if self._isolation else [*suspects, *old.waiting]
        for sequence in suspects:
            old.remove(sequence)
        for sequence in held:
            sequence.in_flight, sequence.paused = 0, False
        for generation in self._generations.values():
            generation.forget_device_state()
        self.scheduler, self._queued, self._paused = self._new_scheduler(), None, []
        self._isolation = self._isolation or Isolation(suspects, held)
        if len(suspects) == 1:
            self._fail(suspects[0], _describe(error))
            self._isolation.batch_size = 0

    def _check_device(self) -> None:
        """Raises if no request is to blame: after some errors, a GPU fails every call."""
        if self._group.size == 1:
            self._runner.warm_up()
        if (device := self._runner.decoder.ops.device).type == "cuda":
            torch.cuda.synchronize(device)

    def _isolate(self, isolation: Isolation) -> None:
        if not isolation.trial_is_over(self._is_open):
            return
        if isolation.on_trial:
            self.scheduler.remove(isolation.on_trial)
        if suspect := isolation.next_trial(self._is_open):
            self.scheduler.add(suspect)
        else:
            self._isolation = None
            if isolation.batch_size:  # none failed alone, so the batch was too large
                self.scheduler.queues.most_running = isolation.batch_size // 2
                logger.warning(
                    "No request fails alone, so {} run at a time until all are done", isolation.batch_size // 2
                )
            for sequence in filter(self._is_open, isolation.held):
                self.scheduler.add(sequence)

    def _fail(self, sequence: Sequence, message: str) -> None:
        self._need_host.discard(sequence.id)
        if self._speculator:
            self._speculator.forget(sequence)
        if generation := self._generations.pop(sequence.id, None):
            self._mailbox.post({sequence.id: Output(finish=generation.fail(message))})
        else:
            self._embeddings.pop(sequence.id).set_exception(RuntimeError(message))

    def _queue_step(self) -> QueuedStep | None:
        started = perf_counter()
        plan, works = self.scheduler.schedule()
        if not (works or plan.compressions or self.scheduler.admitted):
            return None
        for sequence in self.scheduler.admitted:
            if generation := self._generations.get(sequence.id):
                generation.begin(started)
        if self._group.size > 1:
            self._group.send(plan.encode())
        self._sampler.prepare(plan, works, self._generations)
        try:
            outputs = self._model.step(plan)
        except Exception as error:
            if self._group.size > 1:  # the other ranks are stuck in this step's collectives
                raise
            raise _StepFailed from error
        # Only sampling needs the last step's tokens on the host, so the GPU runs the model while they are read.
        if self._need_host:
            self.read_queued()
        try:
            results = self._request_results(outputs, works)
            prompts, cost = self.scheduler.prompt_chunks, self.scheduler.prompt_cost
            return QueuedStep(works, results, prompts, cost, started, perf_counter() - started)
        except Exception as error:
            raise _StepFailed from error

    def _request_results(self, outputs: Tensor, works: list[Work]) -> SampledTokens | Download:
        if not (rows := outputs.shape[0]):
            return self._runner.downloads.start([])  # to wait on, or all of a prompt's chunks would queue up
        if self._embeds:
            return self._runner.downloads.start([outputs])
        return self._sampler.sample(rows, works, self._generations)

    def read_queued(self) -> None:
        if not self._queued:
            return
        (works, results, prompts, prompt_cost, started, queueing), self._queued = self._queued, None
        rows: list[Any] = list(results) if isinstance(results, SampledTokens) else results.wait()
        read_at = perf_counter()
        if isinstance(results, SampledTokens):
            self._deliver_tokens(works, rows)
        elif rows:
            self._deliver_embeddings(works, rows[0])
        # Under overlap, a step starts on the GPU when the one before it ends.
        started, self._last_read = max(started, self._last_read), perf_counter()
        self.step_times.add(StepTime(read_at - started, self._last_read - read_at, prompts, len(works) - prompts))
        if prompt_cost:
            self._pacer.learn(len(works) + prompt_cost, self._last_read - started)
        self._awaits_forced = False
        if self._forced and self._need_host:
            self._draft_forced(self._forced, works)
        if self._speculator:
            stall = queueing + self._last_read - read_at if self._overlaps else 0
            seconds = self._last_read - started
            try:
                self._speculator.after_step(works, self._generations, self.scheduler.pool, seconds, stall)
            except Exception as error:  # no answer depends on the guesses
                logger.opt(exception=error).error("Speculation failed, and stays off until the shard restarts")
                self._speculator = None

    def _draft_forced(self, forced: ForcedTokens, works: list[Work]) -> None:
        drafts = {
            work.sequence: forced.guess(generation, len(works))
            for work in works
            if work.sampled and (generation := self._generations.get(work.sequence.id)) and generation.constraint
        }
        # A token that is already being sampled saves nothing.
        saved = sum(len(draft[sequence.in_flight :]) for sequence, draft in drafts.items())
        pays = not self._overlaps or saved >= _OVERLAP_WORTH * len(works)
        self._awaits_forced = pays and any(sequence.in_flight and draft[1:] for sequence, draft in drafts.items())
        for sequence, draft in drafts.items():
            sequence.draft = draft if pays and not sequence.in_flight else []

    def _deliver_embeddings(self, works: list[Work], states: list[list[float]]) -> None:
        for work, state in zip((work for work in works if work.sampled), states, strict=True):
            self.scheduler.remove(work.sequence)
            if np.isfinite(vector := np.array(state, np.float32)).all():
                poison.after_success(self.scheduler.pool, work.sequence)
                self._embeddings.pop(work.sequence.id).set_result(vector)
            elif again := poison.after_nan(self.scheduler.pool, work.sequence):
                self._enqueue(again)
            else:
                self._fail(work.sequence, NOT_FINITE)

    def _deliver_tokens(self, works: list[Work], rows: list[SampledToken]) -> None:
        end, outputs, generations = 0, {}, self._generations
        for sequence, start, tokens, _, scored, sampled in works:
            first, end = end, end + scored + sampled
            generation = generations.get(sequence.id)
            if generation is None or generation.sequence is not sequence:  # it ended while this step ran
                continue
            output = Output([])
            try:
                if scored:
                    for index, (_, logprob, top) in enumerate(rows[first : first + scored], start + 1):
                        if sequence.tokens[index] < self._vocab_size:
                            generation.add_prompt_logprob(index, logprob, top)
                if not sampled:
                    continue
                sequence.in_flight -= 1
                generation.accept(rows[first + scored], output)
                if sampled > 1:
                    self._accept_draft(generation, tokens[1:], rows[first:end], output)
            except Exception as error:
                logger.opt(exception=error).error("A request's token could not be read")
                output.finish = generation.fail(_describe(error))
            if sequence.first_try and output.tokens:
                poison.after_success(self.scheduler.pool, sequence)
            if output.finish:
                self.remove(sequence.id)
                if output.finish[:2] == ("error", NOT_FINITE) and self._try_again(generation):
                    output.finish = None
            if output.tokens or output.finish:
                outputs[sequence.id] = output
        for request_id in self._mailbox.post(outputs) if outputs else ():
            if (generation := self._generations.get(request_id)) and not generation.sequence.paused:
                generation.sequence.paused = True
                self._paused.append(generation.sequence)

    def _try_again(self, generation: Generation) -> bool:
        if not (sequence := poison.after_nan(self.scheduler.pool, generation.sequence)):
            return False
        again = copy(generation)  # another object, so that a step which is already queued does not count for it
        again.sequence = sequence
        self.add(again)
        return True

    def _accept_draft(self, generation: Generation, draft: list[int], rows: list[SampledToken], output: Output) -> None:
        """Each position was sampled as it would be without speculation, so the draft holds while it matches."""
        accepted = 0
        while accepted < len(draft) and not output.finish and rows[accepted][0] == draft[accepted]:
            accepted += 1
            generation.accept(rows[accepted], output)
        self.counts.draft_tokens += len(draft)
        self.counts.accepted_draft_tokens += accepted
        self.scheduler.retract(generation.sequence, len(draft) - accepted)


def _make_pool(model: TpPartModel) -> SlotPool:
    capacity, spec = model.runner.capacity, model.spec
    windows = None
    if capacity.window_slots:
        widest = max(layer.cache.window or 0 for layer in spec.layers)
        windows = WindowPool(capacity.window_slots, widest, capacity.step_tokens)
    return SlotPool(capacity.slots, model.kvargs.prefix_caching and not spec.cache_policy.compresses_from, windows)


def _make_pacer(runner: Runner) -> Pacer:
    seconds, fewest = _PACES["cuda" if runner.decoder.ops.device.type == "cuda" else "cpu"]
    sizes = runner.buckets.tokens if runner.buckets else range(fewest, runner.capacity.step_tokens + 1, 8)
    return Pacer(runner.decoder.spec, seconds, [fewest, *(size for size in sizes if size > fewest)])


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
