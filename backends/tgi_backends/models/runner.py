"""Runs step plans through the decoder, from fixed buffers, so that a pass can be captured and replayed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Protocol

import torch
from torch import Tensor

from tgi_backends.layers.activity import ACTIVITY
from tgi_backends.layers.decoder import Decoder
from tgi_backends.layers.network import Network
from tgi_backends.layers.positions import StepAngles
from tgi_backends.models.buckets import Buckets
from tgi_backends.models.inputs import Capacity, Shape, StepInputs, Views
from tgi_backends.models.media_inputs import MediaInputs
from tgi_backends.models.plan import LAST_SAMPLED, Compression, SamplingBatch, StepPlan
from tgi_backends.models.sampling import DeviceSampler
from tgi_backends.models.transfer import Downloads, Mirror, Uploads
from tgi_backends.ops.interface import KvCache

# On the C++ kernels, passes up to this size are recorded once and kept. A larger one takes far longer to run than
# to record again.
_MOST_CAPTURED_TOKENS = 256
_CAPTURES_KEPT = 256
_RESULT_WORDS_PER_ROW = 256  # a token, its logprob and the top tokens

Pass = Callable[[], None]
_Part = tuple[Callable[[Shape], Pass], Shape]  # what builds the pass of one graph, and for which sizes


class Compressor(Protocol):
    """The model's side of a cache policy that compresses."""

    def compress(self, caches: Sequence[KvCache], cached: Tensor, compressed: int, slots: Tensor) -> None:
        """Fill `slots` with a summary of the window that follows the first `compressed` of a sequence's slots."""


class Runner:
    """With `buckets`, a step is padded and replayed: one CUDA graph if it only decodes, else layers, then head."""

    def __init__(
        self,
        decoder: Network,
        capacity: Capacity,
        kv_format: str | None,
        buckets: Buckets | None,
        compressor: Compressor | None = None,
        slot_table: Tensor | None = None,
    ) -> None:
        """`slot_table` is another runner's, for a network that caches the same tokens in the same slots."""
        self._compressor = compressor
        self.decoder = decoder
        self.capacity = capacity
        self.buckets = buckets
        spec, self._ops = decoder.spec, decoder.ops
        device, generates = self._ops.device, spec.task == "generate"
        # Padding tokens write to one spare slot and one spare row of the slot table.
        self.caches = [
            self._ops.allocate_cache(capacity.slots_of(layer.cache) + 1, heads, kv_format)
            for layer, heads in zip(spec.layers, decoder.cached_heads, strict=False)
        ]
        if slot_table is None:
            slot_table = torch.empty(capacity.sequences + 1, capacity.cache_length, dtype=torch.int32, device=device)
        self.slot_table = slot_table
        self.last_plan = StepPlan()
        self.last_tokens = torch.zeros(capacity.sequences + 1, dtype=torch.int32, device=device)  # by table row
        self.uploads = Uploads(device)
        result_words = _RESULT_WORDS_PER_ROW if generates else spec.hidden_size
        self.downloads = Downloads(device, capacity.output_rows * result_words)
        self.sampler = DeviceSampler(self._ops, self.uploads, decoder.outputs[: capacity.output_rows], self.last_tokens)
        self._samples = generates and decoder.group.rank == 0
        media = MediaInputs(decoder, capacity.step_tokens, self.uploads) if spec.vision or spec.memory_size else None
        self._stretches = bool(spec.memory_size) and spec.stable_length < math.inf
        self._inputs = StepInputs(capacity, self.uploads, self.slot_table, decoder.takes_adapters, media)
        self._adapters = Mirror(self.uploads, capacity.sequences + 1)  # by table row
        self._angles = StepAngles(
            decoder.ropes, spec.attention.head_dim, self._ops, capacity.step_tokens, capacity.cache_length
        )
        self._sampled = torch.empty(capacity.step_tokens, dtype=torch.int32, device=device)
        self._is_unread = torch.empty_like(self._sampled, dtype=torch.bool)
        # After a pass has emptied the processor's caches, each call into torch costs some 30 microseconds.
        self._host_slot_table = self.slot_table.numpy() if device.type == "cpu" else None
        self.outputs = cache(lambda count: decoder.outputs[:count])
        self.replay = lru_cache(_CAPTURES_KEPT)(lambda shape: self._ops.capture(self._exact_pass(shape)))
        self._graph = cache(lambda build, shape: self._ops.capture(build(shape)))

    def run(self, plan: StepPlan) -> Tensor:
        """Queue the step, and give the buffer that will hold its outputs until the next one."""
        self.last_plan = plan
        for table_row, slots in plan.prefixes:
            self.uploads.copy(slots, self.slot_table[table_row])
        if self._inputs.windows:
            self._inputs.windows.store_prefixes(plan)
        if self.decoder.takes_adapters and plan.adapters:
            self._adapters.host[list(plan.adapters)] = list(plan.adapters.values())
            self._adapters.send(min(plan.adapters), max(plan.adapters) + 1)
        for compression in plan.compressions:
            self._compress(compression)
        if plan.memory:
            self._run_memory(plan.memory)
        if plan.token_ids:
            if self.buckets and (shape := self.buckets.fit(plan)):
                self._run_padded(plan, shape)
            else:
                self._run_exact(plan)
        return self.outputs(len(plan.output_rows))

    def warm_up(self) -> None:
        """Capture every bucket that is not captured yet, and run a step."""
        if self._ops.device.type == "cuda":
            for build, shape in self._each_part():
                self._graph(build, shape)
        self.run(self._filler([1]))

    @contextmanager
    def changing_layers(self) -> Iterator[None]:
        """Around a change to the ops that a pass calls, between two steps. The captured passes are made anew."""
        is_gpu = self._ops.device.type == "cuda"
        if is_gpu:
            torch.cuda.synchronize(self._ops.device)
        self.replay.cache_clear()
        self._graph.cache_clear()
        yield
        if is_gpu:  # now, since capturing a graph runs its pass, and a real step must run only once
            torch.cuda.empty_cache()
            for build, shape in self._each_part():
                self._graph(build, shape)
                ACTIVITY.steps += 1  # or all the captures together could pass for a stall

    def rehearse(self) -> None:
        """Run each size of step without capturing it: kernels compile, take scratch memory and note their shapes."""
        self.run_largest_step()
        for length in (1, 100, self.capacity.step_tokens) if self.decoder.spec.memory_size else ():
            self._run_memory(self._filler([min(length, self.capacity.step_tokens, self.capacity.cache_length)], 0))
        for build, shape in self._each_part():
            build(shape)()
        # Kernels have variants for one token, for a few and for many.
        prompt = min(100, self.capacity.output_rows, self.capacity.cache_length)
        for lengths in () if self.buckets else ([1] * 256, [1] * 128, [1] * 64, [1] * 32, [prompt], [1, 2], [1]):
            if sum(lengths) <= self.capacity.output_rows and max(lengths) <= self.capacity.cache_length:
                self._run_exact(self._filler(lengths))
                if self._samples:
                    self.sampler.run(SamplingBatch(len(lengths)))

    def run_largest_step(self) -> None:
        """As many sequences as a step may have. Its other tokens go to the last ones, as far as each can hold them."""
        capacity, lengths = self.capacity, [1] * self.capacity.output_rows
        for index in reversed(range(len(lengths))):
            lengths[index] = min(1 + capacity.step_tokens - sum(lengths), capacity.cache_length)
        self._run_exact(self._filler(lengths))

    def _each_part(self) -> Iterator[_Part]:
        """Yield every graph of the buckets, after loading the input buffers with a dummy step that it can run."""
        for shape in self.buckets.shapes() if self.buckets else ():
            self._load_padded(self._filler([1], outputs=min(shape.outputs, 1)), shape)
            yield from self._parts(shape)

    def _filler(self, lengths: Sequence[int], outputs: int = 1) -> StepPlan:
        plan = StepPlan()
        for length in lengths:
            plan.add(self.capacity.sequences, [0] * length, 0, [self.capacity.slots] * length, length, outputs)
        return plan

    def _run_memory(self, plan: StepPlan) -> None:
        step, decoder = self._inputs.views(self._load_exact(plan)).step, self.decoder
        assert isinstance(decoder, Decoder)
        self._ops.run(lambda: decoder.forward_memory(step, self.caches))

    def _run_exact(self, plan: StepPlan) -> None:
        shape = self._load_exact(plan)
        if self._ops.captures_any_shape and shape.tokens <= _MOST_CAPTURED_TOKENS:
            self.replay(shape)()
        else:
            self._ops.run(self._exact_pass(shape))

    def _load_exact(self, plan: StepPlan) -> Shape:
        shape = Shape.of(plan)
        self._inputs.load(plan, shape)
        views = self._inputs.views(shape)
        if self._host_slot_table is None:
            self._store_slots(views)
        else:
            self._host_slot_table[plan.owners, plan.positions] = plan.slots
            if self._inputs.windows:
                self._inputs.windows.store_on_host(plan)
        self._prepare_rows(views, feeds_back=LAST_SAMPLED in plan.token_ids)
        self._prepare_outputs(views)
        return shape

    def _exact_pass(self, shape: Shape) -> Pass:
        views = self._inputs.views(shape)
        return lambda: self.decoder.forward(views.step, self._angles.look_up(views.positions), self.caches)

    def _run_padded(self, plan: StepPlan, shape: Shape) -> None:
        self._load_padded(plan, shape)
        for build, part in self._parts(shape):
            self._graph(build, part)()
        if plan.sampling:
            plan.sampling.done = True

    def _load_padded(self, plan: StepPlan, shape: Shape) -> None:
        self._inputs.load(plan, shape)
        if self._samples and shape.outputs:
            self.sampler.load(plan.sampling, shape.outputs)

    def _parts(self, shape: Shape) -> list[_Part]:
        """The graphs of a padded step. Each is keyed by only the sizes that it depends on, so that steps share it."""
        assert self.buckets
        if shape.decode_count:
            return [(self._decoding_pass, shape)]
        body = (self._body_pass, self.buckets.mixed_shape(shape.tokens, outputs=1))
        head = (self._head_pass, self.buckets.mixed_shape(self.capacity.step_tokens, shape.outputs))
        return [body, head] if shape.outputs else [body]

    def _decoding_pass(self, shape: Shape) -> Pass:
        body, head = self._body_pass(shape), self._head_pass(shape)

        def forward() -> None:
            body()
            head()

        return forward

    def _body_pass(self, shape: Shape) -> Pass:
        views, decoder = self._inputs.views(shape), self.decoder
        assert isinstance(decoder, Decoder)

        def forward() -> None:
            self._store_slots(views)
            self._prepare_rows(views, feeds_back=True)
            decoder.forward_body(views.step, self._angles.look_up(views.positions), self.caches)

        return forward

    def _head_pass(self, shape: Shape) -> Pass:
        views, decoder = self._inputs.views(shape), self.decoder
        assert isinstance(decoder, Decoder)

        def forward() -> None:
            self._prepare_outputs(views)
            decoder.forward_head(views.step, narrows=not shape.decode_count)
            if self._samples:
                self.sampler.call(shape.outputs, True, True)()

        return forward

    def _store_slots(self, views: Views) -> None:
        self.slot_table.index_put_((views.owners, views.positions), views.step.slots)
        if windowed := views.step.windowed:
            windowed.slot_table.index_put_((views.owners, views.positions), windowed.slots)

    def _prepare_rows(self, views: Views, feeds_back: bool) -> None:
        """This calls torch, which a CUDA graph can capture and the C++ kernels' recording cannot."""
        step, rows = views.step, views.positions.shape[0]
        positions, prompt_lengths = views.positions, views.prompt_lengths
        if step.visible is not None and self._stretches:
            # Such a rotation depends on the length of the text, which starts after the memory.
            positions, prompt_lengths = positions - step.visible[:, 0], prompt_lengths - step.visible[:, 0]
        self._angles.prepare(positions, prompt_lengths, step.axes)
        if step.adapters is not None:
            torch.index_select(self._adapters.tensor, 0, views.owners, out=step.adapters)
        if feeds_back:
            sampled = torch.index_select(self.last_tokens, 0, views.owners, out=self._sampled[:rows])
            is_unread = torch.eq(step.token_ids, LAST_SAMPLED, out=self._is_unread[:rows])
            torch.where(is_unread, sampled, step.token_ids, out=step.token_ids)
            if self.decoder.group.size > 1:
                self.decoder.group.broadcast(step.token_ids)

    def _prepare_outputs(self, views: Views) -> None:
        step = views.step
        if step.adapters is not None and step.output_adapters is not None:
            torch.index_select(step.adapters, 0, step.output_rows, out=step.output_adapters)

    def _compress(self, compression: Compression) -> None:
        assert self._compressor
        table_row, compressed, window, new_slots = compression
        slots = self.slot_table.new_empty(len(new_slots))
        self.uploads.copy(new_slots, slots)
        cached = self.slot_table[table_row, : compressed + window]
        self._compressor.compress(self.caches, cached, compressed, slots)
        cached[compressed : compressed + len(slots)] = slots
