"""Fields from vLLM and from OpenAI's past, unknown fields, and the flags that refusals name."""

import pytest
from loguru import logger

from tests.router.helpers import HELLO
from tests.router.in_process import InProcess
from tests.support.fixtures import FIXTURES
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_router.api.dialects import OPENAI, TGI
from tgi_router.api.openai.chat import CHAT_COMPLETIONS
from tgi_router.api.openai.completions import COMPLETIONS
from tgi_router.api.tgi.generate import GENERATE
from tgi_router.http.bodies import read_as
from tgi_router.http.errors import ApiError
from tgi_router.inputs.infill import encode_as_continuation
from tgi_router.telemetry.unknown_fields import MOST_NAMES, UnknownFields

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}{{ m.tool_call_id }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[go]{% endif %}"
)
BODIES = {CHAT_COMPLETIONS: {"messages": HELLO}, COMPLETIONS: {"prompt": "a"}, GENERATE: {"inputs": "a"}}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"type": "integer"}}}}
ODD_CHOICES = ["a.b", "x|y (z)", "é/\\\n", ""]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return InProcess(tmp_path_factory.mktemp("fields"), TEMPLATE)


@pytest.mark.parametrize("route", [CHAT_COMPLETIONS, COMPLETIONS], ids=["chat", "completions"])
@pytest.mark.parametrize(
    ("fields", "allowed", "refused"),
    [
        ({"guided_json": {"type": "integer"}}, ["12"], "{}"),
        ({"guided_json": '{"const": {"a": 1}}', "response_format": {"type": "json_object"}}, ['{"a":1}'], "{}"),
        ({"guided_regex": "a+"}, ["aa"], "ab"),
        ({"guided_choice": ODD_CHOICES}, ODD_CHOICES, "axb"),
        ({"structured_outputs": {"json": {"type": "null"}}}, ["null"], "1"),
        ({"structured_outputs": {"json_object": True}}, ["{}"], "1"),
        ({"structured_outputs": {"regex": "a+"}}, ["aa"], "ab"),
        ({"structured_outputs": {"choice": ["no", "not"]}}, ["no", "not"], "n"),
    ],
)
def test_vllms_formats_hold_the_answer(server, route, fields, allowed, refused):
    assert all(server.allows(BODIES[route] | fields, text, route) for text in allowed)
    assert not server.allows(BODIES[route] | fields, refused, route)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "a", "guided_choice": ["b"]}, "one format only"),
        ({"guided_choice": []}, "at least one choice"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "not supported"),
        ({"stop_token_ids": [10**6]}, "must be token ids <"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ({"functions": [CLOCK], "tools": [{"function": CLOCK}]}, "not both"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, words):
    with pytest.raises(ApiError, match=words):
        server.work({"messages": HELLO} | fields)


@pytest.mark.parametrize(
    ("role", "fields", "ending"),
    [
        ("assistant", {}, "Well"),
        ("assistant", {"continue_final_message": False}, "Well[end][go]"),
        ("assistant", {"add_generation_prompt": True}, "Well[end][go]"),
        ("user", {"add_generation_prompt": False}, "Well[end]"),
        ("user", {"continue_final_message": True}, "Well"),
    ],
)
def test_the_client_says_how_the_prompt_ends(server, role, fields, ending):
    assert server.prompt({"messages": [{"role": role, "content": "Well"}]} | fields) == f"[{role}]{ending}"


def test_functions_are_answered_in_their_own_shape(server):
    body = {"messages": HELLO, "functions": [CLOCK], "function_call": {"name": "clock"}}
    call = '<tool_call>\n{"name": "clock", "arguments": {"zone": 1}}\n</tool_call>'
    (choice,) = server.chat(body, call)["choices"]
    function = {"name": "clock", "arguments": '{"zone": 1}'}
    assert choice["message"] == {"role": "assistant", "content": None, "function_call": function}
    assert choice["finish_reason"] == "function_call"
    assert not server.allows(body, "Noon") and not server.allows(body, f"{call}\n{call}")
    result = {"role": "function", "name": "clock", "content": "Noon"}
    prompt = server.prompt({"messages": [*HELLO, choice["message"], result]})
    assert prompt.endswith('[assistant]call00001{"zone": 1}[end][tool]Nooncall00001[end][go]')


@pytest.mark.parametrize(
    ("message", "text"),
    [
        *(({"tool_calls": [{"function": {"name": "a", "arguments": given}}]}, "{}") for given in ("null", " ", None)),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, "No"),
        ({"content": None, "refusal": "No"}, "No"),
    ],
)
def test_past_turns_as_clients_send_them(server, message, text):
    assert f"[assistant]{text}[end]" in server.prompt({"messages": [{"role": "assistant", **message}, *HELLO]})


@pytest.mark.parametrize(
    ("tokens", "prompt"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "<|fim_prefix|>{}<|fim_suffix|>)\n<|fim_middle|>"),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX])\n[PREFIX]{}"),
    ],
)
def test_a_suffix_has_the_middle_filled_in(tmp_path, tokens, prompt):
    server = InProcess(tmp_path, TEMPLATE, [*tokens, "<|file_sep|>"])
    for prefix in ("f(", ""):
        body = {"prompt": prefix, "suffix": ")\n"}
        assert server.prompt(body, COMPLETIONS) == prompt.format(prefix)
    ends = server.request(body, COMPLETIONS).stopping_parameters.stop_token_ids
    assert ends == [server.reference.token_to_id("<|file_sep|>")]


def test_a_suffix_gets_no_space_from_sentencepiece():
    tokenizer = load_tokenizer(FIXTURES / "mistral-embedding")
    assert tokenizer.vocabulary.encoder.adds_space
    assert b"".join(map(tokenizer.token_bytes, encode_as_continuation(tokenizer, "the end"))) == b"the end"


@pytest.mark.parametrize(("flag", "native", "openai"), [(None, 5, 20), (5, 5, 5), (0, 0, 0), (30, 30, 30)])
def test_the_most_top_tokens(tmp_path, flag, native, openai):
    server = InProcess(tmp_path, TEMPLATE, max_top_n_tokens=flag)
    for route, most, fields in (
        (GENERATE, native, lambda count: {"parameters": {"top_n_tokens": count}}),
        (CHAT_COMPLETIONS, openai, lambda count: {"top_logprobs": count}),
        (COMPLETIONS, openai, lambda count: {"logprobs": count}),
    ):
        assert server.request(BODIES[route] | fields(most), route).top_n_tokens == most
        with pytest.raises(ApiError, match="--max-top-n-tokens"):
            server.work(BODIES[route] | fields(most + 1), route)


@pytest.mark.parametrize(
    ("route", "fields", "flag"),
    [
        (COMPLETIONS, {"prompt": [1] * 9001}, "--max-input-tokens"),
        (COMPLETIONS, {"prompt": [1] * 9000, "max_tokens": 1000}, "--max-total-tokens"),
        (COMPLETIONS, {"prompt": list("abcde")}, "--max-client-batch-size"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 100}, "--max-concurrent-requests"),
        (COMPLETIONS, {"stop": list("abcde")}, "--max-stop-sequences"),
        (GENERATE, {"parameters": {"best_of": 3}}, "--max-best-of"),
        (GENERATE, {"parameters": {"truncate": 9001}}, "--max-input-tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_for_a_limit_names_its_flag(server, route, fields, flag):
    with pytest.raises(ApiError) as caught:
        server.work(BODIES[route] | fields, route)
    assert all(flag.encode() in dialect.refusal(caught.value).body for dialect in (TGI, OPENAI))


def test_unknown_fields_are_logged_once_and_within_a_bound():
    unknown, lines = UnknownFields(), []
    handler = logger.add(lines.append, format="{message}")
    value = {"inputs": "a", "colour": "secret", "unset": None, "parameters": {"top_k": 1, "a\nb": 1}}
    for given in (value, value, value | {f"{number}{'x' * 999}": 1 for number in range(2 * MOST_NAMES)}):
        unknown.report(read_as(GENERATE.body, given), given)
    logger.remove(handler)
    assert [line.split("'")[1] for line in lines[:3]] == ["colour", r"parameters.a\nb", "0" + "x" * 63]
    assert len(lines) == MOST_NAMES and "secret" not in "".join(lines)


def test_a_stop_token_ends_the_answer_and_is_left_out(tiny):
    def complete(**fields):
        body = {"prompt": "The ferry leaves", "max_tokens": 8, "temperature": 0} | fields
        (choice,) = tiny.http.post("/v1/completions", json=body).json()["choices"]
        return choice["text"], choice["finish_reason"]

    (a,), (b,) = (load_tokenizer(FIXTURES / "llama3-tied").encode(letter, False) for letter in "ab")
    fields = {"stop_token_ids": [a], "logit_bias": {a: 100, b: 50}}
    assert complete(**fields, ignore_eos=True) == ("", "stop")
    assert complete(**fields, min_tokens=2) == complete(**fields, min_tokens=2, guided_regex="[ab]+") == ("bb", "stop")


def test_the_openapi_document_declares_the_key(tiny):
    document = tiny.http.get("/api-doc/openapi.json").json()
    assert document["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    assert {"bearer": []} in document["paths"]["/generate"]["post"]["security"]
