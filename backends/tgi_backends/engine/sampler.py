"""From a step's logits to its tokens, all rows at once and on the device."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tgi_backends.engine.generation import Generation, SampledToken, TopTokens
from tgi_backends.engine.logits_processors import LogitsProcessors, Target
from tgi_backends.engine.logprobs import Logprobs
from tgi_backends.engine.scheduler import Work
from tgi_backends.models.plan import SamplingBatch, StepPlan
from tgi_backends.models.runner import Runner
from tgi_backends.models.sampling import GREEDY, kernel_settings
from tgi_backends.models.transfer import Download


class SampledTokens:
    """A step's results, which may still be on their way to the host."""

    def __init__(self, download: Download, top_rows: list[int]) -> None:
        self._download = download
        self._top_rows = top_rows

    def __iter__(self) -> Iterator[SampledToken]:
        token_ids, logprobs, *top = self._download.wait()
        ranked: list[TopTokens] = [[]] * len(token_ids)
        for row, top_ids, top_logprobs in zip(self._top_rows, *top, strict=True) if top else ():
            ranked[row] = list(zip(top_ids, top_logprobs, strict=True))
        return zip(token_ids, logprobs, ranked, strict=True)


class _Needs(NamedTuple):
    """What the requests of a step want done with its rows of logits."""

    works: list[Work]
    batch: SamplingBatch
    processed: list[Target]  # rows for the logits processors
    scored: list[tuple[int, int]]  # for a prompt's logprobs: (row, the prompt's next token)
    top_rows: list[int]  # rows whose top tokens are wanted
    top_n: int


class Sampler:
    def __init__(self, runner: Runner, processors: LogitsProcessors, feeds_back: bool) -> None:
        """With `feeds_back`, sampled tokens also stay on the device, as the next step's input."""
        self._runner = runner
        self._logits_processors = processors
        self._feeds_back = feeds_back
        self._logprobs = Logprobs(runner)
        self._prepared: _Needs | None = None
        # By table row, so that a step only has to index them. Logits that nobody samples from use the spare row.
        self._spare_row = runner.capacity.sequences
        self._owners: list[Generation | None] = [None] * self._spare_row
        self._settings = np.full((self._spare_row + 1, len(GREEDY)), GREEDY, np.float32)
        self._seeds = np.zeros(self._spare_row + 1, np.uint64)

    def prepare(self, plan: StepPlan, works: list[Work], generations: Mapping[Hashable, Generation]) -> None:
        """Before the plan runs: let its CUDA graph sample too, unless a logits processor must come in between."""
        if self._runner.buckets and generations:
            self._prepared = needs = self._collect_needs(works, generations)
            plan.sampling = None if needs.processed else needs.batch

    def sample(self, rows: int, works: list[Work], generations: Mapping[Hashable, Generation]) -> SampledTokens:
        """From the first `rows` of the step's logits. Processors skip a request that has ended since `prepare`."""
        runner, needs = self._runner, self._prepared
        if needs is None or needs.works is not works:
            needs = self._collect_needs(works, generations)
        logits, (token_ids, logprobs) = runner.outputs(rows), runner.sampler.results(rows)
        if processed := [
            one for one in needs.processed if generations.get(one.generation.sequence.id) is one.generation
        ]:
            self._logits_processors.apply(logits, processed)
        if not needs.batch.done:
            runner.sampler.run(needs.batch)
        if needs.scored:
            self._logprobs.score(logits, needs.scored, logprobs)
        top = self._logprobs.top(logits, needs.top_rows, needs.top_n) if needs.top_rows else ()
        return SampledTokens(runner.downloads.start([token_ids, logprobs, *top]), needs.top_rows)

    def _collect_needs(self, works: list[Work], generations: Mapping[Hashable, Generation]) -> _Needs:
        table_rows: list[int] = []
        lengths: list[int] = []  # of each row's sequence, before the token that is sampled from the row
        processed: list[Target] = []
        scored: list[tuple[int, int]] = []
        top_rows: list[int] = []
        top_n, any_sampled, owners = 0, False, self._owners
        for sequence, start, tokens, _, scored_rows, sampled_rows in works:
            generation, table_row = generations.get(sequence.id), sequence.table_row
            first, count, length = len(lengths), scored_rows + sampled_rows, start + len(tokens)
            if generation is None or generation.sequence is not sequence or table_row is None:  # it has just ended
                table_rows += [self._spare_row] * count
                lengths += [0] * count
                continue
            if owners[table_row] is not generation:
                self._assign_row(table_row, generation)
            if sampled_rows == count == 1:
                table_rows.append(table_row)
                lengths.append(length)
            else:
                table_rows += [self._spare_row] * scored_rows + [table_row] * sampled_rows
                lengths += range(length + 1 - count, length + 1)
                scored += enumerate(sequence.tokens[start + 1 : start + 1 + scored_rows], first)
            if generation.samples:
                any_sampled = True
            if generation.processors:
                for drafted, row in enumerate(range(first + scored_rows, first + count)):
                    processed.append(Target(row, generation, lengths[row], table_row, tokens[1 : 1 + drafted]))
            if generation.params.top_n_tokens:
                top_rows += range(first, first + count)
                top_n = max(top_n, generation.params.top_n_tokens)

        batch = SamplingBatch(len(lengths), table_rows if self._feeds_back else None)
        if any_sampled:
            at = np.array(table_rows, np.intp)
            batch.settings = self._settings[at]
            batch.noise_keys = noise_keys(self._seeds[at], lengths)
        return _Needs(works, batch, processed, scored, top_rows, top_n)

    def _assign_row(self, table_row: int, generation: Generation) -> None:
        self._owners[table_row] = generation
        self._settings[table_row] = kernel_settings(generation.params)
        self._seeds[table_row] = generation.seed


def noise_keys(seeds: np.ndarray, lengths: list[int]) -> np.ndarray:
    """The draws for a token depend on nothing but the seed and its position."""
    return _mix(_mix(seeds) + np.array(lengths, np.uint64))


def _mix(bits: np.ndarray) -> np.ndarray:
    """A bijection of 64-bit words in which each input bit flips half of the output's (SplitMix64's)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
