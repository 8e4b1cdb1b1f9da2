import json
import shutil

import pytest
import tokenizers
import transformers

from tests.backends.checkpoints.folders import FIXTURES, copy_fixture, edit_json, refusal
from tests.backends.text.samples import GGUF_VOCAB, NAMES, needs_gguf_vocab, texts
from tests.support.vision import make_vision_model
from tgi_backends.checkpoints.layout import PREPROCESSOR
from tgi_backends.text.export import export_tokenizer
from tgi_backends.text.tokenizer import load_tokenizer

REAL = [
    pytest.param(GGUF_VOCAB / f"ggml-vocab-{name}.gguf", marks=needs_gguf_vocab)
    for name in ("llama-spm", "baichuan", "gpt-2")
]


def assert_equivalent(path, out):
    export_tokenizer(path, out)
    ours, exported = load_tokenizer(path), tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    for text in texts(400, extra=["</s>", "<reserved_102>", "<|im_end|>", " " * 37]):
        ids = ours.encode(text)
        assert exported.encode(text).ids == ids, repr(text)
        assert exported.decode(ids, skip_special_tokens=True) == ours.decode(ids, skip_special=True)


@pytest.mark.parametrize("path", [*(FIXTURES / name for name in NAMES), *REAL], ids=lambda path: path.name)
def test_the_exported_tokenizer_is_equivalent(path, tmp_path):
    assert_equivalent(path, tmp_path)
    merges = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["merges"]
    assert all(isinstance(merge, str) for merge in merges)


def test_a_sentencepiece_model_with_one_leading_space_is_exported(tmp_path):
    folder = copy_fixture("baichuan-7b", tmp_path)
    edit_json(folder / "tokenizer_config.json", legacy=False, added_tokens_decoder={768: {"content": "<|im_end|>"}})
    assert_equivalent(folder, tmp_path / "out")


def test_transformers_loads_baichuans_export_and_chats_with_it(tmp_path):
    export_tokenizer(FIXTURES / "baichuan2-13b", tmp_path)
    cases = json.loads((FIXTURES / "baichuan2-13b" / "expected.json").read_text())["cases"]
    case = next(case for case in cases if "messages" in case)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = exported.apply_chat_template(case["messages"], add_generation_prompt=True, return_dict=False)
    assert ids == case["input_ids"]


@pytest.fixture
def llama4(tmp_path):
    return make_vision_model(tmp_path / "llama4", "llama4").folder


def read(path):
    return json.loads(path.read_text())


def test_a_vision_models_export_has_the_settings_by_which_the_router_finds_images(llama4, tmp_path):
    assert_equivalent(llama4, out := tmp_path / "out")
    named = {"processor_class": "Llama4Processor"}
    assert read(out / "config.json") == read(llama4 / "config.json")
    assert read(out / PREPROCESSOR) == read(llama4 / PREPROCESSOR) | named
    original, exported = map(transformers.AutoTokenizer.from_pretrained, (llama4, out))  # as the router loads it
    assert exported.encode("<|image|>a 12") == original.encode("<|image|>a 12")

    (llama4 / PREPROCESSOR).unlink()
    (llama4 / "processor_config.json").write_text(json.dumps({"image_processor": {"processor_class": None}}))
    export_tokenizer(llama4, out)
    assert read(out / PREPROCESSOR) == {"max_patches": transformers.Llama4ImageProcessor().max_patches} | named


def test_a_model_that_takes_no_images_leaves_no_settings_of_an_earlier_export(llama4, tmp_path):
    blind = shutil.copytree(llama4, tmp_path / "blind", ignore=shutil.ignore_patterns(PREPROCESSOR))
    for model in (FIXTURES / "baichuan-7b", FIXTURES / "gguf-llama3-tied", blind):
        export_tokenizer(llama4, out := tmp_path / "out")
        export_tokenizer(model, out)
        assert {path.name for path in out.iterdir()} == {"tokenizer.json", "tokenizer_config.json"}


def test_a_config_beside_weights_is_kept(llama4, tmp_path):
    text = copy_fixture("llama3-tied", tmp_path)
    for model, other in ((llama4, text), (text, llama4)):
        before = read(other / "config.json")
        export_tokenizer(model, other)
        assert read(other / "config.json") == before


def test_the_models_own_folder_is_never_written(tmp_path):
    folder = copy_fixture("baichuan-7b", tmp_path)
    assert "own folder" in refusal(export_tokenizer, folder, folder)
