import pytest
import torch

from tgi_backends.ops.interface import SamplingTensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities under the interpreter

# temperature, top_k, top_p, typical_p, min_p
SETTINGS = [
    [0, 0, 1, 1, 0],
    [0, 3, 0.5, 0.5, 0.5],
    [1, 0, 1, 1, 0],
    [0.7, 1, 1, 1, 0],
    [2, 50, 1, 1, 0],
    [1, 10**9, 1, 1, 0],
    [1, 0, 0.9, 1, 0],
    [1, 0, 1e-6, 1, 0],
    [1, 0, 1, 0.6, 0],
    [1, 0, 1, 1e-6, 0],
    [1.3, 0, 1, 1, 0.05],
    [1, 0, 1, 1, 1],
    [1.5, 200, 0.95, 0.8, 0.001],
    [2e-38, 5, 0.9, 0.9, 0],
]


def sample(ops, logits, settings, any_sampled=True):
    count = len(logits)
    keys = torch.randint(-(2**31), 2**31, (count, 2), dtype=torch.int32, generator=torch.Generator().manual_seed(1))
    params = SamplingTensors(
        torch.tensor(settings, dtype=torch.float32, device=ops.device), keys.to(ops.device), any_sampled
    )
    scores = logits.to(ops.device, copy=True)
    token_ids = torch.full((count,), -1, dtype=torch.int32, device=ops.device)
    logprobs = torch.ones(count, device=ops.device)
    ops.sample(scores, params, token_ids, logprobs)
    return token_ids, logprobs, scores


def check(make_ops, reference, logits, settings, any_sampled=True):
    actual = sample(make_ops(torch.float16), logits, settings, any_sampled)
    torch.testing.assert_close(actual, sample(reference, logits, settings, any_sampled), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("vocabulary", [7, 563, 9001])
def test_filters_and_draws_equal_the_reference(make_ops, reference, vocabulary):
    check(make_ops, reference, 3 * torch.randn(len(SETTINGS), vocabulary), SETTINGS)


def test_ties_are_kept_together_and_the_first_is_the_best(make_ops, reference):
    check(make_ops, reference, torch.randint(6, (len(SETTINGS), 9001)).float(), SETTINGS)


def test_masked_tokens_are_never_chosen(make_ops, reference):
    logits = torch.full((len(SETTINGS), 9001), -torch.inf)
    logits[:, 8990:] = torch.randn(len(SETTINGS), 11)
    check(make_ops, reference, logits, SETTINGS)


def test_the_noise_is_the_reference_s_on_equal_logits(make_ops, reference):
    check(make_ops, reference, torch.zeros(16, 563), [[1, 0, 1, 1, 0]] * 16)


def test_settings_are_not_read_when_no_row_samples(make_ops, reference):
    check(make_ops, reference, torch.randn(len(SETTINGS), 563), SETTINGS, any_sampled=False)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_row_gives_a_valid_id_and_nan(make_ops, temperature):
    logits = torch.randn(5, 563)
    logits[0, 17], logits[1], logits[2], logits[3, 5] = torch.nan, torch.nan, -torch.inf, torch.inf
    token_ids, logprobs, _ = sample(make_ops(torch.float16), logits, [[temperature, 5, 0.9, 0.9, 0]] * 5)
    assert ((token_ids >= 0) & (token_ids < 563)).all()
    assert logprobs.isnan().tolist() == [True, True, True, True, False]
