"""Prompts with images. tests/e2e/test_pictures.py compares them with a real processor's."""

import json
from dataclasses import replace

import pytest

from tests.support.scripted_model import make_tokenizer
from tgi_backends.common.errors import RequestError
from tgi_backends.specs.vision import VisionSpec
from tgi_backends.text.chat import load_chat
from tgi_backends.text.images import expand_prompt, prompt_between, read_data_url, split_markdown, truncated_ids
from tgi_backends.text.tokenizer import Tokenizer, load_tokenizer

ONLY_LISTS = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}<pic>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %};{% endfor %}"
)
IMAGE = {"type": "image"}


class Model:
    """Its tokenizer adds BOS, and does not call the image's tokens special."""

    def __init__(self, folder):
        self.folder = folder
        self.reference = make_tokenizer(folder, ONLY_LISTS, added=["<pic>", "<row>"])
        vocabulary = load_tokenizer(folder).vocabulary
        self.tokenizer = Tokenizer(replace(vocabulary, prefix=(self.reference.token_to_id("<s>"),)))
        self.vision = VisionSpec("test", self.reference.token_to_id("<row>"), "<pic>", marker="[<pic>]")

    def ids(self, *texts):
        return [token for text in texts for token in self.reference.encode(text).ids]

    def chat(self, *messages):
        turns = [{"role": role, "content": content} for role, content in messages]
        return load_chat(self.folder, self.tokenizer, vision=self.vision).render(turns)


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


def text(words):
    return {"type": "text", "text": words}


def test_each_placeholder_is_replaced_once_and_strings_become_lists(model):
    prompt = model.chat(("system", "Look"), ("user", [IMAGE, text("and"), IMAGE]))
    prompt = expand_prompt(prompt, ["<pic><row>", r"\1<row><row>"], model.vision)
    assert prompt.ids == model.ids(r"<s>system:Look;user:<pic><row>and\1<row><row>;")
    assert [token for token, _, _ in prompt.spans()] == prompt.ids


def test_a_typed_placeholder_or_image_token_stays_text(model):
    prompt = model.chat(("system", "<pic>"), ("user", [text("<row><p"), text("ic>"), IMAGE]))
    assert expand_prompt(prompt, ["<row>"], model.vision).ids == model.ids(
        "<s>", *"system:<pic>;user:<row><pic>", "<row>;"
    )
    with pytest.raises(RequestError, match="each of its 2 images, and has 1"):
        expand_prompt(prompt, ["<row>", "<row>"], model.vision)


def test_the_processors_template_wins_and_its_bos_is_not_doubled(model):
    (model.folder / "processor_config.json").write_text(json.dumps({"chat_template": "<s>{{ messages[0].content }}"}))
    assert model.chat(("user", "Hi")).ids == model.ids("<s>Hi")
    assert load_chat(model.folder, model.tokenizer).source == ONLY_LISTS


def test_rewrites_can_move_bos(model):
    vision = replace(
        model.vision, marker="", rewrites=((r"(?s)(.*<row>)(.*)", "\\1<s>\\2\n"),), adds_special_tokens=False
    )
    assert prompt_between(model.tokenizer, ["", "Hi"], ["<row><row>"], vision).ids == model.ids("<row><row><s>Hi\n")
    assert prompt_between(model.tokenizer, ["Hi"], [], vision).ids == model.ids("<s>Hi")


def test_truncation_drops_only_text_before_the_first_image(model):
    prompt = prompt_between(model.tokenizer, ["abc", "d"], ["<row><row>"], model.vision)
    for size, kept in ((None, "abc"), (9, "abc"), (8, "bc"), (6, "")):
        assert truncated_ids(model.tokenizer, prompt, "abc", size) == model.ids(f"<s>{kept}[<row><row>]d")
    for size in range(1, 6):
        with pytest.raises(RequestError, match="would cut an image"):
            truncated_ids(model.tokenizer, prompt, "abc", size)


def test_markdown():
    assert split_markdown("a![](u)![](v_(1).png) ![alt](w) ![](") == (["a", "", " ![alt](w) ![]("], ["u", "v_(1).png"])
    assert split_markdown("![](" * 200_000)[1] == []  # a pattern that backtracks would not end


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,+/+/+w==",
        " DATA:;BASE64,+/+/\n+w",
        "data:image/jpg;name=a.jpg;base64,-_-_-w",
        "data:image/png;base64,%2B/%2b/+w%3D%3D",
        "data:image/png,%FB%FF%BF%FB",
    ],
)
def test_data_urls_as_programs_write_them(url):
    assert read_data_url(url) == b"\xfb\xff\xbf\xfb"


@pytest.mark.parametrize(
    "url", ["data:image/png;base64", "data:;base64,b'AAAA'", "data:;base64,A", "data:;base64,\ud800"]
)
def test_broken_data_urls(url):
    with pytest.raises(RequestError, match="base64"):
        read_data_url(url)
