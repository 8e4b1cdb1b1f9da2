from itertools import product

import pytest
import torch

from tests.backends.ops.cpu.inputs import REFERENCE, gaps_are_intact, spaced
from tgi_backends.ops.interface import SamplingTensors

# temperature, top_k, top_p, typical_p, min_p
SETTINGS = torch.tensor(list(product([0, 0.6, 1.7], [0, 1, 20, 1e6], [1, 0.83, 1e-9], [1, 0.41], [0, 0.05])))


def sample(ops, logits, params):
    token_ids, logprobs = torch.full([len(logits)], -1, dtype=torch.int32), torch.empty(len(logits))
    ops.sample(logits, params, token_ids, logprobs)
    return token_ids, logprobs


def random_params(settings, any_sampled=True):
    return SamplingTensors(settings, torch.randint(-(2**31), 2**31, (len(settings), 2), dtype=torch.int32), any_sampled)


@pytest.mark.parametrize("vocabulary", [1, 7, 1003])
@pytest.mark.parametrize("shape", ["flat", "peaked", "tied", "masked"])
def test_filters_and_draws_are_the_references(make_ops, vocabulary, shape):
    logits, params = spaced(len(SETTINGS), vocabulary), random_params(SETTINGS)
    logits *= {"flat": 0.5, "peaked": 20}.get(shape, 3)
    if shape == "tied":
        logits.round_()
    if shape == "masked":
        logits[:, 5:] = -torch.inf
    expected_logits = logits.clone()
    expected_ids, expected_logprobs = sample(REFERENCE, expected_logits, params)
    token_ids, logprobs = sample(make_ops(torch.float32), logits, params)
    assert torch.equal(logits, expected_logits)
    assert torch.equal(token_ids, expected_ids)
    assert torch.allclose(logprobs, expected_logprobs, atol=1e-5)
    assert gaps_are_intact(logits)


def test_greedy_rows_take_the_first_best(make_ops):
    logits = torch.randn(4, 50).clamp_max(1)
    token_ids, logprobs = sample(make_ops(torch.float32), logits, random_params(SETTINGS[-4:], any_sampled=False))
    assert token_ids.tolist() == logits.argmax(1).tolist()
    assert torch.allclose(logprobs, logits.log_softmax(1).amax(1))


def test_a_tiny_temperature_is_greedy(make_ops):
    logits, settings = torch.randn(3, 50), torch.tensor([[1e-38, 0, 0.9, 0.9, 0]]).repeat(3, 1)
    best = logits.argmax(1).tolist()
    token_ids, logprobs = sample(make_ops(torch.float32), logits, random_params(settings))
    assert (token_ids.tolist(), logprobs.tolist()) == (best, [0, 0, 0])


@pytest.mark.parametrize(("place", "value"), [(3, torch.nan), (36, torch.nan), (9, torch.inf), (..., -torch.inf)])
def test_a_broken_row_gives_a_valid_id_and_a_nan(make_ops, place, value):
    logits = torch.randn(len(SETTINGS), 37)
    logits[:, place] = value
    token_ids, logprobs = sample(make_ops(torch.float32), logits, random_params(SETTINGS))
    assert ((token_ids >= 0) & (token_ids < 37)).all()
    assert logprobs.isnan().all()
