"""A chat in this process, whose model says a given text: the real grammar, text stream and parsers, with no engine."""

import json
from types import SimpleNamespace

import numpy as np

from tests.support.scripted_model import make_tokenizer
from tgi_backends.text.chat import load_chat
from tgi_backends.text.grammar import GrammarCompiler
from tgi_backends.text.stream import TextStream
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.openai.chat import read_conversation
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.backend.jobs import Job
from tgi_router.chat.events import CallArguments, CallStart, Text
from tgi_router.chat.reasoning.plan import plan_reasoning
from tgi_router.chat.rendering import render_conversation
from tgi_router.chat.replies import Reply
from tgi_router.chat.tools import plan_tools

QUESTION = {"role": "user", "content": "Which ferry?"}
STOP = {"type": "object", "properties": {"port": {"type": "string"}, "hours": {"type": "number"}}, "required": ["port"]}
FERRY = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Where from"},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string"},
        "car": {"type": "boolean"},
        "deck": {"type": "string", "enum": ["upper", "lower"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stops": {"type": "array", "items": STOP},
    },
    "required": ["port"],
}
# In another order than the schema's, with strings that look like other things.
BOOKING = {
    "stops": [{"hours": 1.5, "port": "a}, b"}, {"port": ""}],
    "car": True,
    "code": "12",
    "note": None,
    "seats": 2,
    "port": 'Å "x" <b>\n\\ {',
}
CALLS = [("ferry", BOOKING), ("ferry_times", {})]


def tools_of(**schemas):
    return [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in schemas.items()]


TOOLS = tools_of(ferry=FERRY, ferry_times=None)


def past_calls(calls, ids=("abcdefgh1", "abcdefgh2"), dump=lambda arguments: arguments):
    return [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": dump(arguments)}}
        for call_id, (name, arguments) in zip(ids, calls, strict=False)
    ]


class Model:
    def __init__(self, folder, template, **tokens):
        make_tokenizer(folder, template, **tokens)
        self.tokenizer = load_tokenizer(folder)
        self.chat = load_chat(folder, self.tokenizer)
        self._compiler = GrammarCompiler(self.tokenizer, self.tokenizer.vocab_size)

    def prompt(self, messages, **body):
        conversation = read_conversation(ChatRequest.model_validate({"messages": messages, "tools": TOOLS} | body))
        return render_conversation(self.chat, conversation, plan_tools(self.chat, conversation))[0]

    def says(self, text, stop=(), **body):
        """The content and the calls that a client gets, streamed or not. None if the grammar bars the text or ids."""
        conversation = read_conversation(ChatRequest.model_validate({"messages": [QUESTION], "tools": TOOLS} | body))
        plan = plan_tools(self.chat, conversation)
        settings = SimpleNamespace(separate_reasoning=False)
        service = SimpleNamespace(chat=self.chat, tokenizer=self.tokenizer, settings=settings)
        prompt = render_conversation(self.chat, conversation, plan)[0].text
        reasoning = plan_reasoning(service, conversation, prompt, free=not (plan.required or plan.answer))
        self.grammar = reasoning.wrap(plan.grammar(), plan.required) if reasoning else plan.grammar()
        ids = [*(self.tokenizer.encode(text, False) if isinstance(text, str) else text), self.tokenizer.eos_id]
        matcher, mask = self._compiler.compile(*self.grammar), np.zeros(self.tokenizer.vocab_size, np.int32)
        for token in ids:
            matcher.fill_mask(mask)
            if not mask[token // 32] >> token % 32 & 1:
                return None
            matcher.advance(token)

        stopping = {"stop_sequences": stop, "stop_until": plan.format.beginning}
        whole, streamed = (
            Reply(self.tokenizer, self._sequence(ids, stopping), False, plan, reasoning) for _ in range(2)
        )
        self.events = [event for update in streamed.take() for event in update.events]
        assert read_events(whole.whole().events) == read_events(self.events)
        return read_events(self.events)

    def _sequence(self, ids, stopping):
        (sequence,) = Job([pb.Request(stopping_parameters=stopping)]).sequences
        stream = TextStream(self.tokenizer, [], stopping["stop_sequences"], stopping["stop_until"])
        for token in ids:
            if not stream.stopped:
                sequence.tokens.append((token, 0.0, stream.push(token), token in self.tokenizer.special_ids))
        sequence.end = pb.GeneratedText(text=stream.text, finish_reason=pb.FINISH_REASON_EOS_TOKEN)
        return sequence


def read_events(events):
    """A reply's text, and the name and arguments of each call."""

    def arguments(number):
        return "".join(one.text for one in events if isinstance(one, CallArguments) and one.number == number)

    calls = [(one.name, json.loads(arguments(one.number))) for one in events if isinstance(one, CallStart)]
    return "".join(one.text for one in events if isinstance(one, Text)), calls
