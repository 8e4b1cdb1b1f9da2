"""An exception in one request's work ends that request, and no other."""

import pytest

from tests.support.engines import collect, generate, ids, request, running_engine
from tests.support.fixtures import cases
from tgi_backends.engine.generation import Generation
from tgi_backends.engine.logits_processors import LogitsProcessors
from tgi_backends.models.runner import Runner

CASES = cases("llama3-tied")[:2]
POISON = (7, 8, 9)
# Where it strikes, and whether a call there is doing the poisoned request's work.
PLACES = {
    "forward": (Runner, "run", lambda _, plan: "7, 8, 9" in str(plan.token_ids)),
    "sampling": (
        LogitsProcessors,
        "apply",
        lambda _, __, targets: any(one.generation.request.prompt_ids[-3:] == POISON for one in targets),
    ),
    "text": (Generation, "accept", lambda generation, *_: generation.request.prompt_ids[-3:] == POISON),
}


def break_when(monkeypatch, owner, name, strikes):
    sound = getattr(owner, name)

    def broken(*arguments):
        if strikes(*arguments):
            raise MemoryError("none left")
        return sound(*arguments)

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"speculate": 3}], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_the_others_get_their_answers(monkeypatch, place, options):
    with running_engine("llama3-tied", **options) as engine:
        break_when(monkeypatch, *PLACES[place])
        engine.add(lasting := request(CASES[0]["input_ids"], 700))
        begun = engine.take([lasting.id], 120)[lasting.id]
        # The second shares a prefix that the failed step was to compute.
        bad, shared, scored, also_bad = generate(
            engine,
            request([*CASES[1]["input_ids"], *POISON], min_new_tokens=1),
            request(CASES[1]["input_ids"], 20),
            request(CASES[1]["input_ids"], 20, prompt_logprobs=True),
            request(POISON, min_new_tokens=1),
        )
        whole = ids(begun) + ids(collect(engine, [lasting])[0])
        assert (engine.failure, engine.stats().slots_in_use) == (None, 0)
    for output in (bad, also_bad):
        assert (output.finish[:2], output.finish.invalid) == (("error", "MemoryError: none left"), False)
    assert ids(shared) == ids(scored) == CASES[1]["generated_ids"]
    assert [token.id for token in scored.prompt_tokens] == CASES[1]["input_ids"]
    assert (whole[:20], len(whole)) == (CASES[0]["generated_ids"], 700)


def test_memory_that_is_short_only_for_a_crowd_fails_nobody(monkeypatch):
    with running_engine("llama3-tied") as engine:
        sizes = []
        break_when(monkeypatch, Runner, "run", lambda _, plan: sizes.append(len(plan.table_rows)) or sizes[-1] > 2)
        outputs = generate(engine, *(request(case["input_ids"], 20) for case in CASES * 2))
    assert list(map(ids, outputs)) == [case["generated_ids"] for case in CASES * 2]
    assert sum(size > 2 for size in sizes) == 1


def test_a_device_that_fails_every_step_stops_the_engine(monkeypatch):
    with running_engine("llama3-tied") as engine:
        break_when(monkeypatch, Runner, "run", lambda *_: True)
        (output,) = generate(engine, request(POISON))
        assert isinstance(engine.failure, MemoryError)
    assert output.finish.text.startswith("The engine has stopped")


def test_an_embedding_fails_alone(monkeypatch):
    case = cases("mistral-embedding")[0]
    with running_engine("mistral-embedding") as engine:
        break_when(monkeypatch, *PLACES["forward"])
        with pytest.raises(RuntimeError, match="none left"):
            engine.embed([case["input_ids"], POISON])
        (vector,) = engine.embed([case["input_ids"]])
    assert vector / (vector @ vector) ** 0.5 == pytest.approx(case["embedding"], abs=2e-3)
