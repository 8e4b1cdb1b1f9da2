"""What clients send, and what models write back."""

import json
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import tgi_router
from tests.fuzz.damage import damaged_bytes, damaged_value
from tests.fuzz.model_files import words_of
from tests.support.fixtures import FIXTURES
from tgi_backends.text.chat import load_chat
from tgi_backends.text.grammar import GrammarCompiler, GrammarError
from tgi_backends.text.stream import TextStream
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api import hosted
from tgi_router.api.dialects import OPENAI
from tgi_router.api.openai.chat import CHAT_COMPLETIONS
from tgi_router.api.openai.completions import COMPLETIONS
from tgi_router.api.tgi.generate import GENERATE
from tgi_router.api.tgi.tokenize import CHAT_TOKENIZE, TOKENIZE
from tgi_router.chat.events import CallArguments, CallStart, Text
from tgi_router.chat.tools import CallParser, ToolPlan
from tgi_router.chat.tools.formats import BARE, TAGGED
from tgi_router.chat.tools.markup import Markup
from tgi_router.http.bodies import parse_json, read_as
from tgi_router.http.errors import ApiError
from tgi_router.outputs.markers import StopFilter
from tgi_router.pipeline.routes import Deferred, Switch
from tgi_router.service import Service

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", 1]}, "b": {"$ref": "#/$defs/c"}, "d": {"type": "integer", "minimum": 1}},
    "required": ["a"],
    "$defs": {"c": {"type": "array", "items": {"anyOf": [{"type": "string", "pattern": "a+", "maxLength": 3}]}}},
}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "stop": ["a"], "logit_bias": {"1": 2}}
NATIVE = {"inputs": "a b", "parameters": SAMPLING | {"max_new_tokens": 4, "truncate": 9, "details": True}}
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "b", "tool_call_id": "1"},
]
TOOLS = {"messages": MESSAGES, "tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "auto"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
REQUESTS = [
    (GENERATE, NATIVE),
    (GENERATE, {"inputs": [1, 2], "parameters": {"grammar": {"type": "json", "value": SCHEMA}}}),
    (hosted.ROOT, {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "a+"}}}),
    (TOKENIZE, NATIVE),
    (CHAT_TOKENIZE, TOOLS | {"chat_template_kwargs": {"bos_token": "a"}}),
    (CHAT_COMPLETIONS, TOOLS),
    (CHAT_COMPLETIONS, TOOLS | FORMAT),
    (CHAT_COMPLETIONS, SAMPLING | FORMAT | {"messages": [{"role": "assistant", "content": "a"}], "n": 2}),
    (COMPLETIONS, SAMPLING | {"prompt": ["a", [1]], "echo": True, "logprobs": 1, "best_of": 2, "max_tokens": 3}),
    (hosted.INVOCATIONS, TOOLS),
    (hosted.VERTEX, {"instances": [NATIVE, {"messages": MESSAGES}]}),
]
KINDS = {pb.GRAMMAR_TYPE_JSON: "json", pb.GRAMMAR_TYPE_REGEX: "regex", pb.GRAMMAR_TYPE_LARK: "lark"}
KEYWORDS = ["allOf", "oneOf", "not", "const", "format", "minItems", "maxItems", "minLength", "multipleOf", "x-guidance"]


def up_to_the_shard(service, route, value):
    """Ends where the requests would be sent, after compiling their grammars as the shard would."""
    route = route.choose(service, value) if isinstance(route, Switch) else route
    work = route.translate(service, read_as(route.body, value))
    if isinstance(work, Deferred):
        work.work()
        return
    for request in (sequence.request for sequence in work.job.sequences):
        assert 0 < len(request.input_ids) < 999 and max(request.input_ids) < 576
        assert 0 < request.stopping_parameters.max_new_tokens <= 1000 - len(request.input_ids)
        if kind := KINDS.get(request.parameters.grammar_type):
            with suppress(GrammarError):
                grammars().compile(kind, request.parameters.grammar)


@cache
def tokenizer():
    return load_tokenizer(FIXTURES / "llama3-tied")


@cache
def grammars():
    return GrammarCompiler(tokenizer(), 576)


@cache
def shared():
    limits = {"max_best_of": 2, "max_stop_sequences": 4, "max_top_n_tokens": 5, "max_client_batch_size": 4}
    limits |= {"payload_limit": 2_000_000, "separate_reasoning": False}
    return {
        "settings": SimpleNamespace(model_id="a", max_concurrent_requests=9, disable_grammar_support=False, **limits),
        "model": SimpleNamespace(
            embeds=False,
            has_encoder=False,
            vision=None,
            adapter_ids=["a"],
            vocab_size=576,
            max_input_tokens=998,
            max_total_tokens=1000,
        ),
        "tokenizer": tokenizer(),
        "chat": load_chat(FIXTURES / "llama3-tied", tokenizer()),
    }


def request_bodies(dice, folder):
    route, value = dice.pick(REQUESTS)
    words = words_of(Path(tgi_router.__file__).parent / "api/openai") + KEYWORDS + [*SCHEMA, "#", "best_of", "stream"]
    body = json.dumps(damaged_value(dice, value, words)).encode()
    body = damaged_bytes(dice, body) if dice.below(16) == 15 else body
    service = SimpleNamespace(fingerprint="a", **shared())
    service.check_sequence_count = partial(Service.check_sequence_count, service)
    try:
        up_to_the_shard(service, route, parse_json(body))
    except ApiError as error:
        assert 400 <= error.status < 424
        assert len(OPENAI.refusal(error).body) < 2000, str(error)[:200]


def cut_up(dice, text):
    pieces = []
    while text:
        length = 1 + dice.below(9)
        pieces, text = [*pieces, text[:length]], text[length:]
    return pieces


def stop_strings(dice, folder):
    """Against a reader that takes one character at a time."""
    text, stops = dice.text("ab é😀", 16), [dice.pick("abé") + dice.text("ab é😀", 3) for _ in range(dice.below(4))]
    kept, before = text, text
    for end in reversed(range(len(text) + 1)):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            kept, before = text[:end], text[: end - max(map(len, found))]
    stop_filter = StopFilter(stops)
    assert (
        "".join(stop_filter.push(piece, False) for piece in cut_up(dice, text)) + stop_filter.push("", True) == before
    )
    stream = TextStream(tokenizer(), [], stops)
    assert "".join(map(stream.push, tokenizer().encode(text, False))) == kept
    assert stream.stopped == bool(stop_filter.stopped) == any(stop in text for stop in stops)


def tool_calls(dice, folder):
    """Calls come back as they were written, however the text is cut up. Any other text raises nothing."""
    form, names = dice.pick([TAGGED, BARE]), ["f", "ff", 'é"}']
    plan = ToolPlan(
        form, Markup(tokenizer(), [], {}), {name: {} for name in names}, required=False, several=True, answer=None
    )
    pieces = ["a", "{", "}", '"', "\\", "\n", "<", "<tool_call", "é"]
    calls = [(dice.pick(names), {dice.text(pieces, 3): [{"a": dice.text(pieces, 5)}]}) for _ in range(dice.below(3))]
    lead = "a" + dice.text(pieces, 4) if form is TAGGED or not calls else ""
    text = lead + (form.write(calls) if calls else "")
    parser = CallParser(plan)
    events = [event for piece in cut_up(dice, text) for event in parser.push(piece, False)] + parser.push("", True)
    texts = {event.number: "" for event in events if isinstance(event, CallStart)}
    for event in events:
        if isinstance(event, CallArguments):
            texts[event.number] += event.text
    assert [(one.name, json.loads(texts[one.number])) for one in events if isinstance(one, CallStart)] == calls
    assert "".join(event.text for event in events if isinstance(event, Text)) == lead
    parser = CallParser(plan)
    for piece in cut_up(dice, damaged_bytes(dice, text.encode()).decode(errors="replace")):
        parser.push(piece, False)


TARGETS = [request_bodies, stop_strings, tool_calls]
