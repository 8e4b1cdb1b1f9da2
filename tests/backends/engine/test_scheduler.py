"""The scheduler, the pool and the prefix cache under random operations, against a model of the KV cache."""

import random
from collections import Counter
from dataclasses import replace
from itertools import takewhile

import pytest
import torch

from tests.support.specs import LLAMA_8B
from tgi_backends.engine import waiting
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.scheduler import Budget, Scheduler
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.windows import WindowPool
from tgi_backends.models.layout import VISIBLE, EncodedImage, lay_out
from tgi_backends.models.plan import LAST_SAMPLED, StepPlan
from tgi_backends.specs.cache import CompressionRate, peak_cache_length
from tgi_backends.specs.model import EncoderSpec
from tgi_backends.specs.vision import VisionSpec

WINDOW = 8
IMAGE, IMAGE_ROWS = 9, 4
LAYOUTS = {
    "encoder": replace(LLAMA_8B, encoder=EncoderSpec(LLAMA_8B.layers, start_token=0)),
    **{
        mask: replace(LLAMA_8B, vision=VisionSpec("", IMAGE, "", mask=mask, rows=IMAGE_ROWS))
        for mask in ("causal", "image", "prompt", "last images")
    },
}


def nodes(node):
    for child in node.children.values():
        yield child
        yield from nodes(child)


def assert_every_slot_has_one_owner(pool, sequences):
    tree = list(nodes(pool.cache.root))
    cached = [slot for node in tree for slot in node.slots]
    own = [slot for one in sequences for slot in one.duplicates + one.slots[one.shared :]]
    assert pool.free + len(cached) + len(own) == pool.size
    assert sorted(cached + own + pool._returned) == list(range(pool._never_used))
    assert pool.cache.size == len(cached)
    holds = Counter(node for one in sequences for node in path(one.node))
    assert [node.ref_count for node in tree] == [holds[node] for node in tree]
    assert pool.cache.evictable_size == sum(len(node.slots) for node in tree if not node.ref_count)
    if windows := pool.windows:
        held = Counter(slot for one in sequences for slot in one.window_slots)
        assert sorted([*held, *windows._free, *windows._ends, *windows._middles]) == list(range(windows.size))
        assert windows._holders == [held[slot] for slot in range(windows.size)]
        assert windows._slot_of == {window_slot: slot for slot, window_slot in windows._by_slot.items()}
        assert set(windows._by_slot) <= {*cached, *own}


def path(node):
    return [node, *path(node.parent)] if node and node.parent else []


def sent(plan):
    """All that the other ranks need of a plan, in a form that compares."""
    tables = [(row, table.tolist()) for row, table in plan.tables]
    return replace(plan, tables=tables, features=[], memory=plan.memory and sent(plan.memory))


def entries_of(sequence, tokens):
    """For each position, all that its keys and values depend on: the inputs up to the last that it sees."""
    inputs, ends = tokens[:], range(1, len(tokens) + 1)
    if layout := sequence.layout:
        ends = layout.rows(0, len(tokens))[:, VISIBLE][:, 1].tolist()
        for first, features in layout.features_within(0, len(tokens)):
            inputs[first : first + len(features)] = map(str, features.flatten().tolist())
        if layout.is_encoded:
            inputs[: layout.memory] = [("encoded", token) for token in inputs[: layout.memory]]
    assert max(ends) <= len(tokens), "a token sees one that comes in a later step"
    return [(sequence.cache_scope, *inputs[:end]) for end in ends]


class Device:
    """Remembers what each slot was computed from, and checks that every row reads the entries of its own sequence."""

    def __init__(self, sliding=None):
        self.table, self.contents, self.last_sampled = {}, {}, {}
        self.sliding, self.window_table, self.window_contents = sliding, {}, {}

    def read(self, row, length):
        return [self.contents[self.table[row, position]] for position in range(length)]

    def run(self, plan, works, truth):
        """`truth` has each sequence's tokens, with those that the host has not read."""
        assert sent(StepPlan.decode(plan.encode())) == sent(plan)
        for row, slots in plan.prefixes:
            self.table.update({(row, position): slot for position, slot in enumerate(slots)})
        for row, compressed, _, slots in plan.compressions:
            window = tuple(self.read(row, compressed + WINDOW)[compressed:])
            for place, slot in enumerate(slots):
                self.table[row, compressed + place], self.contents[slot] = slot, (place, window)
        memory = plan.memory or StepPlan()
        assert len({*plan.slots, *memory.slots}) == len(plan.slots) + len(memory.slots)
        for part in (memory, plan):
            self.table.update(zip(zip(part.owners, part.positions, strict=True), part.slots, strict=True))
            assert_rows(part, works, is_memory=part is memory)
        histories = []
        for sequence, start, tokens, position, _, _ in works:
            row = sequence.table_row
            tokens = [self.last_sampled[row] if token == LAST_SAMPLED else token for token in tokens]
            known = truth[sequence][start : start + len(tokens)]
            assert known and tokens[: len(known)] == known
            assert not sequence.layout or all(start not in span[1:] for span in sequence.layout.spans)
            histories.append(entries_of(sequence, truth[sequence][:start] + tokens))
            for offset, entry in enumerate(histories[-1][start:]):
                self.contents[self.table[row, position + offset]] = entry
        for work, entries in zip(works, histories, strict=True):
            rate = work.sequence.compression
            done = work.start // WINDOW * WINDOW if rate else 0
            windows = [tuple(entries[first : first + WINDOW]) for first in range(0, done, WINDOW)]
            expected = [(place, window) for window in windows for place in range(rate.kept)] + entries[done:]
            assert self.read(work.sequence.table_row, work.position + len(work.tokens)) == expected
        if self.sliding:
            self.run_windowed_layer(plan, works, histories)

    def run_windowed_layer(self, plan, works, histories):
        for row, start, slots in plan.window_prefixes:
            self.window_table.update({(row, position): slot for position, slot in enumerate(slots, start)})
        self.window_table.update(zip(zip(plan.owners, plan.positions, strict=True), plan.window_slots, strict=True))
        new = [entry for work, entries in zip(works, histories, strict=True) for entry in entries[work.start :]]
        self.window_contents.update(zip(plan.window_slots, new, strict=True))
        for work, entries in zip(works, histories, strict=True):
            for position in range(max(work.start - self.sliding + 1, 0), len(entries)):
                assert self.window_contents[self.window_table[work.sequence.table_row, position]] == entries[position]


def assert_rows(plan, works, is_memory):
    """Each row of a pass has its token, or else its row of an image."""
    expected = []
    for sequence, start, tokens, *_ in works:
        runs = sequence.layout.features if sequence.layout else ()
        images = {first + offset: [value] for first, run in runs for offset, value in enumerate(run.flatten().tolist())}
        expected += [images.get(at, one) for at, one in enumerate(tokens, start) if (at < sequence.memory) == is_memory]
    rows = plan.token_ids[:]
    for row, features in plan.features:
        assert max(rows[row : row + len(features)]) < 0
        rows[row : row + len(features)] = features.tolist()
    assert rows == expected


def random_layout(rng, spec, prompt):
    """Few enough images and places that prompts share them, and some with none."""
    images = [] if spec.encoder else rng.choices(range(2), k=rng.choice([0, 1, 1, 2]))
    for place in sorted(rng.choices([0, 3, len(prompt)], k=len(images)), reverse=True):
        prompt = [*prompt[:place], *[IMAGE] * (1 if spec.vision.is_memory else IMAGE_ROWS), *prompt[place:]]
    features = torch.arange(2 * IMAGE_ROWS).view(2, IMAGE_ROWS, 1)
    return lay_out(spec, prompt, [EncodedImage(bytes([image]), features[image]) for image in images])


def random_sequence(rng, key, compresses, pool, spec=None):
    """Prompts often share a start. Some come with output, as after a restart, and some need the whole pool."""
    prompt = [0] * rng.randrange(12) + rng.choices(range(3), k=rng.randint(1, 12))
    if layout := spec and random_layout(rng, spec, prompt := prompt[: rng.choice([1, 4, 12])]):
        prompt = layout.tokens
    tokens = prompt + rng.choices(range(3), k=rng.choice([0, 0, 0, 1, 5]))
    sequence = Sequence(key, tokens, len(prompt), len(tokens) + rng.randint(1, 16), cache_scope=rng.random() < 0.2)
    sequence.compression = CompressionRate(WINDOW, WINDOW // rng.choice([2, 4])) if compresses else None
    while peak_cache_length(sequence.max_length - 1, sequence.compression) > pool.size:
        sequence.max_length -= 1
    sequence.layout = layout
    sequence.priority = rng.choice([0, 0, 0, -1, 1])
    sequence.scores_prompt = rng.random() < 0.2
    return sequence


@pytest.mark.parametrize(
    ("seed", "layout"),
    [*((seed, None) for seed in range(110)), *((seed, layout) for layout in LAYOUTS for seed in range(54, 66))],
)
def test_random_traffic_loses_no_slot_and_starves_nobody(monkeypatch, seed, layout):
    rng, spec = random.Random(seed), LAYOUTS.get(layout)
    monkeypatch.setattr(waiting, "PATIENCE", rng.choice([2, 32]))
    sliding = rng.choice([1, 3, 7]) if seed >= 60 and layout not in ("encoder", "last images") else None
    compresses, overlaps = seed % 5 == 0 and not (sliding or layout), seed % 2
    size, rows = rng.choice([28, 40, 70, 2000]), rng.choice([1, 3, 8, 32])
    budget = Budget(rows, outputs=min(rows, 6), sequences=min(rows, 5))
    if spec:
        rows = max(rows, spec.longest_span(12 + 2 * IMAGE_ROWS) + budget.outputs)
        budget = replace(budget, tokens=rows)
    windows = sliding and WindowPool(sliding + rows + rng.choice([0, 5, 25, 25, 1100]), sliding, rows)
    pool = SlotPool(size, not compresses and seed % 7 > 0, windows)
    scheduler = Scheduler(pool, budget, Pacer(LLAMA_8B, 1, [rng.choice([2, 32])]))
    device, live, unread, finished = Device(sliding), {}, [], 0
    for step in range(8000):
        if step < 200 and rng.random() < 0.25:
            sequence = random_sequence(rng, step, compresses, pool, spec)
            scheduler.add(sequence)
            live[sequence] = sequence.tokens[:]
        if live and step < 200 and rng.random() < 0.05:
            scheduler.remove(sequence := rng.choice(list(live)))
            del live[sequence]
        for sequence in live:
            sequence.paused = step < 200 and rng.random() < 0.05

        plan, works = scheduler.schedule()
        assert sum(len(work.tokens) for work in works) <= budget.tokens
        assert len(plan.output_rows) <= budget.outputs
        assert len({one.table_row for one in scheduler.running}) == len(scheduler.running) <= budget.sequences
        assert Counter([*scheduler.running, *scheduler.waiting]) == Counter(list(live))
        assert scheduler.running == sorted(scheduler.running, key=lambda one: one.rank)
        device.run(plan, works, live)
        drawn = []
        for sequence, start, tokens, position, _, sampled in works:
            kept = sequence.compression.kept if compresses else WINDOW
            assert position == start // WINDOW * kept + start % WINDOW
            assert sequence.cache_length <= peak_cache_length(sequence.computed, sequence.compression)
            if sampled:
                assert start + len(tokens) - sampled + 1 == len(live[sequence])  # no token is drawn twice
                new = [*tokens[len(tokens) - sampled + 1 :][: rng.randrange(sampled)], rng.randrange(3)]
                live[sequence] += new
                device.last_sampled[sequence.table_row] = new[-1]
                assert len(live[sequence]) <= sequence.max_length
                drawn.append((sequence, new, sampled))
        # With overlap, the host reads a step's tokens only after it has planned the next.
        read, unread = (unread, drawn) if overlaps and rng.random() < 0.9 else (unread + drawn, [])
        for sequence, new, sampled in read:
            if sequence in live:
                sequence.tokens += new
                sequence.in_flight -= 1
                scheduler.retract(sequence, sampled - len(new))
                sequence.draft = [] if overlaps else rng.choices(range(3), k=rng.choice([0, 0, 1, 3]))
                if len(sequence.tokens) == sequence.max_length or rng.random() < 0.02:
                    scheduler.remove(sequence)
                    del live[sequence]
                    finished += 1
        assert_every_slot_has_one_owner(pool, scheduler.running)
        if step > 200 and not live:
            break
    assert not live
    assert finished > 20
    assert pool.available == size
    assert not windows or windows.available == windows.size


@pytest.mark.parametrize("seed", range(20))
def test_the_pool_reuses_the_longest_prefix_that_is_still_there(seed):
    """The reference is a table from each prefix to its slot, which forgets a slot when the pool hands it out again."""
    rng = random.Random(seed)
    pool = SlotPool(rng.choice([12, 50, 1100]), shares_prefixes=True)
    held, slot_of, hits = [], {}, 0

    def prefixes(sequence):
        return [(sequence.cache_scope, *sequence.tokens[:end]) for end in range(1, len(sequence.tokens) + 1)]

    for step in range(600):
        action = rng.choice(["attach", "grow", "grow", "publish", "release"]) if held else "attach"
        if action == "attach":
            tokens = rng.choices(range(2), [3, 1], k=rng.randint(1, 12))
            sequence, reusable = (
                Sequence(step, tokens, len(tokens), 99, cache_scope=rng.random() < 0.2),
                rng.randrange(16),
            )
            pool.attach(sequence, reusable)
            assert sequence.slots == [
                slot_of[key] for key in takewhile(slot_of.__contains__, prefixes(sequence)[:reusable])
            ]
            hits += sequence.shared
            held.append(sequence)
        elif action == "grow":
            sequence = rng.choice(held)
            wanted, had = rng.randint(sequence.computed, len(sequence.tokens)), len(sequence.slots)
            busy = {slot for one in held for slot in one.slots}
            busy |= {slot_of[key] for one in held for key in prefixes(one)[: one.shared]}
            assert pool.grow(sequence, wanted) == (wanted - had <= pool.size - len(busy))
            taken = sequence.slots[had:]
            assert busy.isdisjoint(taken)
            slot_of = {key: slot for key, slot in slot_of.items() if slot not in taken}
            sequence.computed = wanted if wanted <= len(sequence.slots) else sequence.computed
        else:
            sequence = rng.choice(held)
            slot_of = dict(zip(prefixes(sequence)[: sequence.computed], sequence.slots, strict=False)) | slot_of
            getattr(pool, action)(sequence)
            if action == "release":
                held.remove(sequence)
        assert_every_slot_has_one_owner(pool, held)
        assert pool.cache.size == len(slot_of)
    assert hits > 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pool = SlotPool(12, shares_prefixes=True)

    def serve(tokens):
        sequence = Sequence(0, tokens, len(tokens), 99)
        pool.attach(sequence, len(tokens))
        hit = sequence.shared
        assert pool.grow(sequence, len(tokens))
        sequence.computed = len(tokens)
        pool.release(sequence)
        return hit

    first, second = [1] * 5, [2] * 5
    assert [serve(first), serve(second), serve(first), serve([3] * 4)] == [0, 0, 5, 0]
    assert [serve(first), serve(second)] == [5, 3]


def test_the_pacer_learns_from_an_encoders_input():
    """Or it would keep its first allowance, and every step would encode one prompt."""
    scheduler = Scheduler(SlotPool(100, shares_prefixes=True), Budget(64, 8, 4), Pacer(LLAMA_8B, 1, [8]))
    layout = lay_out(LAYOUTS["encoder"], range(40))
    scheduler.add(Sequence(0, layout.tokens, 41, 50, layout=layout))
    assert len(scheduler.schedule()[0].memory.token_ids) == 40
    assert scheduler.prompt_cost >= 39


def test_scoring_a_cached_prompt_that_fills_most_of_the_pool_ends():
    scheduler = Scheduler(SlotPool(100, shares_prefixes=True), Budget(8, 8, 4), Pacer(LLAMA_8B, 1, [8]))
    for scores_prompt in (False, True, True):
        sequence = Sequence(0, list(range(70)), 70, 71, scores_prompt=scores_prompt)
        scheduler.add(sequence)
        rows = sum(len(scheduler.schedule()[0].token_ids) for _ in range(100))
        assert (rows, sequence.in_flight) == (70, 1)
        scheduler.remove(sequence)
