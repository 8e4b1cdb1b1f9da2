"""Grammars in the engine: who waits for whom, and how they meet `min_new_tokens` and `stop`."""

import threading

import pytest

from tests.support.engines import collect, generate, request, running_engine
from tgi_backends.options.sampling import Grammar
from tgi_backends.text.grammar import GrammarCompiler


@pytest.fixture(scope="module")
def engine():
    with running_engine("llama3-tied") as running:
        yield running


def constrained(pattern, **options):
    return request([570, 294], 20, ignore_eos=False, grammar=Grammar("regex", pattern), **options)


def test_slow_grammars_are_compiled_once_and_hold_up_no_small_or_cached_one(engine, monkeypatch):
    cached = "c" + "|c" * 1100
    generate(engine, constrained(cached))
    compiled, released, real = [], threading.Event(), GrammarCompiler._compile

    def slowly(self, kind, source):
        compiled.append(source[0])
        assert len(source) < 10 or released.wait(60)
        return real(self, kind, source[0])

    monkeypatch.setattr(GrammarCompiler, "_compile", slowly)
    slow = [constrained(digit * 3000) for digit in "123456" for _ in range(4)]
    for one in slow:
        engine.add(one)
    assert [one.finish.text for one in generate(engine, constrained("a"), constrained(cached))] == ["a", "c"]
    for one in (slow[0], *slow[20:]):
        engine.cancel(one.id)
    assert engine.stats().waiting == 19
    released.set()
    assert "".join(one.finish.text for one in collect(engine, slow[1:20])) == "1112222333344445555"
    assert sorted(compiled) == list("12345a")


def test_min_new_tokens_holds_as_far_as_the_grammar_goes_on(engine):
    eager = {"logit_bias": {engine.tokenizer.eos_id: 100}}
    cases = [("~+", 0), ("~+", 7), ("~{1,3}", 7)]
    outputs = generate(engine, *(constrained(pattern, min_new_tokens=least, **eager) for pattern, least in cases))
    assert [one.finish[:2] for one in outputs] == [("eos_token", "~" * count) for count in (1, 7, 3)]


def test_stop_strings_count_only_before_their_limit(engine):
    texts = ["a<call>x y z", "a y<call>b"]
    outputs = generate(engine, *(constrained(text, stop=(" y",), stop_until="<call>") for text in texts))
    assert [one.finish.text for one in outputs] == ["a<call>x y z", "a y"]
