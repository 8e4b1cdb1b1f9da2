"""The routes without a server or a model: a test says what the shard would have generated."""

import json
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import orjson

from tests.support.scripted_model import make_tokenizer
from tgi_backends.options.schema import Options
from tgi_backends.text.chat import load_chat
from tgi_backends.text.grammar import GrammarCompiler
from tgi_backends.text.stream import TextStream
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_proto.sampling import from_wire
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.openai.chat import CHAT_COMPLETIONS
from tgi_router.http.bodies import read_as
from tgi_router.service import Service


class InProcess:
    def __init__(self, folder, template, special=None, **settings):
        self.reference = make_tokenizer(folder, template, special=special)
        self.tokenizer = tokenizer = load_tokenizer(folder)
        limits = {"vocab_size": tokenizer.vocab_size, "max_input_tokens": 9000, "max_total_tokens": 9999}
        self.service = SimpleNamespace(
            settings=Options(**settings),
            model=SimpleNamespace(embeds=False, has_encoder=False, adapter_ids=[], vision=None, **limits),
            tokenizer=tokenizer,
            chat=load_chat(folder, tokenizer),
            fingerprint="test",
        )
        self.service.check_sequence_count = partial(Service.check_sequence_count, self.service)
        self._grammars = GrammarCompiler(tokenizer, tokenizer.vocab_size)

    def work(self, body, route=CHAT_COMPLETIONS):
        return route.translate(self.service, read_as(route.body, body))

    def request(self, body, route=CHAT_COMPLETIONS):
        return self.work(body, route).job.sequences[0].request

    def prompt(self, body, route=CHAT_COMPLETIONS):
        return self.reference.decode(self.request(body, route).input_ids[:], skip_special_tokens=False)

    def allows(self, body, text, route=CHAT_COMPLETIONS):
        """Whether the request's grammar, if it has one, lets the model say the text and end."""
        if not (grammar := from_wire(self.request(body, route), {"grammar": None})["grammar"]):
            return True
        matcher, mask = self._grammars.compile(*grammar), np.zeros(64, np.int32)
        for token in self._ids(text):
            matcher.fill_mask(mask)
            if not int(mask[token // 32]) >> token % 32 & 1:
                return False
            matcher.advance(token)
        return True

    def chat(self, body, text, cached_tokens=0):
        """The answer if the model says the text, which the grammar must allow and a stream must agree with."""
        assert self.allows(body, text)
        whole, stream = self.work(body), self.work(body | {"stream": True, "stream_options": {"include_usage": True}})
        list(self._generate(whole.job, text, cached_tokens))
        answer = json.loads(orjson.dumps(whole.write().content))
        sent = b"".join(stream.write() for _ in self._generate(stream.job, text, cached_tokens))
        *chunks, last = (json.loads(line.removeprefix(b"data: ")) for line in sent.split(b"\n\n")[:-1])
        (choice,), deltas = answer["choices"], [chunk["choices"][0]["delta"] for chunk in chunks]
        assert (last["usage"], chunks[-1]["choices"][0]["finish_reason"]) == (answer["usage"], choice["finish_reason"])
        for key in ("content", "reasoning_content"):
            assert "".join(delta.get(key, "") for delta in deltas) == (choice["message"].get(key) or "")
        for key in ("name", "arguments"):
            streamed = "".join(delta.get("function_call", {}).get(key, "") for delta in deltas)
            assert streamed == choice["message"].get("function_call", {}).get(key, "")
        return answer

    def whole(self, body, text, route):
        """The answer of any route, not streamed."""
        assert self.allows(body, text, route)
        work = self.work(body, route)
        list(self._generate(work.job, text, 0))
        return json.loads(orjson.dumps(work.write().content))

    def streamed(self, body, text, tokens_at_once, route=CHAT_COMPLETIONS):
        """The bytes of a stream whose tokens come in groups, without its ids and its time."""
        work = self.work(body | {"stream": True, "stream_options": {"include_usage": True}}, route)
        counts = enumerate(self._generate(work.job, text, 0), start=1)
        sent = b"".join(work.write() for count, _ in counts if not (count % tokens_at_once and work.job.unfinished))
        return re.sub(rb'"id":"[\w-]+"|"created":\d+', b"", sent)

    def _ids(self, text):
        return [*self.reference.encode(text).ids, self.tokenizer.eos_id]

    def _generate(self, job, text, cached_tokens):
        """Yields after each token."""
        (sequence,), ids = job.sequences, self._ids(text)
        sequence.cached_tokens = cached_tokens
        stopping = sequence.request.stopping_parameters
        stream = TextStream(self.tokenizer, [], stopping.stop_sequences, stopping.stop_until)
        for count, token in enumerate(ids, start=1):
            sequence.tokens.append((token, 0.0, stream.push(token), token in self.tokenizer.special_ids))
            if count == len(ids) or stream.stopped:
                reason = pb.FINISH_REASON_STOP_SEQUENCE if stream.stopped else pb.FINISH_REASON_EOS_TOKEN
                sequence.end = pb.GeneratedText(text=stream.text, generated_tokens=count, finish_reason=reason)
                job.unfinished = 0
            yield
            if sequence.end:
                return
