import json

import pytest
import sentencepiece
import tokenizers
import transformers

from tests.backends.checkpoints.folders import ABSENT, FIXTURES, copy_fixture, edit_json, refusal
from tests.backends.checkpoints.gguf_files import read_fixture, write_gguf
from tests.backends.text.samples import GGUF_VOCAB, NAMES, needs_gguf_vocab, texts, tokenizer_of
from tgi_backends.text.tokenizer import load_tokenizer


def assert_same_ids(ours, reference, extra=()):
    for text in texts(extra=extra):
        assert ours.encode(text) == reference.encode(text), repr(text)


@pytest.mark.parametrize("name", NAMES)
def test_prompts_give_the_ids_of_the_reference(name):
    for case in json.loads((FIXTURES / name / "expected.json").read_text())["cases"]:
        if "messages" not in case:
            assert tokenizer_of(name).encode(case["prompt"]) == case["input_ids"]


@pytest.mark.parametrize("name", ["llama3-tied", "qwen2-moe"])
def test_ids_text_and_offsets_are_those_of_transformers(name):
    ours, reference = tokenizer_of(name), transformers.AutoTokenizer.from_pretrained(FIXTURES / name)
    for text in [*texts(extra=["<|eot_id|>", "<|im_end|>"]), "long text " * 200]:
        expected = reference(text, return_offsets_mapping=True)
        ids = expected["input_ids"]
        assert ours.encode(text) == ids
        assert ours.encode_with_offsets(text) == [
            (i, *span) for i, span in zip(ids, expected["offset_mapping"], strict=True)
        ]
        for skip in (False, True):
            assert ours.decode(ids, skip) == reference.decode(ids, skip_special_tokens=skip)
    assert [ours.token_text(token) for token in range(ours.vocab_size)] == [
        reference.decode([token]) for token in range(len(reference))
    ]


@pytest.mark.parametrize("name", ["baichuan-13b", "baichuan2-13b"])
def test_baichuan_encodes_each_stretch_between_special_tokens_alone(name):
    ours = tokenizer_of(name)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(FIXTURES / name / "tokenizer.model"))
    for text in texts(extra=["<reserved_102>"]):
        ids = reference.encode(text)
        assert ours.encode(f"{text}</s>{text}") == [*ids, 2, *ids]
        assert ours.decode(ids) == reference.decode(ids)
        spans = ours.encode_with_offsets(f"<s>{text}")
        assert [span[0] for span in spans] == [1, *ids]
        assert "".join(f"<s>{text}"[start:stop] for _, start, stop in spans) == f"<s>{text}"


@pytest.mark.parametrize("source", ["baichuan-7b", "baichuan2-13b"])
def test_a_llama_with_only_a_sentencepiece_model_gives_the_ids_of_transformers(source, tmp_path):
    folder = copy_fixture(source, tmp_path, model_type="llama", auto_map=ABSENT, tokenizer_class=ABSENT)
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_same_ids(load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder), ["</s>"])


def test_tokens_added_to_a_sentencepiece_model_are_matched(tmp_path):
    folder = copy_fixture("baichuan-7b", tmp_path)
    edit_json(folder / "added_tokens.json", **{"<|end|>": 768, "<plain>": 769})
    edit_json(folder / "special_tokens_map.json", eos_token="<|end|>")
    edit_json(folder / "tokenizer_config.json", add_bos_token=ABSENT)
    ours = load_tokenizer(folder)
    assert (ours.encode("<plain><|end|>"), ours.eos_id, ours.eos_ids) == ([1, 769, 768], 768, {2, 768})
    assert ours.decode([769, 768], skip_special=True) == "<plain>"


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_vocab_and_merges_give_the_ids_of_transformers(kind, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(FIXTURES / "qwen2-moe" / "tokenizer.json"))
    backend.model.save(str(tmp_path))
    added = {i: {"content": token.content, "special": True} for i, token in backend.get_added_tokens_decoder().items()}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind, added_tokens_decoder=added)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    merges = tmp_path / "merges.txt"
    merges.write_text(merges.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_ids(load_tokenizer(tmp_path), reference, ["<|im_end|>"])


@pytest.mark.parametrize("name", ["llama3-tied", "qwen2-moe", "beacon-llama"])
def test_a_tokenizer_saved_again_by_transformers_gives_its_ids(name, tmp_path):
    folder = copy_fixture(name, tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    ours = load_tokenizer(folder)
    assert_same_ids(ours, transformers.AutoTokenizer.from_pretrained(folder), ["</s>"])
    assert ours.eos_ids == tokenizer_of(name).eos_ids


def test_truncation_keeps_the_end_and_the_added_tokens():
    ours = tokenizer_of("mistral-embedding")
    plain = ours.encode("the sea and the sky above it", add_special_tokens=False)
    assert ours.encode("the sea and the sky above it", truncate=5) == [1, *plain[-3:], 2]
    assert ours.encode("the sea and the sky above it", False, truncate=5) == plain[-5:]
    assert ours.encode("the sea and the sky above it", truncate=999) == [1, *plain, 2]
    assert ours.encode("the sea", truncate=1) == [2]


def test_padding_and_truncation_saved_in_the_file_are_ignored(tmp_path):
    path = str(copy_fixture("llama3-tied", tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(3)
    backend.enable_padding(length=50)
    backend.save(path)
    assert_same_ids(load_tokenizer(tmp_path / "llama3-tied"), tokenizer_of("llama3-tied"))


@pytest.mark.parametrize("name", ["baichuan2-13b", "qwen2-moe"])
def test_what_is_not_text_does_no_harm(name):
    ours = tokenizer_of(name)
    assert ours.decode([ours.vocab_size, 10**9, -1]) == ours.token_text(ours.vocab_size) == ""
    assert ours.decode(ours.encode("a\ud83d\0b")) == "a\ufffd\0b"


def test_every_listed_eos_ends_an_answer():
    assert (tokenizer_of("llama3-tied").eos_id, tokenizer_of("llama3-tied").eos_ids) == (575, {571, 574, 575})


@pytest.mark.parametrize(("name", "file"), [("llama3-tied", "tokenizer.json"), ("baichuan-7b", "tokenizer.model")])
def test_a_bad_tokenizer_file_is_named(name, file, tmp_path):
    path = copy_fixture(name, tmp_path) / file
    for content in (path.read_bytes()[:999], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(content)
        assert str(path) in refusal(load_tokenizer, path.parent)
    path.unlink()
    assert "has no tokenizer" in refusal(load_tokenizer, path.parent)


@needs_gguf_vocab
@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_gguf_vocabularies_give_the_ids_of_llama_cpp(name):
    path = GGUF_VOCAB / f"ggml-vocab-{name}.gguf"
    ours = load_tokenizer(path)
    inputs = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(inputs, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert (ours.encode(text, add_special_tokens=False), ours.decode(ids)) == (ids, text)


@pytest.mark.parametrize(("name", "pre", "eos"), [("llama3-tied", "llama-bpe", 575), ("qwen2-moe", "qwen2", 562)])
def test_a_byte_level_gguf_vocabulary_equals_its_source(name, pre, eos, tmp_path):
    source = json.loads((FIXTURES / name / "tokenizer.json").read_text())
    plain, added = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get), source["added_tokens"]
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": plain + [token["content"] for token in added],
        "token_type": [1] * len(plain) + [3] * len(added),
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in source["model"]["merges"]],
        "bos_token_id": len(plain),
        "eos_token_id": eos,
    }
    path = write_gguf(tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    ours = load_tokenizer(path)
    assert_same_ids(ours, transformers.AutoTokenizer.from_pretrained(FIXTURES / name), ["<|eot_id|>", "<|im_end|>"])
    assert ours.eos_ids == tokenizer_of(name).eos_ids


@pytest.mark.parametrize(("changes", "key"), [({"model": "bert"}, "model"), ({"model": "gpt2", "pre": "new"}, "pre")])
def test_an_unknown_gguf_tokenizer_is_refused_by_key(changes, key, tmp_path):
    metadata = read_fixture()[0] | {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    assert f"tokenizer.ggml.{key}" in refusal(load_tokenizer, write_gguf(tmp_path / "model.gguf", metadata))
