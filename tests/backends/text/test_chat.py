import copy
import json

import pytest
import sentencepiece
import transformers

from tests.backends.checkpoints.folders import ABSENT, FIXTURES, copy_fixture, edit_json, refusal
from tests.backends.checkpoints.gguf_files import read_fixture, write_gguf
from tests.backends.text.samples import tokenizer_of
from tgi_backends.text.chat import Chat, TemplateError, load_chat
from tgi_backends.text.tokenizer import load_tokenizer

QUESTION = [{"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": " <b>Café</b>?\n"}]
TOOLS = [{"type": "function", "function": {"name": "z", "description": "<é> & 'a'", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "z", "arguments": {"b": 1, "a": "é"}}}
TOOL_TURNS = [
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "7"},
]
RICH_TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y') }}{{ documents }}{{ pad_token }}
{% if tools is not none %}
    {{ tools | tojson(indent=2) }}
{% endif %}
{% set seen = namespace(count=0) %}
{% for message in messages[::-1] | reverse %}
    {% if message.role == 'system' and skip_system %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}
{{ seen.count }} {{ message.content }}|{{ message.reasoning_content }}|{{ message.tool_call_id }}
    {% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}go{% endif %}
"""


def chat_of(folder, **keywords):
    return load_chat(folder, load_tokenizer(folder, **keywords), **keywords)


def with_template(source):
    return Chat(tokenizer_of("llama3-tied"), {"default": source}, {})


@pytest.mark.parametrize("name", ["llama3-tied", "qwen2-moe"])
@pytest.mark.parametrize("answer", [None, "It is", "It is "])
def test_prompts_are_those_of_transformers(name, answer):
    messages = QUESTION + ([{"role": "assistant", "content": answer}] if answer else [])
    before = copy.deepcopy(messages)
    prompt = chat_of(FIXTURES / name).render(messages)
    reference = transformers.AutoTokenizer.from_pretrained(FIXTURES / name)
    options = {"add_generation_prompt": not answer, "continue_final_message": bool(answer)}
    assert prompt.text == reference.apply_chat_template(messages, tokenize=False, **options)
    assert prompt.ids == reference.apply_chat_template(messages, return_dict=False, **options)
    assert messages == before


@pytest.mark.parametrize("given", [{}, {"tools": TOOLS, "skip_system": True}])
def test_every_feature_of_a_template_renders_as_in_transformers(given):
    reference = transformers.AutoTokenizer.from_pretrained(FIXTURES / "llama3-tied")
    expected = reference.apply_chat_template(
        QUESTION + TOOL_TURNS, chat_template=RICH_TEMPLATE, tokenize=False, add_generation_prompt=True, **given
    )
    assert with_template(RICH_TEMPLATE).render(QUESTION + TOOL_TURNS, **given).text == expected


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_found_as_transformers_saves_them(as_files, tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(folder)
    saved.chat_template = {"default": "plain", "tool_use": "tools"}
    saved.save_pretrained(folder, save_jinja_files=as_files)
    chat = chat_of(folder)
    assert (chat.source, chat.render(QUESTION).text, chat.render(QUESTION, TOOLS).text) == ("plain", "plain", "tools")


def test_later_places_for_a_template_win_over_earlier_ones(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    edit_json(folder / "chat_template.json", chat_template="json")
    assert chat_of(folder).render(QUESTION).text == "json"
    (folder / "chat_template.jinja").write_text("jinja\nfile\n", encoding="utf-8-sig", newline="\r\n")
    assert chat_of(folder).render(QUESTION).text == "jinja\nfile"
    edit_json(tmp_path / "other.json", chat_template="flag{{ eos_token }}", eos_token={"content": "<|eom_id|>"})
    assert chat_of(folder, config_path=tmp_path / "other.json").render(QUESTION).text == "flag<|eom_id|>"


def test_a_gguf_file_brings_its_template_and_gets_no_second_bos(tmp_path):
    metadata = read_fixture()[0] | {"tokenizer.chat_template": "{{ bos_token }}{{ eos_token }}"}
    assert chat_of(write_gguf(tmp_path / "model.gguf", metadata)).render(QUESTION).ids == [1, 2]


def test_baichuan_2_gives_the_ids_of_its_authors_code():
    cases = json.loads((FIXTURES / "baichuan2-13b" / "expected.json").read_text())["cases"]
    case = next(case for case in cases if "messages" in case)
    prompt = chat_of(FIXTURES / "baichuan2-13b").render(case["messages"])
    assert (prompt.text, prompt.ids) == (case["prompt"], case["input_ids"])


def test_baichuan_encodes_each_message_alone(tmp_path):
    folder = copy_fixture("baichuan-13b", tmp_path)
    edit_json(folder / "generation_config.json", user_token_id=195, assistant_token_id=196)
    encode = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode
    expected = [*encode(QUESTION[0]["content"]), 195, *encode(QUESTION[1]["content"]), 196]
    assert chat_of(folder).render(QUESTION).ids == expected
    assert chat_of(folder).render([*QUESTION, {"role": "assistant", "content": "It"}]).ids == expected + encode("It")
    with pytest.raises(TemplateError, match="one system message first"):
        chat_of(folder).render(QUESTION[::-1])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_fails_the_request(source, cause):
    with pytest.raises(TemplateError, match=cause):
        with_template(source).render(QUESTION)


def test_a_missing_template_fails_the_request_and_a_broken_one_the_start(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    edit_json(folder / "tokenizer_config.json", chat_template=ABSENT)
    with pytest.raises(TemplateError, match="no chat template"):
        chat_of(folder).render(QUESTION)
    edit_json(folder / "tokenizer_config.json", chat_template="\n{% if %}")
    assert "tokenizer_config.json has an error at line 2" in refusal(chat_of, folder)
