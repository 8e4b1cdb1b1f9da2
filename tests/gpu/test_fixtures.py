"""The fixtures through the engine on the Triton kernels. The interpreter does a small part of this."""

from statistics import mean

import pytest

pytest.importorskip("triton")

from tests.gpu.settings import ON_GPU, TRITON
from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import FIXTURES, TOLERANCE, cases

NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
# Three times the most that rounding alone costs any fixture, measured with the reference ops in that type: in the mean
# logprob, in one logprob, and in one component of an embedding. A real mistake costs over 2, or 0.05 in an embedding.
ROUNDING = {"float16": (0.012, 0.05, 0.002), "bfloat16": (0.125, 0.37, 0.016)}
# Rounding may also change which expert runs. In bfloat16 that costs transformers up to 0.46, in 2 tokens of 80.
ANOTHER_EXPERT, MOST_REROUTED = 2 * 0.46, 4


def chosen_cases(name):
    if name.startswith("gguf"):
        pytest.importorskip("gguf")
    if ON_GPU:
        return cases(name)
    case = cases(name)[0]
    return [case | {key: case[key][:3] for key in ("generated_ids", "logprobs") if key in case}]


def answer(engine, chosen, **options):
    return generate(engine, *(request(case["input_ids"], len(case["generated_ids"]), **options) for case in chosen))


def check_embeddings(engine, chosen, tolerance):
    for case, state in zip(chosen, engine.embed([case["input_ids"] for case in chosen]), strict=True):
        assert state / (state**2).sum() ** 0.5 == pytest.approx(case["embedding"], abs=tolerance)


def check_exactly(engine, chosen):
    for case, output in zip(chosen, answer(engine, chosen), strict=True):
        assert ids(output) == case["generated_ids"]
        assert logprobs(output) == pytest.approx(case["logprobs"], abs=TOLERANCE)


def logprob_errors(case, output):
    """Of the expected tokens, until a near tie sends the output another way."""
    assert output.finish.reason == "length", output.finish.text
    for token, expected, logprob in zip(output.tokens, case["generated_ids"], case["logprobs"], strict=True):
        top = {other.id: other.logprob for other in token.top}
        yield max(abs(top.get(expected, -float("inf")) - logprob), abs(token.logprob - logprob))
        if token.id != expected:
            break


@pytest.mark.parametrize("name", NAMES if ON_GPU else ["llama3-tied", "mistral-embedding"])
def test_in_float32(name):
    chosen = chosen_cases(name)
    with running_engine(name, **TRITON) as engine:
        check_embeddings(engine, chosen, TOLERANCE) if "embedding" in name else check_exactly(engine, chosen)


# The interpreter has no arithmetic in bfloat16.
@pytest.mark.parametrize("dtype", list(ROUNDING) if ON_GPU else ["float16"])
@pytest.mark.parametrize("name", NAMES if ON_GPU else ["llama3-tied"])
def test_in_16_bits(name, dtype):
    chosen, (in_the_mean, at_worst, in_embeddings) = chosen_cases(name), ROUNDING[dtype]
    with running_engine(name, **TRITON | {"data_type": dtype}) as engine:
        if "embedding" in name:
            check_embeddings(engine, chosen, in_embeddings)
            return
        outputs = answer(engine, chosen, top_n_tokens=5)
    errors = [error for pair in zip(chosen, outputs, strict=True) for error in logprob_errors(*pair)]
    assert mean(errors) < in_the_mean
    assert sum(error >= at_worst for error in errors) <= (MOST_REROUTED if "moe" in name else 0)
    assert max(errors) < ANOTHER_EXPERT
