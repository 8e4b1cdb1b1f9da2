"""T5's published tokenizers. The reference is their tokenizer.json, which transformers 4, and so TGI, use unchanged."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

from tests.backends.text.samples import texts
from tgi_backends.text.export import export_tokenizer
from tgi_backends.text.tokenizer import load_tokenizer

T5, FLAN = "google-t5/t5-small", "google/flan-t5-small"
# Without joined and combining characters, which the two libraries normalise differently.
TEXTS = [
    text for text in texts(extra=["<extra_id_0>", "<extra_id_99>", "</s>"]) if not {"\u200d", "\u0301"} & set(text)
]


def folder_with(folder, repository, *names):
    for name in names:
        shutil.copy(hf_hub_download(repository, name), folder)
    return folder


def published(repository):
    return tokenizers.Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


@pytest.mark.parametrize("repository", [T5, FLAN])
def test_eos_is_appended_and_outlasts_truncation_from_the_left(repository, tmp_path):
    ours = load_tokenizer(folder_with(tmp_path, repository, "tokenizer.json", "tokenizer_config.json"))
    reference = published(repository)
    for most in (999, 4):
        reference.enable_truncation(most, direction="left")
        for text in ["Ends in a space ", *TEXTS]:
            assert ours.encode(text, truncate=most) == reference.encode(text).ids, repr(text)


@pytest.mark.parametrize("others", [(), ("tokenizer_config.json",)])
def test_spiece_model_alone_and_its_export(others, tmp_path):
    ours, reference = load_tokenizer(folder_with(tmp_path, T5, "spiece.model", *others)), published(T5)
    export_tokenizer(tmp_path, tmp_path / "out")
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    assert (ours.special_ids, ours.eos_ids) == (reference.get_added_tokens_decoder().keys(), {1})
    for text in TEXTS:
        ids = reference.encode(text).ids
        assert ours.encode(text) == exported.encode(text).ids == ids, repr(text)
        assert ours.decode(ids, skip_special=True) == reference.decode(ids)


def test_mt5_has_no_sentinels_after_its_pieces(tmp_path):
    (folder_with(tmp_path, T5, "spiece.model") / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 0}))
    ours, reference = load_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))
    assert ours.vocab_size == reference.vocab_size()
    assert ours.encode("a <extra_id_0>") == reference.encode("a <extra_id_0>", add_eos=True)
