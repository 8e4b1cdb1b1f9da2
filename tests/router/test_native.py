"""TGI's own routes, through its two clients and as plain HTTP."""

import asyncio
import json
import re

import jsonschema
import pytest
import text_generation
import tokenizers
from huggingface_hub import InferenceClient

from tests.router.helpers import HELLO, events, forcing, generate
from tests.support.fixtures import FIXTURES, TOLERANCE, cases

CASES = cases("llama3-tied")
SHORT = CASES[0]
TOKENIZER = tokenizers.Tokenizer.from_file(str(FIXTURES / "llama3-tied" / "tokenizer.json"))
EOS_IDS = json.loads((FIXTURES / "llama3-tied" / "generation_config.json").read_text())["eos_token_id"]


@pytest.fixture
def client(tiny):
    return text_generation.Client(tiny.url, timeout=120)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_published_client_gets_the_reference_tokens(client, case):
    answer = client.generate(case["prompt"], decoder_input_details=True)
    assert answer.generated_text == case["text"]
    assert [token.id for token in answer.details.prefill] == case["input_ids"]
    assert answer.details.prefill[0].logprob is None
    assert [token.logprob for token in answer.details.tokens] == pytest.approx(case["logprobs"], abs=TOLERANCE)
    assert (answer.details.finish_reason, answer.details.seed) == ("length", None)

    stream = list(client.generate_stream(case["prompt"]))
    assert [event.token.id for event in stream] == case["generated_ids"]
    assert [event.generated_text for event in stream] == [None] * 19 + [case["text"]]


def test_the_async_client_runs_many_requests_at_once(tiny):
    client = text_generation.AsyncClient(tiny.url, timeout=120)

    async def whole(case):
        return (await client.generate(case["prompt"])).generated_text

    async def streamed(case):
        return "".join([event.token.text async for event in client.generate_stream(case["prompt"])])

    async def both():
        return await asyncio.gather(*(ask(case) for case in CASES * 4 for ask in (whole, streamed)))

    assert asyncio.run(both()) == [case["text"] for case in CASES * 4 for _ in range(2)]


def test_the_published_client_chats_and_recognises_errors(client):
    answer = client.chat([text_generation.types.Message(**HELLO[0])], max_tokens=3, temperature=0)
    assert (answer.choices[0].message.role, answer.usage["completion_tokens"]) == ("assistant", 3)
    with pytest.raises(text_generation.errors.ValidationError, match="`stop` supports up to 4"):
        client.generate("a", stop_sequences=list("abcde"))
    with pytest.raises(text_generation.errors.ValidationError, match="`stop` supports up to 4"):
        list(client.generate_stream("a", stop_sequences=list("abcde")))
    with pytest.raises(text_generation.errors.ValidationError, match="`temperature` must be"):
        client.chat([text_generation.types.Message(**HELLO[0])], temperature=-1)


def test_the_hub_client(tiny):
    client = InferenceClient(tiny.url, provider="hf-inference")
    assert client.text_generation(SHORT["prompt"], max_new_tokens=20) == SHORT["prompt"] + SHORT["text"]
    assert "".join(client.text_generation(SHORT["prompt"], max_new_tokens=20, stream=True)) == SHORT["text"]
    assert client.health_check()
    assert client.get_endpoint_info()["max_input_tokens"] == 1500

    whole = client.chat_completion(HELLO, max_tokens=9, temperature=0).choices[0].message.content
    chunks = client.chat_completion(HELLO, max_tokens=9, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [[1]]}}}
    assert client.chat_completion(HELLO, response_format=shape).choices[0].message.content == "[1]"


def test_only_the_root_routes_echo_the_prompt_and_answer_in_a_list(tiny):
    assert generate(tiny.http, max_new_tokens=20).json() == {"generated_text": SHORT["text"]}
    for path in ("/", "/invocations"):
        answer = generate(tiny.http, path=path, max_new_tokens=20).json()
        assert answer == [{"generated_text": SHORT["prompt"] + SHORT["text"]}]


def test_a_request_samples_if_it_has_no_parameters_or_any_filter(tiny):
    def seed(**parameters):
        return generate(tiny.http, details=True, seed=2**64 - 1, **parameters).json()["details"]["seed"]

    assert [seed(), seed(temperature=1.0), seed(top_p=1)] == [None] * 3
    assert [seed(do_sample=True), seed(top_k=3), seed(min_p=0.1), seed(temperature=1e-50)] == [2**64 - 1] * 4
    long_prompt = [65] * 1500
    texts = {tiny.http.post("/generate", json={"inputs": long_prompt}).json()["generated_text"] for _ in range(2)}
    assert len(texts) == 2


def test_best_of_returns_the_likeliest_and_lists_the_other(client):
    details = client.generate(
        "The ferry", do_sample=True, best_of=2, temperature=3.0, decoder_input_details=True
    ).details
    (other,) = details.best_of_sequences
    assert other.prefill == details.prefill
    assert "".join(token.text for token in other.prefill).endswith("The ferry")
    means = [sum(token.logprob for token in one.tokens) / len(one.tokens) for one in (details, other)]
    assert means[0] > means[1]
    assert details.seed != other.seed


def test_top_tokens_begin_with_the_greedy_choice(client):
    whole = client.generate(SHORT["prompt"], top_n_tokens=3).details.top_tokens
    streamed = [event.top_tokens for event in client.generate_stream(SHORT["prompt"], top_n_tokens=3)]
    for tops in (whole, streamed):
        assert [(top[0].id, len(top)) for top in tops] == [(token, 3) for token in SHORT["generated_ids"]]


@pytest.mark.parametrize("repeats", [3, 60_000])
def test_truncate_keeps_the_special_token_and_the_end(tiny, repeats):
    text = "Ferry 1234567 é " * repeats + SHORT["prompt"]
    ids = TOKENIZER.encode(text[-2000:]).ids
    prefill = generate(tiny.http, text, truncate=12, decoder_input_details=True).json()["details"]["prefill"]
    assert [token["id"] for token in prefill] == ids[:1] + ids[-11:]


def test_token_ids_are_a_prompt(tiny):
    assert generate(tiny.http, SHORT["input_ids"], max_new_tokens=20).json()["generated_text"] == SHORT["text"]


def test_a_stop_string_stays_in_the_text(tiny):
    answer = generate(tiny.http, max_new_tokens=20, stop=["", "on tw"], details=True).json()
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == ("are mor on tw", "stop_sequence")


def test_eos_can_be_forced_delayed_and_ignored(tiny):
    def ending(**parameters):
        details = generate(tiny.http, logit_bias={EOS_IDS[0]: 100}, details=True, **parameters).json()["details"]
        return details["finish_reason"], details["generated_tokens"]

    assert [ending(), ending(min_new_tokens=2), ending(ignore_eos=True)] == [
        ("eos_token", 1),
        ("eos_token", 3),
        ("length", 4),
    ]


@pytest.mark.parametrize(("wanted", "given"), [(1100, 1100), (2**32 - 1, 1148), (None, 1148)])
def test_long_outputs_have_exactly_the_length_that_is_allowed(tiny, wanted, given):
    response = generate(tiny.http, [65] * 900, max_new_tokens=wanted, ignore_eos=True)
    assert response.headers["x-generated-tokens"] == str(given)


@pytest.mark.parametrize("change", [{"watermark": True}, {"repetition_penalty": 3.0}, {"frequency_penalty": 2.0}])
def test_adjustments_reach_the_model(tiny, change):
    tokens = generate(tiny.http, max_new_tokens=20, details=True, **change).json()["details"]["tokens"]
    assert [token["logprob"] for token in tokens] != pytest.approx(SHORT["logprobs"], abs=TOLERANCE)


def test_output_that_ends_inside_a_character_keeps_its_text(tiny):
    details = generate(tiny.http, grammar=forcing("a🛶"), max_new_tokens=2, details=True).json()
    assert details["generated_text"].startswith("a")


SCHEMA = {"properties": {"ok": {"type": "boolean"}, "size": {"enum": [1, 2]}}, "required": ["ok", "size"]}


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json_object", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}},
    ],
)
def test_every_form_of_json_grammar(tiny, grammar):
    text = generate(tiny.http, grammar=grammar, max_new_tokens=60).json()["generated_text"]
    jsonschema.validate(json.loads(text), SCHEMA | {"type": "object"})


def test_a_regex_holds_with_sentencepiece(guarded):
    answer = generate(guarded.http, grammar={"type": "regex", "value": r"\d{3}-[a-f]{2}"}, max_new_tokens=20)
    assert re.fullmatch(r"\d{3}-[a-f]{2}", answer.json()["generated_text"])


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ("", {}, "`inputs` cannot be empty"),
        ("a", {"temperature": 0}, "`temperature` must be strictly positive"),
        ("a", {"repetition_penalty": -1}, "`repetition_penalty` must be strictly positive"),
        ("a", {"frequency_penalty": 2.5}, "`frequency_penalty` must be >= -2.0 and <= 2.0"),
        ("a", {"top_p": 0}, "`top_p` must be > 0.0 and < 1.0"),
        ("a", {"typical_p": 1}, "`typical_p` must be > 0.0 and < 1.0"),
        ("a", {"top_k": 0}, "`top_k` must be strictly positive"),
        ("a", {"max_new_tokens": 0}, "`max_new_tokens` must be strictly positive"),
        ("a", {"top_n_tokens": 6}, "`top_n_tokens` must be >= 0 and <= 5. Given: 6"),
        ("a", {"truncate": 0}, "`truncate` must be strictly positive and less than 1500. Given: 0"),
        ([1] * 1501, {}, "`inputs` must have less than 1500 tokens. Given: 1501"),
        ([1] * 1500, {"max_new_tokens": 549}, "<= 2048. Given: 1500 `inputs` tokens and 549 `max_new_tokens`"),
        ("word " * 399_000, {}, "`inputs` must have less than 1500 tokens. Given: more than"),
        ([576], {}, "token ids must be < 576. Given: 576"),
        ("a", {"min_p": 2}, "`min_p` must be"),
        ("a", {"min_new_tokens": 5}, "`min_new_tokens` must be <= 4. Given: 5"),
        ("a", {"logit_bias": {"²": 1}}, "`logit_bias` keys must be token ids < 576"),
        ("a", {"logit_bias": {"1": 101}}, "`logit_bias` values must be"),
        ("a", {"logit_bias": dict.fromkeys(range(1025), 1)}, "up to 1024 entries"),
        ("a", {"stop": ["x" * 1025]}, "up to 1024 characters"),
        ("a", {"grammar": {"type": "regex", "value": "x" * 500_001}}, "up to 500000 characters"),
        ("a", {"grammar": {"type": "regex", "value": "(a"}}, "grammar"),
        ("a", {"grammar": {"type": "json", "value": "{"}}, "grammar is not valid"),
        ("a", {"grammar": {"type": "json", "value": {"type": "thing"}}}, "grammar"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_invalid_request_gets_422_or_one_error_event(tiny, inputs, parameters, message):
    whole, streamed = (generate(tiny.http, inputs, path, **parameters) for path in ("/generate", "/generate_stream"))
    assert (whole.status_code, streamed.status_code) == (422, 200)
    assert events(streamed) == [whole.json()]
    assert whole.json()["error_type"] == "validation"
    assert whole.json()["error"].startswith("Input validation error: ")
    assert message in whole.json()["error"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"inputs": ', 400, "Failed to parse"),
        (b'{"inputs": "\\ud800"}', 400, "Failed to parse"),
        (b'{"inputs": "\xff"}', 400, "Failed to parse"),
        (b'{"inputs": "a", "x": NaN}', 400, "Failed to parse"),
        (b"[" * 5000, 400, "recursion limit"),
        (b"[]", 422, "body: Input should be an object"),
        (b"{}", 422, "inputs: Field required"),
        (b'{"inputs": "a", "parameters": null}', 422, "parameters: "),
        (b'{"inputs": "a", "parameters": {"stop": ["a", 1]}}', 422, "parameters.stop[1]: "),
        (b'{"inputs": "a", "parameters": {"details": null}}', 422, "parameters.details: "),
        (b'{"inputs": "a", "parameters": {"temperature": 1e999}}', 422, "parameters.temperature: "),
        (b'{"inputs": "a", "parameters": {"seed": -1}}', 422, "parameters.seed: "),
        (b"[%b[]]" % (b"[]," * 65_535), 413, "more than 65536 arrays"),
        (b'{"x": "%b"}' % (b'\\"[{:\\\\' * 30_000), 422, "inputs: Field required"),
        (b" " * 2_000_001, 413, "length limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_body_that_cannot_be_read_gets_plain_text(tiny, body, status, words):
    response = tiny.http.post("/generate_stream", content=body, headers={"content-type": "application/json"})
    assert (response.status_code, response.headers["content-type"]) == (status, "text/plain; charset=utf-8")
    assert words in response.text


def test_json_as_windows_saves_it_is_read(tiny):
    body = '\ufeff{\r\n"inputs": "a", "parameters": {"max_new_tokens": 1}, "unknown": 1}\r\n'.encode()
    for content_type, status in (("Application/JSON; charset=UTF-8", 200), ("text/plain", 415)):
        assert tiny.http.post("/generate", content=body, headers={"content-type": content_type}).status_code == status


def test_headers_count_characters_and_tokens(tiny):
    case = CASES[2]
    headers = generate(tiny.http, case["prompt"]).headers
    counts = [int(headers[f"x-{name}"]) for name in ("compute-characters", "prompt-tokens", "generated-tokens")]
    assert counts == [len(case["prompt"]), len(case["input_ids"]), 4]
    parts = sum(int(headers[f"x-{name}-time"]) for name in ("validation", "queue", "inference"))
    assert 0 <= int(headers["x-total-time"]) - parts <= 3  # each is rounded down


def test_tokenize_gives_byte_offsets(tiny):
    text = CASES[2]["prompt"]
    tokens = tiny.http.post("/tokenize", json={"inputs": text}).json()
    assert [token["id"] for token in tokens] == CASES[2]["input_ids"]
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)
    assert tokens[-1]["stop"] == len(text.encode())
    long_text = text * 500
    tokens = tiny.http.post("/tokenize", json={"inputs": long_text}).json()
    assert [token["id"] for token in tokens] == TOKENIZER.encode(long_text).ids


def test_invocations_and_vertex_take_every_kind_of_request(tiny):
    chat = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
    reply = tiny.http.post("/invocations", json=chat).json()["choices"][0]["message"]["content"]
    completion = {"prompt": SHORT["prompt"], "max_tokens": 20, "temperature": 0}
    assert tiny.http.post("/invocations", json=completion).json()["choices"][0]["text"] == SHORT["text"]

    sampled = generate(tiny.http, "a", do_sample=True, seed=3).json()["generated_text"]
    instances = [{"inputs": "a", "parameters": {"max_new_tokens": 4, "seed": 3}}, chat]
    assert tiny.http.post("/vertex", json={"instances": instances}).json() == {"predictions": [sampled, reply]}
    assert tiny.http.post("/vertex", json={"instances": []}).status_code == 422


def test_vertex_counts_the_tokens_of_all_instances(tiny):
    instances = [{"inputs": SHORT["prompt"], "parameters": {"max_new_tokens": 1}}] * 3
    headers = tiny.http.post("/vertex", json={"instances": instances}).headers
    assert (int(headers["x-prompt-tokens"]), int(headers["x-generated-tokens"])) == (3 * len(SHORT["input_ids"]), 3)
