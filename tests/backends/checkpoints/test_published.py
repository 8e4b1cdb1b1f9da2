"""Checkpoints with the faults that published ones have."""

import base64
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.backends.checkpoints.folders import FIXTURES, copy_fixture, edit_json, kvargs, load, refusal, values
from tests.support.engines import generate, ids, request, running_engine
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_adapter.model_files import check_found
from tgi_backends.hub.identity import Fingerprint
from tgi_backends.hub.locate import Found
from tgi_backends.options.schema import Options
from tgi_backends.planning.check import check_model
from tgi_backends.text.export import export_tokenizer
from tgi_backends.text.tokenizer import load_tokenizer

TEXT = "The sea, the sky\n\n  and 1234 naïve 海 waves"
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}


def test_a_baichuan_of_unknown_generation_says_so_and_takes_a_flag():
    folder = FIXTURES / "baichuan-13b"
    [note] = check_model(kvargs(folder)).notes
    assert "--baichuan-generation" in note and not load(folder).spec.norm_head
    for generation in (1, 2):
        checkpoint = load(folder, baichuan_generation=generation)
        assert (checkpoint.spec.norm_head, checkpoint.notes) == (generation == 2, ())
    assert not load(FIXTURES / "baichuan2-13b", baichuan_generation=1).spec.norm_head
    assert "no effect" in load(FIXTURES / "llama3-tied", baichuan_generation=2).notes[0]


@pytest.mark.parametrize(
    ("code", "is_second"), [("class NormHead(nn.Module):", True), ("class MLP(nn.Module):", False), (None, True)]
)
def test_baichuans_code_or_else_its_tokenizer_tells_its_generation(code, is_second, tmp_path):
    folder = copy_fixture("baichuan-13b", tmp_path)
    pieces = sentencepiece_model_pb2.ModelProto(pieces=[{}] * 125696)
    (folder / "tokenizer.model").write_bytes(pieces.SerializeToString())
    if code:
        (folder / "modeling_baichuan.py").write_text(code)
    checkpoint = load(folder)
    assert (checkpoint.spec.norm_head, checkpoint.notes) == (is_second, ())


@pytest.mark.parametrize("form", ["text", "object", "map", "converted"])
def test_the_first_llama_conversions_get_the_special_tokens_of_their_vocabulary(form, tmp_path):
    folder = tmp_path / "llama"
    folder.mkdir()
    reference = SentencePieceProcessor(str(FIXTURES / "baichuan-7b/tokenizer.model"))
    if form == "converted":
        export_tokenizer(FIXTURES / "baichuan-7b", folder)
    else:
        shutil.copy(FIXTURES / "baichuan-7b/tokenizer.model", folder)
    blank = dict.fromkeys(("bos_token", "eos_token", "unk_token"), {"content": ""} if form == "object" else "")
    edit_json(folder / ("special_tokens_map.json" if form == "map" else "tokenizer_config.json"), **blank)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LLaMATokenizer")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, bos_token_id=0, eos_token_id=1, pad_token_id=-1)
    ours = load_tokenizer(folder)
    assert (ours.encode("the sea")[0], ours.eos_ids) == (reference.bos_id(), {reference.eos_id()})


def split(folder, count, extra=()):
    """Replaces model.safetensors by parts 1 and 2 of `count`. Returns where each tensor is."""
    state = load_file(folder / "model.safetensors") | dict(extra)
    places = {name: f"model-0000{1 + place % 2}-of-0000{count}.safetensors" for place, name in enumerate(state)}
    for part in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == part}, folder / part)
    (folder / "model.safetensors").unlink()
    return places


@pytest.mark.parametrize("count", [2, 4])
def test_a_left_over_index_is_passed_over_if_the_files_hold_the_whole_model(count, tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    names = split(folder, count)
    stale = {name: f"model-0000{1 + place % 4}-of-00004.safetensors" for place, name in enumerate(names)}
    edit_json(folder / "model.safetensors.index.json", weight_map=stale)
    assert torch.equal(values(load(folder), "embed"), values(load(FIXTURES / "llama3-tied"), "embed"))
    assert Fingerprint.take(folder).changes() == []
    (folder / f"model-00002-of-0000{count}.safetensors").unlink()
    assert f"model-00002-of-0000{count}.safetensors" in refusal(load, folder)


def test_a_value_head_is_passed_over(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    split(folder, 2, VALUE_HEAD)
    save_file(VALUE_HEAD, folder / "value_head.safetensors")
    assert check_model(kvargs(folder)).problems == []


def test_transformers_gets_parts_that_have_no_index_and_a_value_head(tmp_path):
    model, prompt = make_model(tmp_path, hidden_act="mish", tie_word_embeddings=True), random_prompt(9)
    split(tmp_path, 2, VALUE_HEAD)
    assert load(tmp_path).no_family
    with running_engine(tmp_path) as engine:
        assert ids(generate(engine, request(prompt, 4))[0]) == greedy(model, prompt, 4)[0]


@pytest.fixture
def tekken(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)]
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    edit_json(folder / "config.json", eos_token_id=2)
    edit_json(
        folder / "tekken.json",
        config={"pattern": r" ?\p{L}+|\p{N}|\s+|.", "default_vocab_size": 540, "default_num_special_tokens": 30},
        vocab=[{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
        special_tokens=[{"rank": i, "token_str": text} for i, text in enumerate(("<unk>", "<s>", "</s>", "[INST]"))],
    )
    return folder


def test_tekken_gives_the_ids_of_transformers(tekken):
    text = f"[INST]{TEXT}{(FIXTURES / 'README.md').read_text()}</s>"
    expected = MistralConverter(str(tekken / "tekken.json")).converted().encode(text).ids
    for _ in ("with its list of special tokens", "without"):
        ours = load_tokenizer(tekken)
        assert (ours.encode(text), ours.decode(expected), ours.eos_ids) == ([1, *expected], text, {2})
        edit_json(tekken / "tekken.json", special_tokens=None)


def test_check_opens_the_tokenizer(tekken):
    def problems():
        return check_found(Found(tekken), Options(model_id=str(tekken), kernels="cpu")).problems

    assert problems() == []
    edit_json(tekken / "tekken.json", config={})
    assert "tekken.json is not a valid tokenizer" in problems()[0]
    (tekken / "tekken.json").unlink()
    assert "has no tokenizer" in problems()[0]
