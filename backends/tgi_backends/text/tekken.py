"""Mistral's `tekken.json`, which ranks byte strings as tiktoken does, as a byte-level BPE."""

import base64
from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

from tgi_backends.common.files import read_json
from tgi_backends.text.fast_encoder import BYTE_OF

# Files of before version 7 do not list their special tokens.
_FIRST_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_SPELLING = {byte: character for character, byte in BYTE_OF.items()}


def read_tekken(path: Path) -> tokenizers.Tokenizer:
    """The special tokens have the first ids. The file has more ranks than the model has ids left for."""
    file = read_json(path)
    config = file["config"]
    named = {token["rank"]: token["token_str"] for token in file.get("special_tokens") or ()}
    named = named or dict(enumerate(_FIRST_SPECIAL_TOKENS.split()))
    size = config["default_vocab_size"]
    if not 0 < size - config["default_num_special_tokens"] <= len(file["vocab"]) or size > 2 * len(file["vocab"]):
        raise ValueError("its sizes do not fit its vocabulary")
    special = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(config["default_num_special_tokens"])]
    ids = {
        base64.b64decode(token["token_bytes"]).decode("latin-1").translate(_SPELLING): len(special) + token["rank"]
        for token in file["vocab"][: size - len(special)]
    }
    vocabulary = {token: token_id for token_id, token in enumerate(special)} | ids
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, _merges(ids), ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(config["pattern"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return backend


def _merges(ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Any two tokens that spell a third may merge, as early as that one ranks."""
    pairs = [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return sorted(pairs, key=lambda pair: (ids[pair[0] + pair[1]], ids[pair[0]]))
