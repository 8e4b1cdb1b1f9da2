"""One rank's part of a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.common.errors import LoadError
from tgi_backends.models.loading import load_runner
from tgi_backends.models.managers import MemoryManager, RequestManager
from tgi_backends.models.plan import StepPlan
from tgi_backends.options.kvargs import Kvargs


class TpPartModel:
    """Loads any supported checkpoint, by its config. Raises LoadError if the kvargs or the files are unusable."""

    accepts: ClassVar[tuple[str, ...]] = ()  # the only family, and perhaps variant, that this class loads

    def __init__(self, kvargs: Mapping[str, Any]) -> None:
        self.kvargs = Kvargs.parse(kvargs)
        checkpoint = open_checkpoint(self.kvargs)
        self.config = config = checkpoint.config
        if self.accepts != (config.family, config.variant)[: len(self.accepts)]:
            found = f"{config.family} {config.variant}".strip()
            raise LoadError(f"{checkpoint.origin} is a {found} model, not a {type(self).__name__}. Use TpPartModel.")
        checkpoint.verify_load()
        self.vocab_size = config.vocab_size
        self.adapter_ids = tuple(name for name, _ in self.kvargs.lora_adapters)
        self.mode = list(self.kvargs.mode)
        self.runner, self.limits = load_runner(checkpoint, self.kvargs)
        if not self.runner.caches:  # the model keeps its own, whose entries can be neither shared nor taken back
            self.kvargs = replace(self.kvargs, prefix_caching=False, speculate=0)
        buffers = [cache.data for cache in self.runner.caches]
        self.mem_manager = MemoryManager(self.limits.slots, buffers, self.runner.slot_table.device)
        self.req_manager = RequestManager(self.runner.slot_table[:-1], self.mem_manager)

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

        The sums and offsets follow from `b_seq_len` and are not read.
        """
        tokens, table_rows, lengths = input_ids.tolist(), b_req_idx.tolist(), b_seq_len.tolist()
        counts = lengths if is_prefill else [1] * len(lengths)
        self._check(tokens, table_rows, lengths, sum(counts))
        allocated = self.mem_manager.alloc(len(tokens))
        if allocated is None:
            raise ValueError(
                f"{len(tokens)} KV slots are needed and {self.mem_manager.can_use_mem_size} are free. "
                "Free finished requests or raise max_total_token_num."
            )
        slots, every_row = allocated.tolist(), is_prefill and self.kvargs.return_all_prompt_logprobs
        capacity, plan, results, done = self.runner.capacity, StepPlan(), [], 0
        for table_row, length, left in zip(table_rows, lengths, counts, strict=True):
            while left:
                output_room = capacity.output_rows - len(plan.output_rows)
                count = min(left, capacity.step_rows - len(plan.token_ids), output_room if every_row else left)
                if not count or not output_room:
                    results.append(self._run(plan).to(torch.float32, copy=True))
                    plan = StepPlan()
                    continue
                rows = slice(done, done + count)
                outputs = count if every_row else int(count == left)
                plan.add(table_row, tokens[rows], length - left, slots[rows], length, outputs)
                done, left = done + count, left - count
        return torch.cat([*results, self._run(plan).float()])

    def _run(self, plan: StepPlan) -> Tensor:
        outputs = self.runner.run(plan)
        self.runner.decoder.group.share_gathered(outputs)
        return outputs

    def _check(self, tokens: list[int], table_rows: list[int], lengths: list[int], expected_tokens: int) -> None:
        longest = self.runner.capacity.entries
        if self.config.beacon:
            longest = min(longest, self.config.beacon.window)  # only the engine compresses
        if len(tokens) != expected_tokens:
            raise ValueError(f"input_ids has {len(tokens)} tokens, and b_seq_len calls for {expected_tokens}.")
        if not all(0 < length <= longest for length in lengths):
            raise ValueError(f"Each b_seq_len must be from 1 to {longest} (max_seq_length), not {lengths}.")
        if len(table_rows) != len(lengths) or not all(0 <= row < self.kvargs.max_req_num for row in table_rows):
            raise ValueError("b_req_idx must hold one row from req_manager.alloc for each request.")
        if not all(0 <= token < self.vocab_size for token in tokens):
            raise ValueError(f"input_ids must be from 0 to {self.vocab_size - 1}.")
