"""The routes under /v1, through OpenAI's client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers

from tests.router.helpers import HELLO, forcing
from tests.support.fixtures import FIXTURES, TOLERANCE, cases

CASES = cases("llama3-tied")
SHORT = CASES[0]


@pytest.fixture(scope="module")
def reference():
    folder = FIXTURES / "llama3-tied"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def complete(server, prompt=SHORT["prompt"], **options):
    return server.openai.completions.create(
        model="any", prompt=prompt, **{"temperature": 0, "max_tokens": 20} | options
    )


def chat(server, messages=HELLO, **options):
    return server.openai.chat.completions.create(model="any", messages=messages, **{"temperature": 0} | options)


@pytest.mark.parametrize("key", ["prompt", "input_ids"])
def test_a_list_of_prompts_is_answered_in_order(tiny, key):
    prompts = [case[key] for case in CASES]
    answer = complete(tiny, prompts, n=2, top_p=0.5)
    expected = [case["text"] for case in CASES for _ in range(2)]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(len(case["input_ids"]) for case in CASES)
    assert answer.usage.completion_tokens == 160

    *chunks, last = complete(tiny, prompts, n=2, stream=True, stream_options={"include_usage": True})
    parts = [[chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index] for index in range(8)]
    assert ["".join(part.text for part in choice) for choice in parts] == expected
    assert all([part.finish_reason for part in choice] == [None] * 19 + ["length"] for choice in parts)
    assert last.usage.prompt_tokens_details.cached_tokens > 0  # the first answer left the prompts in the cache
    last.usage.prompt_tokens_details = answer.usage.prompt_tokens_details
    assert (last.choices, last.usage) == ([], answer.usage)


def test_chat_equals_transformers(tiny, reference):
    model, tokenizer = reference
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = model.generate(**ids, max_new_tokens=8, do_sample=False)[0, ids["input_ids"].shape[1] :]
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Hel", "lo")]}]
    answer = chat(tiny, parts, max_completion_tokens=8, presence_penalty=0)
    assert answer.choices[0].message.content == tokenizer.decode(output, skip_special_tokens=True)
    assert (answer.model, answer.usage.prompt_tokens) == ("any", ids["input_ids"].shape[1])

    tokenized = tiny.http.post("/chat_tokenize", json={"messages": HELLO}).json()
    assert [token["id"] for token in tokenized["tokenize_response"]] == ids["input_ids"][0].tolist()


def test_the_streaming_helper_rebuilds_the_whole_answer(tiny):
    options = {"max_tokens": 12, "n": 3, "seed": -5, "temperature": 1.5, "logprobs": True, "top_logprobs": 2}
    options["extra_body"] = {"ignore_eos": True}
    whole = chat(tiny, **options)
    with tiny.openai.chat.completions.stream(model="any", messages=HELLO, **options) as stream:
        stream.until_done()
        rebuilt = sorted(stream.current_completion_snapshot.choices, key=lambda choice: choice.index)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for streamed, choice in zip(rebuilt, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
        assert [len(token.top_logprobs) for token in choice.logprobs.content] == [2] * 12
        assert [one.bytes for one in streamed.logprobs.content] == [one.bytes for one in choice.logprobs.content]


def test_logprob_bytes_spell_split_characters(tiny):
    tokens = chat(tiny, logprobs=True, response_format=forcing("a🛶")).choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens[:-1]).decode() == "a🛶"


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_a_prompt_as_transformers_does(tiny, reference, max_tokens, stream):
    ids = SHORT["input_ids"] + SHORT["generated_ids"]
    expected = reference[0](torch.tensor([ids])).logits[0].log_softmax(-1)[:-1]
    answer = complete(tiny, ids, echo=True, logprobs=1, max_tokens=max_tokens, stream=stream)
    (answer,) = answer if stream else [answer]
    scores = answer.choices[0].logprobs
    assert (len(scores.tokens), answer.usage.completion_tokens) == (len(ids) + max_tokens, max_tokens)
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert scores.token_logprobs[1 : len(ids)] == pytest.approx(chosen, abs=TOLERANCE)
    best = [max(top.values()) for top in scores.top_logprobs[1 : len(ids)]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("name", ["tiny", "guarded"])
def test_text_offsets_point_at_their_tokens(request, name):
    choice = complete(request.getfixturevalue(name), CASES[2]["prompt"], echo=True, logprobs=0).choices[0]
    assert choice.text.startswith(CASES[2]["prompt"])
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[1:]:
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_penalties_follow_openais_formula(tiny, reference):
    model, tokenizer = reference
    output = []
    for _ in range(20):
        counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=model.config.vocab_size)
        logits = model(torch.tensor([SHORT["input_ids"] + output])).logits[0, -1]
        output.append(int((logits + 1.5 * counts + 1.0 * (counts > 0)).argmax()))
    assert output != SHORT["generated_ids"]
    assert complete(tiny, frequency_penalty=-1.5, presence_penalty=-1).choices[0].text == tokenizer.decode(output)


@pytest.mark.parametrize("options", [{"n": 3}, {"n": 3, "stream": True}, {"n": 3, "best_of": 6}])
def test_every_choice_echoes_the_scores_of_its_own_prompt(tiny, reference, options):
    prompts = [SHORT["input_ids"], SHORT["input_ids"][:1] + SHORT["generated_ids"]]
    answer = complete(tiny, prompts, echo=True, logprobs=0, max_tokens=3, temperature=2, seed=1, **options)
    scores = {}
    for part in answer if "stream" in options else [answer]:
        for choice in part.choices:
            scores.setdefault(choice.index, []).extend(choice.logprobs.token_logprobs)
    for index in range(6):
        ids = prompts[index // 3]
        expected = reference[0](torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert scores[index][1 : len(ids)] == pytest.approx(expected.tolist(), abs=TOLERANCE)
        assert len(ids) < len(scores[index]) <= len(ids) + 3


def test_best_of_keeps_the_likeliest(tiny):
    options = {"temperature": 2, "seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    best = max(complete(tiny, n=4, **options).choices, key=lambda choice: sum(choice.logprobs.token_logprobs))
    assert [choice.text for choice in complete(tiny, best_of=4, **options).choices] == [best.text]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("r on t", "are mo", "stop"),
        (["two!", "ide"], 'are mor on two. peo"$', "stop"),
        (["st!"], SHORT["text"], "length"),
        (["wheel st"], SHORT["text"].removesuffix("wheel st"), "stop"),
    ],
)
def test_stop_strings_match_anywhere_and_are_removed(tiny, stop, text, reason):
    choice = complete(tiny, stop=stop).choices[0]
    assert (choice.text, choice.finish_reason) == (text, reason)
    parts = [chunk.choices[0] for chunk in complete(tiny, stop=stop, stream=True)]
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (text, reason)


class Crossing(pydantic.BaseModel):
    boat: Literal["ferry", "skiff"]
    stormy: bool


def test_the_parsing_helpers_get_an_object(tiny):
    options = {"model": "any", "messages": HELLO, "response_format": Crossing, "temperature": 0}
    parsed = tiny.openai.chat.completions.parse(**options).choices[0].message.parsed
    assert isinstance(parsed, Crossing)
    with tiny.openai.chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed


def test_the_other_response_formats(tiny, reference):
    def reply(**options):
        return chat(tiny, max_tokens=9, **options).choices[0].message.content

    assert reply(response_format={"type": "text"}) == reply()
    closing = reference[1].convert_tokens_to_ids("}")
    assert json.loads(reply(response_format={"type": "json_object"}, logit_bias={closing: 100})) == {}
    assert reply(response_format={"type": "json_schema", "value": {"schema": {"const": 7}}}) == "7"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": -1}, "`temperature`"),
        ({"temperature": "hot"}, "temperature: "),
        ({"top_p": 1.1}, "`top_p`"),
        ({"logprobs": True, "top_logprobs": 21}, "`top_logprobs` must be <= 20, the server's --max-top-n-tokens"),
        ({"n": 0}, "`n` must be"),
        ({"n": 129}, "`n` must be"),
        ({"max_tokens": 0}, "strictly positive"),
        ({"presence_penalty": 3}, "`presence_penalty`"),
        ({"messages": []}, "`messages` cannot be empty"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\].role: Field required"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only `text` parts"),
        ({"messages": [{"role": "user", "content": "word " * 399_000}]}, "less than 1500 tokens"),
        ({"response_format": {"type": "regex", "value": "(a"}}, "grammar"),
        ({"response_format": {"type": "json_schema"}}, "is missing"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, "cannot set `messages`"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_invalid_request_gets_its_status_before_any_stream(tiny, options, words, stream):
    with pytest.raises(openai.UnprocessableEntityError, match=words) as caught:
        chat(tiny, stream=stream, **options)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"suffix": "a"}, "suffix not supported"),
        ({"prompt": list("abcde")}, "batch size exceeded"),
        ({"prompt": ["a", ""]}, "validation"),
        ({"prompt": ["a", "b"], "n": 100}, "validation"),
    ],
)
def test_completions_keep_tgis_error_types(tiny, options, error_type):
    response = tiny.http.post("/v1/completions", json={"prompt": "a", **options})
    assert (response.status_code, response.json()["error_type"]) == (422, error_type)


def test_too_many_alternatives_are_refused_under_the_name_that_was_sent(tiny):
    with pytest.raises(
        openai.UnprocessableEntityError, match=r"`logprobs` must be <= 20, the server.*--max-top-n-tokens"
    ):
        tiny.openai.completions.create(model="tgi", prompt="a", logprobs=21)


def test_template_variables_and_errors(guarded):
    body = {"messages": [{"role": "developer", "content": "{{ 1 }}"}], "chat_template_kwargs": {"greeting": "Ahoy"}}
    text = guarded.http.post("/chat_tokenize", json=body).json()["templated_text"]
    assert text == 'Ahoy{"role": "system", "content": "{{ 1 }}"}'
    refusal = guarded.http.post("/v1/chat/completions", json={"messages": [{"role": "narrator"}]}).json()
    assert (refusal["error_type"], refusal["error"]["message"]) == ("template_error", "Template error: no {narrators}")


def test_models(tiny):
    (model,) = tiny.openai.models.list()
    assert model.id == tiny.http.get("/info").json()["model_id"] == str(FIXTURES / "llama3-tied")
    assert tiny.openai.models.retrieve("org/name") == model
