"""The tokenizer of a folder in Hugging Face's layout, as any release of transformers saves it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import (
    FETCH_AGAIN,
    is_present,
    open_binary,
    read_json,
    read_optional_json,
    read_text,
)
from tgi_backends.common.settings import Settings, folder_settings
from tgi_backends.text.fast_encoder import FastEncoder, byte_level_bpe
from tgi_backends.text.piece_encoder import ModelProto, Piece, PieceEncoder
from tgi_backends.text.tekken import read_tekken
from tgi_backends.text.vocabulary import Encoder, Vocabulary

_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_PIECE_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_T5_DEFAULTS = {
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "add_eos_token": True,
    "extra_ids": 100,
}
_MOST_SENTINELS = 10_000
_BYTE_LEVEL_DEFAULTS = {"eos_token": "<|endoftext|>"}


def tokenizer_settings(folder: Path, config_path: Path | None) -> Settings:
    """The folder's tokenizer_config.json, overridden by the file of --tokenizer-config-path."""
    settings = folder_settings(folder, "tokenizer_config.json")
    if config_path is None:
        return settings
    return Settings({**settings.values, **read_json(config_path)}, str(config_path))


def token_content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, Mapping) else token
    return content if isinstance(content, str) and content else None


def read_folder_vocabulary(folder: Path, config_path: Path | None) -> Vocabulary:
    settings = tokenizer_settings(folder, config_path)
    sources = [settings.values]
    if not settings.has("added_tokens_decoder"):  # saved before transformers 4.34, when special_tokens_map.json won
        sources.append(read_optional_json(folder / "special_tokens_map.json"))
        sources.append(read_json(config_path) if config_path else {})
    # The first conversions of LLaMA have "" for every special token, which stands for the usual one.
    given = [(key, value) for source in sources for key, value in source.items()]
    blank = {key for key, value in given if _is_blank_token(value)}
    settings = Settings({key: value for key, value in given if not _is_blank_token(value)}, settings.origin)
    model = folder_settings(folder, "config.json")
    kind = settings.word("tokenizer_class", model.word("tokenizer_class", model.word("model_type")))
    # Only these classes heed `add_bos_token`; the others go by tokenizer.json alone.
    like_llama = kind.startswith(("llama", "codellama", "baichuan", "mistral", "mixtral"))
    settings = settings.with_defaults(**_PIECE_DEFAULTS if like_llama else {})

    if is_present(folder / "tokenizer.json"):
        with _parsing(folder / "tokenizer.json") as path:
            backend = tokenizers.Tokenizer.from_str(read_text(path))
        if like_llama and "bos_token" in blank and backend.token_to_id("<s>") is not None:
            settings = settings.with_defaults(add_bos_token=True)  # the file was converted with no BOS, or with UNK
        return _from_backend(backend, path, settings, like_llama)
    if is_present(folder / "tokenizer.model"):
        converted = like_llama and "baichuan" not in kind
        return _from_pieces(folder / "tokenizer.model", settings.with_defaults(**_PIECE_DEFAULTS), converted)
    if is_present(folder / "spiece.model"):
        return _from_pieces(folder / "spiece.model", settings.with_defaults(**_T5_DEFAULTS), converted=False)
    if is_present(folder / "vocab.json"):
        settings = settings.with_defaults(**_BYTE_LEVEL_DEFAULTS)
        return _from_backend(_read_merges(folder, settings, kind), folder / "vocab.json", settings, heeds_bos=True)
    if is_present(folder / "tekken.json"):
        with _parsing(folder / "tekken.json") as path:
            backend = read_tekken(path)
        return _from_backend(backend, path, settings.with_defaults(**_PIECE_DEFAULTS, add_bos_token=True), True)
    raise LoadError(
        f"{folder} has no tokenizer. Add the model's tokenizer.json, tokenizer.model, spiece.model or tekken.json, "
        "or its vocab.json and merges.txt."
    )


def _is_blank_token(token: Any) -> bool:
    return (token.get("content") if isinstance(token, Mapping) else token) == ""


@contextmanager
def _parsing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except LoadError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more exact
        raise LoadError(f"{path} is not a valid tokenizer ({str(error)[:200]}). {FETCH_AGAIN}") from None


def _read_merges(folder: Path, settings: Settings, kind: str) -> tokenizers.Tokenizer:
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [(left, right) for left, _, right in (line.partition(" ") for line in lines) if right]
    merges = merges[1:] if lines[0].startswith("#version") else merges
    qwen = kind.startswith("qwen")
    with _parsing(folder / "vocab.json") as path:
        backend = byte_level_bpe(
            read_json(path), merges, "qwen2" if qwen else "gpt2", settings.flag("add_prefix_space")
        )
    if qwen:
        backend.normalizer = normalizers.NFC()
    return backend


def _from_backend(backend: tokenizers.Tokenizer, path: Path, settings: Settings, heeds_bos: bool) -> Vocabulary:
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token_id, token in sorted(_added_tokens(path.parent, settings).items()):
        if token.content not in present:
            backend.add_tokens([token])
            if backend.token_to_id(token.content) != token_id:
                settings.refuse("added_tokens_decoder", f"{token.content!r} cannot have the id {token_id} in {path}")
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    known = [content for content in _special_tokens(settings) if backend.token_to_id(content) is not None]
    backend.add_special_tokens([content for content in known if content not in present])
    encoder = FastEncoder(backend, str(path))

    # Encoding any text shows which special tokens the tokenizer puts before and after it.
    framed = backend.encode("a")
    own = [place for place, sequence in enumerate(framed.sequence_ids) if sequence is not None] or [len(framed.ids)]
    prefix, suffix = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]
    if heeds_bos and settings.has("add_bos_token"):
        prefix = _asked_for(encoder, settings, "bos")
    if settings.flag("add_eos_token") or (heeds_bos and settings.has("add_eos_token")):
        suffix = _asked_for(encoder, settings, "eos")
    flagged = {token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special}
    return _vocabulary(path.parent, settings, encoder, prefix, suffix, flagged)


def _from_pieces(path: Path, settings: Settings, converted: bool) -> Vocabulary:
    """`converted` is for Llama's kind, where transformers overrides some of SentencePiece's rules."""
    folder = path.parent
    with _parsing(path), open_binary(path) as file:
        model = ModelProto.FromString(file.read())
        if not model.pieces:
            raise ValueError("it has no pieces")
        if converted:
            model.normalizer_spec.add_dummy_prefix = settings.flag("add_prefix_space", True)
            model.normalizer_spec.remove_extra_whitespaces = False
        special = _special_tokens(settings)
        literals = {
            token_id: AddedToken(piece.piece, special=is_special, normalized=False)
            for token_id, piece in enumerate(model.pieces)
            if (is_special := piece.piece in special or piece.type == Piece.CONTROL)
            or (converted and piece.type == Piece.USER_DEFINED)
        }
        # T5's sentinels follow the pieces, from the last to the first.
        sentinels = reversed(range(settings.integer("extra_ids", 0, least=0, most=_MOST_SENTINELS)))
        for token_id, number in enumerate(sentinels, len(model.pieces)):
            literals[token_id] = AddedToken(f"<extra_id_{number}>", special=True, normalized=False)
        literals |= _added_tokens(folder, settings)
        encoder = PieceEncoder(model, literals, space_once=not settings.flag("legacy", True))
    bos = token_content(settings.values.get("bos_token"))
    prefix = _asked_for(encoder, settings, "bos", default=bos is not None and encoder.find(bos) is not None)
    flagged = {token_id for token_id, token in literals.items() if token.special}
    return _vocabulary(folder, settings, encoder, prefix, _asked_for(encoder, settings, "eos"), flagged)


def _vocabulary(
    folder: Path, settings: Settings, encoder: Encoder, prefix: list[int], suffix: list[int], flagged: set[int]
) -> Vocabulary:
    ids = {content: found for content in _special_tokens(settings) if (found := encoder.find(content)) is not None}
    named = {name: content for name, content in _named_tokens(settings).items() if content in ids}
    generation = folder_settings(folder, "generation_config.json")
    source = generation if generation.has("eos_token_id") else folder_settings(folder, "config.json")
    eos_ids = [ids[named["eos_token"]]] if "eos_token" in named else []
    bos = ids.get(named.get("bos_token", ""))
    # Configs of the first LLaMA conversions count from UNK, so what they call EOS is the tokenizer's BOS.
    is_shifted = bos and (source.values.get("bos_token_id"), source.values.get("eos_token_id")) == (bos - 1, bos)
    if source.values.get("eos_token_id") != -1 and not (is_shifted and eos_ids):
        eos_ids += source.integers("eos_token_id")
    if not eos_ids:
        settings.refuse("eos_token", "set it to the token that ends an answer")
    special_ids = frozenset({*flagged, *ids.values()})
    return Vocabulary(encoder, tuple(prefix), tuple(suffix), special_ids, tuple(dict.fromkeys(eos_ids)), named)


def _asked_for(encoder: Encoder, settings: Settings, end: str, default: bool = False) -> list[int]:
    """The BOS or EOS id, if `add_bos_token` or `add_eos_token` asks for it. `end` is "bos" or "eos"."""
    if not settings.flag(f"add_{end}_token", default):
        return []
    content = token_content(settings.values.get(f"{end}_token"))
    token_id = encoder.find(content) if content else None
    if token_id is None:
        settings.refuse(f"{end}_token", f"add_{end}_token is true, so set it to a token of the vocabulary")
    return [token_id]


def _named_tokens(settings: Settings) -> dict[str, str]:
    extra = settings.values.get("extra_special_tokens")
    tokens = {name: settings.values.get(name) for name in _NAMES} | (extra if isinstance(extra, dict) else {})
    return {name: content for name, token in tokens.items() if (content := token_content(token))}


def _special_tokens(settings: Settings) -> list[str]:
    listed = settings.items("additional_special_tokens") + settings.items("extra_special_tokens")
    return [*_named_tokens(settings).values(), *filter(None, map(token_content, listed))]


def _added_tokens(folder: Path, settings: Settings) -> dict[int, AddedToken]:
    listed = settings.section("added_tokens_decoder").values
    entries = {key: entry for key, entry in listed.items() if not _is_blank_token(entry)}
    if not entries:
        special = _special_tokens(settings)
        older = folder_settings(folder, "added_tokens.json")
        entries = {
            str(older.integer(content, least=0)): {"content": content, "special": content in special}
            for content in older.values
            if content
        }
    tokens = {}
    for key, entry in entries.items():
        if not key.isdecimal() or not isinstance(entry, Mapping) or not token_content(entry):
            settings.refuse("added_tokens_decoder", f"its entry {key!r} must be an id with a content")
        flags = Settings(entry, f"added token {key} of {settings.origin}")
        tokens[int(key)] = AddedToken(
            entry["content"],
            normalized=flags.flag("normalized", not flags.flag("special")),
            **{flag: flags.flag(flag) for flag in ("special", "lstrip", "rstrip", "single_word")},
        )
    return tokens
