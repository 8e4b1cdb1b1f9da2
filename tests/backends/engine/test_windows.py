"""Layers that keep only their window: against transformers, in the prefix cache, and in the plan of memory."""

import math
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.checkpoints.folders import kvargs, load
from tests.backends.models.test_tppart import forward
from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import TOLERANCE
from tests.support.ranks import rank_processes
from tests.support.specs import LLAMA_8B
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.scheduler import Budget, Scheduler
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.windows import WindowPool
from tgi_backends.models import TpPartModel, loading
from tgi_backends.planning.memory import fit_cache, rank_memory
from tgi_backends.planning.windows import WindowSplit

WINDOW, NEW = 9, 24
SMALL = {"max_step_tokens": 16, "max_req_num": 3}  # which leaves 70 window slots
SYSTEM = random_prompt(75)
PROMPTS = [SYSTEM + random_prompt(5, 1), SYSTEM + random_prompt(30, 2), [5, 6, 7, 8] * 25, random_prompt(4, 3)]


@pytest.fixture(scope="module", params=["mistral", "gemma2"])
def model(request, tmp_path_factory):
    """A model's folder, transformers' model, and its answers to the prompts."""
    folder = tmp_path_factory.mktemp("model")
    reference = make_model(folder, request.param, sliding_window=WINDOW, tie_word_embeddings=False)
    return folder, reference, [greedy(reference, prompt, NEW) for prompt in PROMPTS]


def assert_answers(outputs, expected):
    for output, (tokens, expected_logprobs) in zip(outputs, expected, strict=True):
        assert ids(output) == tokens
        assert logprobs(output) == pytest.approx(expected_logprobs, abs=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [{}, {"speculate": 3}, {"prefix_caching": False}, {"kernels": "reference", "overlap": True, "cuda_graphs": [4]}],
    ids=str,
)
def test_sequences_longer_than_the_window_pool(model, options):
    folder, _, expected = model
    with running_engine(folder, **SMALL, **options) as engine:
        assert len(engine._model.runner.caches[0].data) < len(SYSTEM)
        assert_answers(generate(engine, *(request(prompt, NEW) for prompt in PROMPTS)), expected)
        assert engine.stats().slots_in_use == 0


def test_preemption_when_window_slots_run_out(model, monkeypatch):
    folder, reference, _ = model
    monkeypatch.setattr(WindowSplit, "window_slots", lambda *_: 33)
    prompts = [random_prompt(2, seed) for seed in range(4)]
    monkeypatch.setattr("tgi_backends.engine.queues._HEADROOM", 0)
    with running_engine(folder, max_step_tokens=16) as engine:
        outputs = generate(engine, *(request(prompt, NEW) for prompt in prompts))
        assert engine.stats().preemptions
    assert_answers(outputs, [greedy(reference, prompt, NEW) for prompt in prompts])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma2"], indirect=True)
def test_shards(model):
    folder, _, expected = model
    with rank_processes(2) as answers:
        found = answers(folder, PROMPTS, NEW, 2, **SMALL)
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]


def test_a_repeat_a_system_prompt_and_a_next_turn_hit(model):
    folder, reference, expected = model
    turn = PROMPTS[1] + expected[1][0] + [3, 4]
    with running_engine(folder, **SMALL) as engine:
        outputs = [generate(engine, request(prompt, NEW))[0] for prompt in (PROMPTS[0], *PROMPTS[:2], turn)]
    assert [output.prefill.cached_tokens for output in outputs] == [0, len(PROMPTS[0]) - 1, len(SYSTEM), len(turn) - 3]
    assert_answers(outputs, [expected[0], *expected[:2], greedy(reference, turn, NEW)])


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_a_nan_in_freed_slots_harms_nobody(model, tmp_path, kernels):
    folder, _, expected = model
    for path in folder.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    weights = load_file(folder / "model.safetensors")
    bad = min(set(range(500)).difference(*PROMPTS, *(tokens for tokens, _ in expected)))
    weights["model.embed_tokens.weight"][bad] = math.inf
    save_file(weights, tmp_path / "model.safetensors")
    prompts = [PROMPTS[3], [*SYSTEM, *[bad] * 80], *PROMPTS[:2]]
    with running_engine(tmp_path, kernels=kernels, **SMALL) as engine:
        first, failed, *others = generate(engine, *(request(prompt, NEW) for prompt in prompts))
    assert failed.finish.reason == "error"
    assert_answers([*others, first], [*expected[:2], expected[3]])


def test_a_caller_of_forward_gets_every_slot_in_every_layer(model):
    folder, _, expected = model
    given = {"weight_dir": folder, "max_total_token_num": 200, "data_type": "float32", "device": "cpu", **SMALL}
    ours, prompt = TpPartModel(given), torch.tensor(PROMPTS[1])
    assert [len(layer) for layer in ours.mem_manager.kv_buffer] == [200, 200]
    assert forward(ours, prompt, ours.req_manager.alloc(1), [len(prompt)], True).argmax() == expected[1][0][0]
    with pytest.raises(ValueError, match="frees_windows"):
        forward(TpPartModel(given, frees_windows=True), prompt, torch.tensor([0]), [len(prompt)], True)


def test_the_same_memory_holds_a_longer_sequence(model, monkeypatch):
    folder, _, expected = model
    checkpoint, parsed = load(folder), kvargs(folder, data_type="float32", max_seq_length=None, **SMALL)
    rank = rank_memory(checkpoint, parsed, 0)
    monkeypatch.setattr(loading, "available_memory", lambda: rank.weights + rank.working + 100 * rank.per_slot)
    with running_engine(folder, max_total_token_num=None, max_seq_length=150, **SMALL) as engine:
        assert sum(cache.data[:-1].nbytes for cache in engine._model.runner.caches) <= 100 * rank.per_slot
        assert_answers(generate(engine, request(PROMPTS[1], NEW)), expected[1:2])
    assert (
        fit_cache(checkpoint, parsed, 100, frees_windows=False).slots == 100 < fit_cache(checkpoint, parsed, 100).slots
    )


def test_a_draft_model_fits_beside_the_windows(model):
    """Its cache has all of the slots that the windows make room for."""
    folder = model[0]
    checkpoint = load(folder)
    parsed = kvargs(folder, draft_model=str(folder), draft_quantize="none", max_seq_length=None, **SMALL)
    limits = fit_cache(checkpoint, parsed, 1000)
    layers = [limits.window_slots if layer.cache.window else limits.slots for layer in checkpoint.spec.layers]
    assert limits.slots > 1000
    assert sum(layers) + len(layers) * limits.slots <= 2 * len(layers) * 1000


def test_any_split_fits_its_room_and_lets_a_sequence_run():
    rng = random.Random(0)
    for _ in range(2000):
        window, step, room = rng.randint(1, 4096), rng.randint(1, 8192), rng.randint(16, 10 ** rng.randint(2, 6))
        windowed, full, longest = rng.randint(1, 50), rng.choice([0, 1, 10, 50]), window + rng.randint(1, 10**5)
        split = WindowSplit(window, windowed, full, longest, window + step, 2 * rng.randint(1, 512) * window + step)
        assert room <= split.usual_slots(room) <= split.most_slots(room)
        for slots in (split.usual_slots(room), split.most_slots(room), rng.randint(1, split.most_slots(room))):
            window_slots = split.window_slots(room, slots)
            assert not window_slots or window + step <= window_slots < slots
            assert slots * full + (window_slots or slots) * windowed <= room * (windowed + full)


class Cache:
    """Runs prompts through a scheduler, and tells how much of each was a hit."""

    def __init__(self):
        self.scheduler = Scheduler(SlotPool(900, True, WindowPool(60, 4, 8)), Budget(8, 8, 4), Pacer(LLAMA_8B, 1, [8]))

    def hit(self, tokens):
        self.scheduler.add(sequence := Sequence(0, list(tokens), len(tokens), 999))
        while not sequence.in_flight:
            self.scheduler.schedule()
        self.scheduler.remove(sequence)
        return sequence.cached_tokens


def test_a_long_prompt_does_not_flush_the_end_of_another():
    cache = Cache()
    assert [cache.hit(range(100)), cache.hit(range(200, 600)), cache.hit(range(110))] == [0, 0, 100]


def test_a_prefix_whose_window_is_gone_misses_once():
    cache = Cache()
    cache.hit(range(200))
    assert [cache.hit([*range(50), token, token]) for token in (-1, -2)] == [0, 50]


def test_chunked_layers_keep_only_a_chunk(tmp_path):
    config = {
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
    }
    reference = make_model(tmp_path, "llama4_text", **config)
    with running_engine(tmp_path, kernels="reference", **SMALL) as engine:
        assert len(engine._model.runner.caches[0].data) < len(SYSTEM)
        outputs = generate(engine, *(request(prompt, 12) for prompt in PROMPTS[:2]))
    assert_answers(outputs, [greedy(reference, prompt, 12) for prompt in PROMPTS[:2]])
