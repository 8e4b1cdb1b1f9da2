"""Grammars through the shard's methods, over a real engine."""

import threading

from tests.support.engines import running_engine
from tests.support.fixtures import cases
from tgi_adapter.service import ShardService
from tgi_backends.text.grammar import GrammarCompiler
from tgi_proto.v3 import generate_pb2 as pb

CASE = cases("llama3-tied")[0]


def prefill(service, number, **parameters):
    request = pb.Request(
        id=number,
        input_ids=CASE["input_ids"],
        parameters={"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1, **parameters},
        stopping_parameters={"max_new_tokens": len(CASE["generated_ids"])},
    )
    return service.Prefill(pb.PrefillRequest(batch=pb.Batch(id=number, requests=[request], size=1)), 3)


def finish(service, answer):
    generations = list(answer.generations)
    while answer.HasField("batch"):
        answer = service.Decode(pb.DecodeRequest(batches=[answer.batch]), 3)
        generations += answer.generations
    return generations


def test_a_schema_that_is_still_compiling_stops_no_other_request(monkeypatch):
    begun, released, gave_up, real = threading.Event(), threading.Event(), threading.Event(), GrammarCompiler.compile

    def compile_when_released(*args):
        begun.set()
        if not released.wait(60):
            gave_up.set()
        return real(*args)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_when_released)
    with running_engine("llama3-tied") as engine:
        service = ShardService(engine, "unused")
        constrained = prefill(service, 0, grammar_type=pb.GRAMMAR_TYPE_JSON, grammar='{"const": 7}')
        assert begun.wait(60)
        plain = finish(service, prefill(service, 1))
        released.set()
        assert not gave_up.is_set()
        assert [token for generation in plain for token in generation.tokens.ids] == CASE["generated_ids"]
        assert finish(service, constrained)[-1].generated_text.text == "7"
