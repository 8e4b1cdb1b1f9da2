"""The tokenizer that a GGUF file carries in its metadata."""

from pathlib import Path

from tokenizers import AddedToken, normalizers

from tgi_backends.checkpoints.sources.gguf_file import read_gguf_part
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import read_json
from tgi_backends.common.settings import Settings
from tgi_backends.text.fast_encoder import FastEncoder, byte_level_bpe
from tgi_backends.text.folder_vocabulary import token_content
from tgi_backends.text.piece_encoder import ModelProto, Piece, PieceEncoder, TrainerSpec
from tgi_backends.text.vocabulary import Encoder, Vocabulary

# From llama.cpp's name for a pre-tokenizer to the `split` of `byte_level_bpe`.
_SPLITS = {
    "gpt-2": "gpt2",
    "smollm": "digits",
    "starcoder": "digits",
    "llama-bpe": "llama3",
    "llama3": "llama3",
    "llama-v3": "llama3",
    "falcon3": "llama3",
    "deepseek-r1-qwen": "qwen2",
    "pixtral": "tekken",
    **{name: name for name in ("qwen2", "tekken", "dbrx", "gpt-4o", "deepseek-llm", "deepseek-coder", "deepseek-v3")},
}
_SPLITS_WITH_BOS = ("llama3", "tekken")
_BAICHUAN2_TOKENS = 125696
_ID_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_PIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
# A GGUF file names only one EOS token, though the model may have several. So these also end an answer.
_END_TOKENS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<EOT>",
    "<end_of_turn>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
# Phi-3's other added tokens swallow the white space after them.
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def read_gguf_vocabulary(path: Path, config_path: Path | None) -> Vocabulary:
    metadata = Settings(read_gguf_part(path).metadata, str(path))
    architecture, given = metadata.word("general.architecture"), metadata.under("tokenizer.ggml.")
    if given.word("model") not in ("llama", "gpt2"):
        given.refuse("model", "only files with a SentencePiece (llama) or byte-level (gpt2) tokenizer are supported")
    is_pieces = given.word("model") == "llama"
    tokens = given.items("tokens")
    if not tokens or not isinstance(tokens[0], str):
        given.refuse("tokens", "convert the model again with its tokenizer")
    kinds = given.items("token_type") or [Piece.NORMAL] * len(tokens)
    if len(kinds) != len(tokens):
        given.refuse("token_type", f"it must have one entry for each of the {len(tokens)} tokens")

    named_ids = dict(_PIECE_IDS) if is_pieces else {}
    for name, key in _ID_KEYS.items():
        if given.values.get(f"{key}_token_id") in range(len(tokens)):  # "none" is written as -1, signed or not
            named_ids[name] = int(given.values[f"{key}_token_id"])
    if config_path:
        chosen = read_json(config_path)
        named_ids |= {
            name: tokens.index(token) for name in _ID_KEYS if (token := token_content(chosen.get(name))) in tokens
        }
    if "eos_token" not in named_ids:
        given.refuse("eos_token_id", "set it to the id of the token that ends an answer")
    ends = [named_ids["eos_token"], *given.integers("eot_token_id"), *given.integers("eom_token_id")]
    end_tokens = (*_END_TOKENS, "<eos>") if architecture.startswith("gemma") else _END_TOKENS
    ends += [tokens.index(token) for token in end_tokens if token in tokens]

    special = {token_id for token_id, kind in enumerate(kinds) if kind in (Piece.UNKNOWN, Piece.CONTROL)}
    special |= {token_id for token_id in ends if token_id < len(tokens)}
    strips = is_pieces and architecture == "phi3"
    literals = {
        token_id: AddedToken(
            token, special=token_id in special, normalized=False, rstrip=strips and token not in _PHI3_UNSTRIPPED
        )
        for token_id, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if token and (token_id in special or kind == Piece.USER_DEFINED)
    }
    # Baichuan's files do not say that its tokenizers add no BOS, nor that Baichuan 2's adds no space.
    is_baichuan = architecture == "baichuan"
    adds_space = given.flag("add_space_prefix", not (is_baichuan and len(tokens) >= _BAICHUAN2_TOKENS))
    try:
        encoder = _pieces(given, tokens, kinds, literals, adds_space) if is_pieces else _merges(given, tokens, literals)
    except LoadError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more exact
        raise LoadError(f"The tokenizer in {path} is invalid ({str(error)[:200]}). Convert the model again.") from None

    usually_adds_bos = not is_baichuan if is_pieces else _SPLITS[given.word("pre")] in _SPLITS_WITH_BOS
    adds_bos = given.flag("add_bos_token", usually_adds_bos)
    if adds_bos and "bos_token" not in named_ids:
        given.refuse("bos_token_id", "set it to the id of the token that begins a text")
    return Vocabulary(
        encoder,
        prefix=(named_ids["bos_token"],) if adds_bos else (),
        suffix=(named_ids["eos_token"],) if given.flag("add_eos_token") else (),
        special_ids=frozenset(special),
        eos_ids=tuple(dict.fromkeys(token_id for token_id in ends if token_id < len(tokens))),
        named_tokens={name: tokens[token_id] for name, token_id in named_ids.items()},
    )


def _pieces(
    given: Settings, tokens: list[str], kinds: list[int], literals: dict[int, AddedToken], adds_space: bool
) -> Encoder:
    scores = given.items("scores") or [0.0] * len(tokens)
    model = ModelProto()
    model.trainer_spec.model_type = TrainerSpec.BPE
    model.trainer_spec.byte_fallback = kinds.count(Piece.BYTE) == 256
    model.normalizer_spec.add_dummy_prefix = adds_space
    model.normalizer_spec.remove_extra_whitespaces = False
    # sentencepiece insists on exactly one unknown token, on all bytes or none, and on distinct pieces.
    unknown = kinds.index(Piece.UNKNOWN) if Piece.UNKNOWN in kinds else min(literals)
    seen: set[str] = set()
    for token_id, (token, score, kind) in enumerate(zip(tokens, scores, kinds, strict=True)):
        if not token or token in seen or "\0" in token:
            token, kind = f"[unused{token_id}]", Piece.CONTROL
        elif (
            token_id in literals
            or kind == Piece.UNUSED
            or (kind == Piece.BYTE and not model.trainer_spec.byte_fallback)
        ):
            kind = Piece.CONTROL
        seen.add(token)
        model.pieces.add(piece=token, score=score, type=Piece.UNKNOWN if token_id == unknown else kind)
    return PieceEncoder(model, literals)


def _merges(given: Settings, tokens: list[str], literals: dict[int, AddedToken]) -> Encoder:
    if given.word("pre") not in _SPLITS:
        given.refuse("pre", f"only {', '.join(_SPLITS)} are supported. Serve the model's safetensors files instead")
    split = _SPLITS[given.word("pre")]
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in given.items("merges"))]
    backend = byte_level_bpe({token: token_id for token_id, token in enumerate(tokens)}, merges, split)
    if split == "qwen2":  # as Qwen's own tokenizer does
        backend.normalizer = normalizers.NFC()
    backend.add_tokens(list(literals.values()))
    return FastEncoder(backend, given.origin)
