"""One rank's part of a model."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from tgi_backends.architectures.registry import CLASS_PREFIXES
from tgi_backends.checkpoints.checkpoint import Checkpoint, open_checkpoint
from tgi_backends.checkpoints.draft import open_draft
from tgi_backends.common.errors import LoadError
from tgi_backends.models.adapters import LoadedAdapters
from tgi_backends.models.draft import DRAFT_LENGTH, load_draft
from tgi_backends.models.images import ImageEncoder
from tgi_backends.models.layout import Layout, lay_out
from tgi_backends.models.loading import load_runner
from tgi_backends.models.managers import MemoryManager, RequestManager
from tgi_backends.models.multimodal import encode_params, holds_media
from tgi_backends.models.plan import StepPlan
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.text.draft import require_same_tokens


class TpPartModel:
    """Loads any supported checkpoint, by its config. Raises LoadError if the kvargs or the files are unusable."""

    accepts: ClassVar[tuple[str, ...]] = ()  # the only family, and perhaps variant, that this class loads

    def __init__(
        self, kvargs: Mapping[str, Any] | Kvargs, checkpoint: Checkpoint | None = None, *, frees_windows: bool = False
    ) -> None:
        """A caller that has opened the checkpoint of these kvargs passes it on.

        The engine `frees_windows`, so its windowed layers can have fewer slots. A caller of `forward` keeps them all.
        """
        self.kvargs = kvargs if isinstance(kvargs, Kvargs) else Kvargs.parse(kvargs)
        checkpoint = checkpoint or open_checkpoint(self.kvargs)
        self.spec = checkpoint.spec
        self.config = config = checkpoint.config
        if not self.loads(checkpoint):
            found = f"{checkpoint.model_type} {config.variant}".strip()
            raise LoadError(f"{checkpoint.origin} is a {found} model, not a {type(self).__name__}. Use TpPartModel.")
        checkpoint.verify_load()
        self.vocab_size = config.vocab_size
        self.adapter_ids = tuple(name for name, _ in self.kvargs.lora_adapters)
        self.mode = list(self.kvargs.mode)
        draft = open_draft(checkpoint, self.kvargs) if self.kvargs.tp_rank == 0 else None
        if draft:
            require_same_tokens(self.kvargs.weight_dir, draft.kvargs.weight_dir)
        float_cache = not frees_windows  # a caller of `forward` may read `mem_manager.kv_buffer`
        self.runner, self.limits, self.speculator = load_runner(checkpoint, self.kvargs, frees_windows, float_cache)
        if checkpoint.speculator:
            self.kvargs = replace(self.kvargs, speculate=checkpoint.speculator.draft_length)
        self.no_images = checkpoint.no_images
        self.image_encoder: ImageEncoder | None = None
        if self.spec.vision and self.kvargs.tp_rank == 0:
            self.image_encoder = ImageEncoder(checkpoint, self.kvargs, self.runner.decoder.ops)
        self._layouts: dict[int, Layout | None] = {}  # of the requests of `forward`, by table row
        self.loaded_adapters: LoadedAdapters | None = None
        if self.kvargs.lora_adapter_dir:
            checkpoint = checkpoint.on_device(self.runner.decoder.ops.device.type, self.kvargs)  # cut as it was loaded
            self.loaded_adapters = LoadedAdapters(checkpoint, self.kvargs, self.runner)
        if not self.runner.caches:  # transformers keeps the KV cache, which we can neither share nor roll back
            self.kvargs = replace(self.kvargs, prefix_caching=False, speculate=0)
        self.draft = load_draft(draft, self.runner) if draft and self.runner.caches else None
        if self.draft:
            self.kvargs = replace(self.kvargs, speculate=self.kvargs.speculate or DRAFT_LENGTH)
        buffers = [cache.data for cache in self.runner.caches]
        self.mem_manager = MemoryManager(self.limits.slots, buffers, self.runner.slot_table.device)
        table = self.runner.slot_table[:-1]
        # The runner's rows then start with the images, and a caller's hold only the text. An engine needs no copy.
        self._has_own_table = bool(self.spec.vision and self.spec.vision.is_memory) and not frees_windows
        self.req_manager = RequestManager(torch.empty_like(table) if self._has_own_table else table, self.mem_manager)

    @classmethod
    def loads(cls, checkpoint: Checkpoint) -> bool:
        """Families that share a class prefix share their class."""
        if not cls.accepts:
            return True
        (family, *variant), found = cls.accepts, checkpoint.spec
        prefixes = {CLASS_PREFIXES.get(name, name) for name in (family, checkpoint.model_type)}
        return len(prefixes) == 1 and variant in ([], [found.variant])

    def step(self, plan: StepPlan) -> Tensor:
        """Queue one pass of the model. Every rank must be given the same plans, in the same order.

        Returns the buffer that will hold rank 0's logits, or an embedding model's states, until the next step.
        """
        return self.runner.run(plan)

    def forward(
        self,
        batch_size: int,
        total_token_num: int,
        max_len_in_batch: int,
        input_ids: Tensor,
        b_req_idx: Tensor,
        b_start_loc: Tensor,
        b_seq_len: Tensor,
        multimodal_params: object = None,
        is_prefill: bool = True,
    ) -> Tensor:
        """LightLLM's call: whole prompts or one token each in, float32 logits out. Allocates the tokens' slots.

        Raises ValueError, and changes nothing, if the arguments disagree or an image cannot be used.
        """
        if self.spec.encoder:
            raise ValueError("forward has no argument for an encoder's input. Generate with `LLM` or the server.")
        if self.limits.window_slots or (self.spec.vision and self.spec.vision.is_memory and not self._has_own_table):
            raise ValueError("This model was loaded for an engine. To call forward, load it without frees_windows.")
        tokens, table_rows = _integers("input_ids", input_ids), _integers("b_req_idx", b_req_idx)
        lengths = _integers("b_seq_len", b_seq_len)
        counts = lengths if is_prefill else [1] * len(lengths)
        self._check(tokens, table_rows, lengths, sum(counts))
        _check_sums(lengths, batch_size, total_token_num, max_len_in_batch, b_start_loc)
        if holds_media(multimodal_params) and not self.spec.vision:
            raise ValueError(f"multimodal_params must be None or empty. {self.no_images}")
        if is_prefill:
            layouts = self._lay_out(tokens, lengths, multimodal_params)
        else:
            self._check_cached(table_rows, lengths)
            layouts = list(map(self._layouts.get, table_rows))
        needed = len(tokens) + sum(layout.memory for layout in layouts if layout and is_prefill)
        allocated = self.mem_manager.alloc(needed)
        if allocated is None:
            raise ValueError(
                f"{needed} KV slots are needed and {self.mem_manager.can_use_mem_size} are free. "
                "Free finished requests or raise max_total_token_num."
            )
        if is_prefill:
            self.req_manager.clear(table_rows)
            for table_row, layout in zip(table_rows, layouts, strict=True):
                self._layouts[table_row] = layout and replace(layout, features=[])
        slots, every_row = allocated.tolist(), is_prefill and self.kvargs.return_all_prompt_logprobs
        capacity, plan, results, done = self.runner.capacity, StepPlan(), [], 0
        spare = iter(slots[len(tokens) :])
        for table_row, length, left, layout in zip(table_rows, lengths, counts, layouts, strict=True):
            if self._has_own_table:
                if layout and is_prefill:
                    self._store_images(table_row, layout, list(islice(spare, layout.memory)))
                layout = layout if table_row in self.mem_manager.image_slots else None
                text, first = self.req_manager.req_to_token_indexs[table_row, :length], layout.memory if layout else 0
                text[-left:] = allocated[done : done + left]
                length += first
                self.runner.slot_table[table_row, first:length] = text
            while left:
                output_room = capacity.output_rows - len(plan.output_rows)
                count = min(left, capacity.step_tokens - len(plan.token_ids), output_room if every_row else left)
                if layout and count > 0:
                    count = _whole_spans(layout, length - left, count, capacity.step_tokens - len(plan.token_ids))
                if count <= 0 or output_room <= 0:
                    results.append(self._step_for_every_rank(plan).to(torch.float32, copy=True))
                    plan = StepPlan()
                    continue
                rows = slice(done, done + count)
                outputs = count if every_row else int(count == left)
                plan.add(table_row, tokens[rows], length - left, slots[rows], length, outputs, layout)
                done, left = done + count, left - count
        return torch.cat([*results, self._step_for_every_rank(plan).float()])

    def _store_images(self, table_row: int, layout: Layout, slots: list[int]) -> None:
        self.mem_manager.image_slots[table_row], most = slots, self.runner.capacity.step_tokens
        for start in range(0, len(slots), most):
            plan, own = StepPlan(), slots[start : start + most]
            plan.add(table_row, [0] * len(own), start, own, len(layout.tokens), 0, layout)
            self.step(plan)

    def _lay_out(self, tokens: list[int], lengths: list[int], params: object) -> list[Layout | None]:
        if not holds_media(params):
            return [None] * len(lengths)
        images = encode_params(params, len(lengths), self.image_encoder, self.runner.decoder.group)
        prompts = (tokens[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0)))
        return [lay_out(self.spec, prompt, own) for prompt, own in zip(prompts, images, strict=True)]

    def _step_for_every_rank(self, plan: StepPlan) -> Tensor:
        rows, most = plan.output_rows, self.runner.capacity.output_rows
        if len(rows) > most:  # a span cannot be cut, so it runs again for each part of its logits
            parts = (replace(plan, output_rows=rows[first : first + most]) for first in range(0, len(rows), most))
            return torch.cat([self._step_for_every_rank(part).clone() for part in parts])
        outputs = self.step(plan)
        self.runner.decoder.group.share_gathered(outputs)
        return outputs

    def _check(self, tokens: list[int], table_rows: list[int], lengths: list[int], expected_tokens: int) -> None:
        longest = min(self.runner.capacity.cache_length, self.limits.max_seq_length)
        longest = min(longest, self.spec.cache_policy.compresses_from or longest)  # only the engine compresses
        if len(tokens) != expected_tokens:
            raise ValueError(f"input_ids has {len(tokens)} tokens, and b_seq_len calls for {expected_tokens}.")
        if not all(0 < length <= longest for length in lengths):
            raise ValueError(f"Each b_seq_len must be from 1 to {longest} (max_seq_length), not {lengths}.")
        own_rows = {row for row in table_rows if 0 <= row < self.kvargs.max_req_num}
        if not len(own_rows) == len(table_rows) == len(lengths):
            raise ValueError("b_req_idx must hold a different row from req_manager.alloc for each request.")
        if not all(0 <= token < self.spec.input_vocab_size for token in tokens):
            raise ValueError(f"input_ids must be from 0 to {self.spec.input_vocab_size - 1}.")

    def _check_cached(self, table_rows: list[int], lengths: list[int]) -> None:
        cached = [length - 1 for length in lengths]
        for row, count, is_held in zip(table_rows, cached, self.req_manager.holds(table_rows, cached), strict=True):
            if not is_held:
                raise ValueError(
                    f"Row {row} of b_req_idx does not hold the {count} earlier tokens that b_seq_len calls for. "
                    "Prefill it first, keep its slots, and add 1 to b_seq_len for each decoding step."
                )


def _whole_spans(layout: Layout, start: int, count: int, room: int) -> int:
    """`count` tokens, or fewer so as not to cut a span. One that starts here is taken whole if there is `room`."""
    if (span := layout.span_at(start)) and count < len(span) <= room:
        return len(span)
    return layout.last_cut(start + count) - start


def _integers(name: str, tensor: Tensor) -> list[int]:
    values = tensor.tolist() if hasattr(tensor, "tolist") else None
    if not isinstance(values, list) or not all(type(value) is int for value in values):
        raise ValueError(f"{name} must be a one-dimensional tensor of integers.")
    return values


def _check_sums(
    lengths: list[int], size: int | None, total: int | None, longest: int | None, starts: Tensor | None
) -> None:
    """These follow from `b_seq_len`, so each may be None. LightLLM also takes an upper bound for the longest."""
    *offsets, whole = accumulate(lengths, initial=0)
    if size is not None and size != len(lengths):
        raise ValueError(f"batch_size is {size}, and b_seq_len has {len(lengths)} requests.")
    if total is not None and total != whole:
        raise ValueError(f"total_token_num is {total}. It must be the sum of b_seq_len, {whole}, also when decoding.")
    if longest is not None and longest < max(lengths, default=0):
        raise ValueError(f"max_len_in_batch is {longest}, and b_seq_len reaches {max(lengths, default=0)}.")
    if starts is not None and _integers("b_start_loc", starts) != offsets:
        raise ValueError(f"b_start_loc must be the sum of b_seq_len before each request, {offsets}.")
