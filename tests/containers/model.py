"""The model that the stacks serve, and what transformers makes of it."""

import json
import shutil

from text_generation import Client

from tests.support.fixtures import FIXTURES, cases

LLAMA = FIXTURES / "llama3-tied"
CASE = cases("llama3-tied")[0]


def assert_answers(stack, headers=None):
    answer = Client(stack.url, headers, timeout=240).generate(CASE["prompt"], max_new_tokens=len(CASE["generated_ids"]))
    assert [token.id for token in answer.details.tokens] == CASE["generated_ids"]


def stream(stack, tokens):
    """The events of an answer of that many tokens, which begins as the reference's does."""
    body = {"model": "tgi", "prompt": CASE["prompt"], "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    with stack.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data:") and "[DONE]" not in line:
                yield json.loads(line.removeprefix("data:"))


def whole_text(events):
    events = list(events)
    assert "error" not in events[-1], events[-1]
    assert events[-1]["choices"][0]["finish_reason"] == "length"
    text = "".join(event["choices"][0]["text"] for event in events)
    assert text.startswith(CASE["text"].rstrip("\ufffd"))
    return text


def fill_cache(cache):
    """As huggingface_hub leaves it under TGI: blobs, and a snapshot of links to them."""
    repository = cache / "models--org--model"
    shutil.copytree(LLAMA, repository / "blobs")
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    for path in LLAMA.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
