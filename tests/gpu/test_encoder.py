"""T5 on the Triton kernels against the reference ops, which other tests compare with transformers."""

from statistics import mean

import pytest

pytest.importorskip("triton")

from tests.gpu.settings import ON_GPU, TRITON
from tests.gpu.test_fixtures import ROUNDING, answer, check_exactly, logprob_errors
from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.t5 import FLAN, write_t5

LENGTHS, COUNT = ((1, 7, 40, 130, 400) * 4, 20) if ON_GPU else ((3, 40), 2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"] if ON_GPU else ["float32"])
def test_t5(tmp_path, dtype):
    write_t5(tmp_path, **FLAN | ({} if ON_GPU else {"num_layers": 1, "num_decoder_layers": 2, "num_heads": 1}))
    prompts = [[(7 * at + number) % 560 for at in range(length)] for number, length in enumerate(LENGTHS)]
    with running_engine(tmp_path, kernels="reference") as engine:
        expected = generate(engine, *(request(prompt, COUNT) for prompt in prompts))
    cases = [
        {"input_ids": prompt, "generated_ids": ids(output), "logprobs": logprobs(output)}
        for prompt, output in zip(prompts, expected, strict=True)
    ]
    with running_engine(tmp_path, **TRITON | {"data_type": dtype}) as engine:
        if dtype == "float32":
            check_exactly(engine, cases)
            return
        outputs = answer(engine, cases, top_n_tokens=5)
    assert (
        mean(error for pair in zip(cases, outputs, strict=True) for error in logprob_errors(*pair)) < ROUNDING[dtype][0]
    )
