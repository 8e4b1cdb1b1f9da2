"""Flan-T5 through the launcher and under TGI's protocol. The text's shape is that of TGI's `Seq2SeqLM`."""

import math
import re
from types import SimpleNamespace

import httpx
import pytest
from openai import BadRequestError, OpenAI, UnprocessableEntityError
from text_generation import Client
from text_generation.errors import ValidationError
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tests.adapter.client import Router
from tests.launcher.running import BIN, Launcher, Running
from tests.routers.programs import programs
from tests.support.fixtures import TOLERANCE
from tgi_backends.hub.locate import locate_model

pytestmark = pytest.mark.slow
PROMPT = "Translate to German: My name is Arthur, and I live by the sea."


@pytest.fixture(scope="module")
def folder():
    return locate_model("google/flan-t5-small")


@pytest.fixture(scope="module")
def reference(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)

    def answer(truncate=512):
        fed = tokenizer(PROMPT, truncation=True, max_length=truncate, return_tensors="pt")
        output = model.generate(**fed, max_new_tokens=30, output_logits=True, return_dict_in_generate=True)
        ids = output.sequences[0, 1:].tolist()
        return SimpleNamespace(
            length=fed.input_ids.numel(),
            ids=ids,
            logprobs=[float(logits.log_softmax(-1).max()) for logits in output.logits],
            texts=[piece.replace("▁", " ") for piece in tokenizer.convert_ids_to_tokens(ids)],
            text=tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False),
        )

    return answer


@pytest.fixture(scope="module")
def expected(reference):
    return reference()


@pytest.fixture(scope="module")
def server(folder):
    with Launcher(folder).wait_until_healthy() as running:
        yield running
        assert running.errors() == []


@pytest.fixture
def openai(server):
    return OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


def assert_details_are_tgis(url, expected):
    answer = Client(url, timeout=60).generate(PROMPT, max_new_tokens=30, decoder_input_details=True)
    details = answer.details
    assert (answer.generated_text, details.finish_reason) == (expected.text, "eos_token")
    assert [(token.id, token.text, token.logprob) for token in details.prefill] == [(0, "<pad>", None)]
    assert [(token.id, token.text) for token in details.tokens] == list(zip(expected.ids, expected.texts, strict=True))
    assert [token.logprob for token in details.tokens] == pytest.approx(expected.logprobs, abs=TOLERANCE)


def test_only_the_first_token_has_the_leading_space(server, expected):
    assert "".join(expected.texts) == f" {expected.text}</s>"
    assert_details_are_tgis(server.url, expected)
    events = list(Client(server.url).generate_stream(PROMPT, max_new_tokens=30, return_full_text=True))
    assert [event.token.text for event in events] == expected.texts
    assert events[-1].generated_text == PROMPT + expected.text


def test_stop_strings_truncation_and_a_grammar(server, reference, expected):
    stopped = server.generate(PROMPT, stop=[expected.texts[2]])
    assert stopped["generated_text"] == "".join(expected.texts[:3])[1:]
    assert stopped["details"]["finish_reason"] == "stop_sequence"
    assert server.generate(PROMPT, truncate=7, max_new_tokens=30)["generated_text"] == reference(7).text
    ruled = server.generate(PROMPT, grammar={"type": "regex", "value": "(yes|no) [0-9]{2}"})
    assert re.fullmatch("(yes|no) [0-9]{2}", ruled["generated_text"])


def test_the_input_and_the_output_share_one_limit(server):
    assert httpx.get(f"{server.url}/info").json()["max_total_tokens"] == 1024
    assert server.generate("sea " * 1021 + "sea", max_new_tokens=1)["details"]["generated_tokens"] == 1
    with pytest.raises(ValidationError, match=r"must be <= 1024\. Given: 1023 `inputs` tokens and 2"):
        Client(server.url).generate("sea " * 1021 + "sea", max_new_tokens=2)


@pytest.mark.parametrize("echo", [False, True])
def test_completions(openai, expected, echo):
    fields = {"model": "t5", "prompt": PROMPT, "max_tokens": 30, "temperature": 0, "echo": echo}
    whole, chunks = openai.completions.create(**fields), list(openai.completions.create(**fields, stream=True))
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == PROMPT * echo + expected.text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.length, len(expected.ids))


def test_a_completions_offsets_and_stop_strings(openai, expected):
    fields = {"model": "t5", "prompt": PROMPT, "max_tokens": 30, "temperature": 0, "stop": expected.texts[2]}
    [choice] = openai.completions.create(**fields, logprobs=1).choices
    streamed = "".join(chunk.choices[0].text for chunk in openai.completions.create(**fields, stream=True))
    assert choice.text == streamed == "".join(expected.texts[:2])[1:]
    assert choice.logprobs.text_offset[:2] == [len(PROMPT), len(PROMPT) + len(expected.texts[0]) - 1]


def test_what_it_cannot_answer_is_refused(openai):
    with pytest.raises((BadRequestError, UnprocessableEntityError), match="no logprobs for the prompt"):
        openai.completions.create(model="t5", prompt=PROMPT, echo=True, logprobs=1)
    with pytest.raises((BadRequestError, UnprocessableEntityError), match="chat template"):
        openai.chat.completions.create(model="t5", messages=[{"role": "user", "content": PROMPT}])


def test_as_tgis_router_drives_a_shard(folder, reference, expected):
    with Running([BIN / "text-generation-server", "serve", folder, "--uds-path", "tmp/shard"]) as shard:
        socket = shard.tmp / "shard-0"
        shard.wait_until(socket.exists, "the socket")
        router = Router(socket, 3)
        assert router.start(max_prefill_tokens=4096).max_total_tokens == 1024
        first = router.prefill(1, router.request(1, PROMPT, 30, prefill_logprobs=True))
        router.decode_to_end(first, router.prefill(2, router.request(2, PROMPT, 30, truncate=7)))
        assert shard.errors() == []
    for number, answer in ((1, expected), (2, reference(7))):
        assert (router.ids(number), router.finish(number).text) == (answer.ids, answer.text)
    prefill = router.generations[1][0].prefill_tokens
    assert (prefill.ids, prefill.texts, math.isnan(prefill.logprobs[0])) == ([0], ["<pad>"], True)


@pytest.mark.parametrize("program", programs("TGI_ROUTER"))
def test_under_tgis_router(folder, expected, program):
    with Launcher(folder, "--router", program).wait_until_healthy() as launcher:
        assert_details_are_tgis(launcher.url, expected)
