import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

from tests.router.helpers import HELLO, generate
from tests.support.fixtures import TOLERANCE, cases

CASES = cases("mistral-embedding")
PROMPTS = [case["prompt"] for case in CASES]
EXPECTED = np.array([case["embedding"] for case in CASES])


def embed(server, inputs, **options):
    return np.array(server.http.post("/embed", json={"inputs": inputs, **options}).raise_for_status().json())


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
@pytest.mark.parametrize("key", ["prompt", "input_ids"])
def test_openais_client_gets_the_reference_vectors(embedder, key, encoding):
    inputs = [case[key] for case in CASES]
    answer = embedder.openai.embeddings.create(model="any", input=inputs, encoding_format=encoding)
    np.testing.assert_allclose([row.embedding for row in answer.data], EXPECTED, atol=TOLERANCE)
    assert answer.usage.prompt_tokens == sum(len(case["input_ids"]) for case in CASES)


@pytest.mark.parametrize("path", ["", "/embed"])
def test_the_hub_client_gets_them_too(embedder, path):
    vectors = InferenceClient(embedder.url + path).feature_extraction(PROMPTS[0], normalize=True)
    np.testing.assert_allclose(vectors, EXPECTED[:1], atol=TOLERANCE)


def test_many_inputs_keep_their_order(embedder):
    np.testing.assert_allclose(embed(embedder, PROMPTS[:3] * 50), np.tile(EXPECTED[:3], (50, 1)), atol=TOLERANCE)


def test_normalize_and_dimensions(embedder):
    (raw,) = embed(embedder, PROMPTS[0], normalize=False)
    assert abs(np.linalg.norm(raw) - 1) > 0.1
    np.testing.assert_allclose(raw / np.linalg.norm(raw), EXPECTED[0], atol=TOLERANCE)
    np.testing.assert_allclose(
        embed(embedder, PROMPTS[0], dimensions=8)[0], raw[:8] / np.linalg.norm(raw[:8]), atol=1e-5
    )


def test_truncation_keeps_the_added_tokens(embedder):
    text = " ".join(PROMPTS) * 100
    ids = [token["id"] for token in embedder.http.post("/tokenize", json={"inputs": text}).json()]
    for direction, kept in (("Right", ids[:299] + ids[-1:]), ("Left", ids[:1] + ids[-299:])):
        cut = embed(embedder, text, truncate=True, truncation_direction=direction)
        np.testing.assert_allclose(cut, embed(embedder, kept), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"inputs": []}, "cannot be empty"),
        ({"inputs": ["a", ""], "truncate": True}, "cannot be empty"),
        ({"inputs": [1] * 301}, "less than 300 tokens. Given: 301"),
        ({"inputs": ["a"] * 2049}, "up to 2048 inputs"),
        ({"inputs": "a", "dimensions": 9999}, "`dimensions` must be <="),
        ({"inputs": "a", "prompt_name": "query"}, "`prompt_name`"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_inputs(embedder, body, words):
    response = embedder.http.post("/embed", json=body)
    assert response.status_code == 422
    assert words in response.json()["error"]


def test_a_model_is_not_asked_for_what_it_cannot_do(embedder, tiny):
    for response in (
        generate(embedder.http),
        generate(embedder.http, path="/"),
        embedder.http.post("/v1/chat/completions", json={"messages": HELLO}),
    ):
        assert response.status_code == 422
        assert "is an embedding model: use /embed" in response.text
    with pytest.raises(openai.UnprocessableEntityError, match="not an embedding model"):
        tiny.openai.embeddings.create(model="any", input="a")
