"""The same requests to TGI v3.3.7's router, over our shards, and to the built-in one. TGI_ROUTER names the program."""

import re

import httpx
import pytest

from tests.router.helpers import HELLO, events, forcing
from tests.routers.programs import programs
from tests.support.fixtures import FIXTURES, TOLERANCE
from tests.support.server import Server

PROMPT = "Café ⛵ leaves"
PARAMETERS = [
    {},
    {"details": True, "top_n_tokens": 2, "return_full_text": True},
    {"details": True, "do_sample": True, "seed": 7, "return_full_text": False},
    {"details": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "typical_p": 0.8, "seed": 2**64 - 1},
    {"details": True, "repetition_penalty": 1.5, "frequency_penalty": 1, "watermark": True},
    {"details": True, "max_new_tokens": 40, "stop": ["e"], "best_of": 1},
    {"details": True, "grammar": forcing("été"), "max_new_tokens": 9},
    {"decoder_input_details": True, "truncate": 3},
    *({name: 0} for name in ("temperature", "top_k", "top_p", "typical_p", "truncate", "repetition_penalty")),
    *({name: value} for name, value in (("max_new_tokens", 0), ("best_of", 0), ("best_of", 2), ("best_of", 3))),
    {"best_of": 2, "do_sample": True, "seed": 1},
    {"frequency_penalty": -3},
    {"top_n_tokens": 6},
    {"truncate": 1501},
    {"stop": list("abcde")},
    {"stop": None},
    {"max_new_tokens": -1},
    {"temperature": "1"},
    {"grammar": {"type": "unknown", "value": ""}},
]
NATIVE = [
    *((path, PROMPT, {"max_new_tokens": 5} | one) for one in PARAMETERS for path in ("/", "/generate_stream")),
    *((path, PROMPT, {"max_new_tokens": 5}) for path in ("/generate", "/invocations", "/tokenize")),
    *(
        ("/generate", "ferry " * words, {"max_new_tokens": count})
        for words in (0, 1400, 1600, 2100)
        for count in (1, 5000, None)
    ),
]
GREEDY = {"max_tokens": 5, "temperature": 0}
OTHERS = [
    ("/chat_tokenize", {"messages": HELLO}),
    ("/chat_tokenize", {"messages": [*HELLO, {"role": "assistant", "content": "Well"}]}),
    ("/vertex", {"instances": []}),
    ("/vertex", {"instances": [{"inputs": "a", "parameters": {"max_new_tokens": 3, "seed": 1}}]}),
    ("/v1/chat/completions", {"messages": HELLO, **GREEDY}),
    ("/v1/chat/completions", {"messages": HELLO, "model": "mine", "max_tokens": 5, "seed": 1, "top_p": 0.9}),
    ("/v1/chat/completions", {"messages": HELLO, "response_format": forcing("yes"), "temperature": 0}),
    ("/v1/completions", {"prompt": PROMPT, "repetition_penalty": 1.2, **GREEDY}),
    ("/invocations", {"messages": HELLO, **GREEDY}),
    ("/invocations", {"prompt": [PROMPT], **GREEDY}),
]
# Values that belong to one run or one release. TGI names the model after the folder of its tokenizer.
OWN = {"created", "system_fingerprint", "version", "sha", "model_pipeline_tag", "model", "model_id", "owned_by"}
OWN |= {"kernels", "kernel_fallbacks", "hint", "prompt_tokens_details", "completion_tokens_details"}
OWN |= {"lora_adapters"}


@pytest.fixture(scope="module", params=programs("TGI_ROUTER"))
def tgi(request):
    flags = ["--dtype", "float32", "--max-input-tokens", 1500, "--max-total-tokens", 2048]
    env = {"USAGE_STATS": "off", "HF_HUB_OFFLINE": "1"}
    with (
        Server(FIXTURES / "llama3-tied", *flags, "--router", request.param, env=env) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
    ):
        if not http.get("/info").json()["version"].startswith("3.3"):
            pytest.skip("the API is that of v3.3")
        yield http


def comparable(value, wrap):
    if isinstance(value, list):
        return [comparable(item, wrap) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if key not in OWN and not (key == "id" and "object" in value)}
        return {key: comparable(item, wrap) for key, item in kept.items()}
    return wrap(value) if isinstance(value, float) else value


def summary(response, wrap=float):
    kind = response.headers.get("content-type", "")
    body = events(response) if "event-stream" in kind else response.json() if "json" in kind else None
    names = () if response.url.path == "/vertex" else ("x-prompt-tokens", "x-generated-tokens")  # there, only ours
    counts = {name: response.headers.get(name) for name in (*names, "cache-control")}
    return response.status_code, kind, counts, comparable(body, wrap)


def assert_alike(ours, theirs):
    assert summary(ours) == summary(theirs, lambda number: pytest.approx(number, abs=TOLERANCE))
    assert {name for name in theirs.headers if name.startswith("x-")} <= set(ours.headers)


@pytest.mark.parametrize(
    ("path", "body"),
    [(path, {"inputs": text, "parameters": parameters}) for path, text, parameters in NATIVE] + OTHERS,
    ids=lambda value: str(value)[-60:],
)
def test_both_give_the_same_answer(tgi, tiny, path, body):
    assert_alike(tiny.http.post(path, json=body), tgi.post(path, json=body))


@pytest.mark.parametrize("path", ["/", "/health", "/ping", "/info", "/v1/models", "/generate", "/nowhere"])
def test_both_describe_themselves_alike(tgi, tiny, path):
    assert_alike(tiny.http.get(path), tgi.get(path))


@pytest.mark.parametrize(
    ("content", "kind"),
    [(b"{", "application/json"), (b"{}", "text/plain"), (b" " * 2_000_001, "application/json")],
    ids=len,
)
def test_both_refuse_the_same_bodies(tgi, tiny, content, kind):
    assert_alike(
        *(http.post("/generate", content=content, headers={"content-type": kind}) for http in (tiny.http, tgi))
    )


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_both_stream_the_same_text_and_refuse_in_the_same_words(tgi, tiny, path):
    body = {"messages": HELLO, "prompt": PROMPT, **GREEDY}

    def text(http):
        choices = [chunk["choices"][0] for chunk in events(http.post(path, json=body | {"stream": True}))]
        return "".join(choice["delta"]["content"] if "delta" in choice else choice["text"] for choice in choices)

    assert text(tiny.http) == text(tgi) != ""
    ours, theirs = (http.post(path, json=body | {"max_tokens": 0}) for http in (tiny.http, tgi))
    assert (ours.status_code, ours.json()["error"]["message"]) == (theirs.status_code, theirs.json()["error"])


def test_we_have_each_of_tgis_metrics_with_its_buckets(tgi, tiny):
    def series(http):
        http.post("/generate", json={"inputs": PROMPT, "parameters": {"max_new_tokens": 300}})
        found = re.findall(r'^(tgi_\w+)(?:\{.*le="([^"]+)")?', http.get("/metrics").text, re.MULTILINE)
        return {(name, float(bound or 0)) for name, bound in found}

    missing = {re.sub("_(bucket|sum|count)$", "", name) for name, _ in series(tgi) - series(tiny.http)}
    assert missing <= {"tgi_request_skipped_tokens"}
