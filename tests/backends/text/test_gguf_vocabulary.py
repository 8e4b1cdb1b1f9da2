"""What a GGUF file's tokenizer does by the name of its split or its architecture."""

import pytest
import tokenizers
from gguf import TokenType

from tests.backends.checkpoints.gguf_files import read_fixture, write_gguf
from tgi_backends.text.tokenizer import load_tokenizer

TEXT = "I'LL payMe  12345 for a.b/\n\n (naïve) 你好かな x=ა! "
# As llama.cpp's patterns cut it.
WORDS = {
    "falcon3": "I|'LL| payMe| | |123|45| for| a|.b|/\n\n| (|naïve|)| 你好かな| x|=ა|!| ",
    "dbrx": "I|'LL| payMe| | |123|45| for| a|.b|/\n\n| (|naïve|)| 你好かな| x|=ა|!| ",
    "deepseek-r1-qwen": "I|'LL| payMe| | |1|2|3|4|5| for| a|.b|/\n\n| (|naïve|)| 你好かな| x|=ა|!| ",
    "tekken": "I|'LL| pay|Me| | |1|2|3|4|5| for| a|.b|/\n\n| (|naïve|)| 你好かな| x|=ა|!| ",
    "gpt-4o": "I'LL| pay|Me| | |123|45| for| a|.b|/\n\n| (|naïve|)| 你好かな| x|=ა|!| ",
    "deepseek-llm": "I|'|LL| payMe|  |12345| for| a|.|b|/|\n|\n| (|na|ï|ve|)| |你好かな| x|=|ა|!| ",
    "deepseek-coder": "I|'|LL| payMe|  |1|2|3|4|5| for| a|.|b|/|\n|\n| (|naïve|)| |你好かな| x|=|ა|!| ",
    "deepseek-v3": "I|'LL| payMe|  |123|45| for| a|.b|/\n\n| (|naïve|)| |你好かな| x|=|ა|!| ",
}


def byte_level(path, pre):
    """A vocabulary of all bytes, and of one word that no merge builds."""
    tokens = ["<s>", "</s>", "word", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    fields = {"model": "gpt2", "pre": pre, "tokens": tokens, "bos_token_id": 0, "eos_token_id": 1}
    return load_tokenizer(write_gguf(path, {f"tokenizer.ggml.{key}": value for key, value in fields.items()}))


@pytest.mark.parametrize("pre", WORDS)
def test_text_is_cut_into_the_words_of_llama_cpp(pre, tmp_path):
    ours = byte_level(tmp_path / "model.gguf", pre)
    cut = tokenizers.Tokenizer.from_str(ours.vocabulary.encoder.to_json()).pre_tokenizer.pre_tokenize_str(TEXT)
    assert "|".join(TEXT[start:stop] for _, (start, stop) in cut) == WORDS[pre]
    assert (ours.encode("word") == [0, 2]) == (pre in ("falcon3", "tekken"))  # a BOS, and no merging


def with_tokens(path, architecture, *added):
    metadata, kind = read_fixture()[0], "tokenizer.ggml.token_type"
    first = len(metadata[kind])
    metadata["tokenizer.ggml.tokens"] += added
    metadata["tokenizer.ggml.scores"] += [0.0] * len(added)
    metadata[kind] += [int(TokenType.USER_DEFINED)] * len(added)
    tokenizer = load_tokenizer(write_gguf(path, metadata | {"general.architecture": architecture}))
    return tokenizer, list(range(first, first + len(added)))


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
def test_only_phi3s_added_tokens_swallow_white_space(architecture, tmp_path):
    ours, _ = with_tokens(tmp_path / "model.gguf", architecture, "<|user|>", "<|endoftext|>")
    assert (ours.encode("<|user|>\n the") == ours.encode("<|user|>the")) == (architecture == "phi3")
    assert ours.encode("<|endoftext|>\nthe") != ours.encode("<|endoftext|>the")


def test_gemma_ends_at_either_of_its_end_tokens(tmp_path):
    ours, ids = with_tokens(tmp_path / "model.gguf", "gemma3", "<eos>", "<end_of_turn>", "<start_of_turn>")
    assert [token in ours.eos_ids for token in ids] == [True, True, False]
