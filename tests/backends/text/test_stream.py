import json
import random

import pytest

from tests.backends.checkpoints.folders import FIXTURES
from tests.backends.text.samples import NAMES, texts, tokenizer_of
from tgi_backends.text.stream import TextStream

KINDS = ["baichuan2-13b", "beacon-llama", "llama3-tied"]


def pushed(stream, ids):
    return [stream.push(token, last=place == len(ids) - 1) for place, token in enumerate(ids)]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "mistral-embedding"])
def test_streamed_text_is_the_references_continuation(name):
    for case in json.loads((FIXTURES / name / "expected.json").read_text())["cases"]:
        stream = TextStream(tokenizer_of(name), case["input_ids"])
        assert "".join(pushed(stream, case["generated_ids"])) == stream.text == case["text"]


@pytest.mark.parametrize("name", KINDS)
def test_no_character_is_broken_and_no_space_lost_wherever_the_prompt_ends(name):
    tokenizer = tokenizer_of(name)
    for text in texts(40):
        ids = tokenizer.encode("x" + text, add_special_tokens=False)
        for cut in range(1, len(ids)):
            stream = TextStream(tokenizer, ids[:cut])
            assert tokenizer.decode(ids[:cut]).rstrip("\ufffd") + "".join(pushed(stream, ids[cut:])) == "x" + text


@pytest.mark.parametrize("name", KINDS)
def test_the_text_is_always_the_joined_texts_of_ordinary_tokens(name):
    tokenizer, generator = tokenizer_of(name), random.Random(0)
    for _ in range(300):
        ids = generator.choices([*range(tokenizer.vocab_size + 5), *[tokenizer.eos_id] * 50], k=8)
        stream = TextStream(tokenizer, [], stop=["e", "t "])
        pieces = zip(ids, pushed(stream, ids), strict=True)
        assert "".join(text for token, text in pieces if token not in tokenizer.special_ids) == stream.text


@pytest.mark.parametrize("name", ["baichuan2-13b", "llama3-tied"])
def test_the_text_ends_with_the_stop_string_that_ends_first(name):
    tokenizer, generator = tokenizer_of(name), random.Random(0)
    for text in texts()[1:]:
        stops = [text[start : start + generator.randint(1, 6)] for start in generator.choices(range(len(text)), k=2)]
        stream = TextStream(tokenizer, tokenizer.encode(text), [*stops, "", "never"])
        pushed(stream, tokenizer.encode(text, add_special_tokens=False))
        expected = next(text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
        assert (stream.stopped, stream.text) == (True, expected)


def test_a_special_token_shows_its_name_and_can_be_a_stop_string():
    stream = TextStream(tokenizer_of("qwen2-moe"), [], stop=["<|im_start|>"])
    assert (stream.push(560), stream.stopped) == ("<|endoftext|>", False)
    assert (stream.push(561), stream.stopped, stream.text) == ("<|im_start|>", True, "")


def test_flushing_gives_up_on_half_a_character():
    tokenizer = tokenizer_of("llama3-tied")
    stream = TextStream(tokenizer, [])
    assert stream.push(tokenizer.encode("😀", add_special_tokens=False)[0]) == ""
    assert (stream.flush(), stream.flush(), stream.text) == ("\ufffd", "", "\ufffd")
