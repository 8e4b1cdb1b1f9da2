"""Encoding with the sentencepiece library."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from tgi_backends.common.errors import LoadError
from tgi_backends.text.vocabulary import SPACE_MARK, Encoder, Span, piece_bytes

_MESSAGES: Any = sentencepiece_model_pb2  # built at import, where a type checker cannot see them
ModelProto, TrainerSpec = _MESSAGES.ModelProto, _MESSAGES.TrainerSpec
Piece = ModelProto.SentencePiece


class PieceEncoder(Encoder):
    """`literals` are added tokens, such as <s>. They are matched first, and each stretch between them is encoded alone.

    SentencePiece may put a space before every stretch. With `space_once` (transformers' `legacy=False`), it does so
    only at the very start of a text, and only if no space is there.
    """

    def __init__(self, model: Any, literals: Mapping[int, AddedToken], space_once: bool = False) -> None:
        self.model = model
        self.adds_space = model.normalizer_spec.add_dummy_prefix
        self.size = max(len(model.pieces), max(literals, default=-1) + 1)
        self._literals = literals
        self.added = {
            token_id: piece.piece for token_id, piece in enumerate(model.pieces) if piece.type == Piece.USER_DEFINED
        } | {token_id: token.content for token_id, token in literals.items()}
        self._literal_ids = {token.content: token_id for token_id, token in literals.items()}
        self._pattern = re.compile(_any_of(list(self._literal_ids)) or "(?!)")
        self._space_once = space_once and self.adds_space
        self._processor = self._unspaced = SentencePieceProcessor(model_proto=model.SerializeToString())
        if self._space_once:
            unspaced = ModelProto()
            unspaced.CopyFrom(model)
            unspaced.normalizer_spec.add_dummy_prefix = False
            self._unspaced = SentencePieceProcessor(model_proto=unspaced.SerializeToString())

    def ids(self, text: str) -> list[int]:
        ids: list[int] = []
        for start, stop, literal in self._stretches(text, self._pattern.finditer(text)):
            ids += self._processor_at(text, start).encode(text[start:stop]) if literal is None else [literal]
        return ids

    def spans(self, text: str) -> list[Span]:
        return self.spans_with_only(text, frozenset(), {})

    def spans_with_only(self, text: str, controls: frozenset[int], real: Mapping[int, int]) -> list[Span]:
        matches = (
            match
            for match in self._pattern.finditer(text)
            if match.start() in real or self._literal_ids[match[0]] not in controls
        )
        spans: list[Span] = []
        for start, stop, literal in self._stretches(text, matches):
            if literal is not None:
                spans.append((literal, start, stop))
                continue
            found = self._processor_at(text, start).encode(text[start:stop], return_type="offset_mapping")
            spans += [
                (token_id, start + first, start + last)
                for token_id, (first, last) in zip(found["ids"], found["offsets"], strict=True)
            ]
        return spans

    def find(self, token: str) -> int | None:
        token_id = self._processor.piece_to_id(token)
        return self._literal_ids.get(token, token_id if self._processor.id_to_piece(token_id) == token else None)

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self._literals:
            return self._literals[token_id].content.replace(SPACE_MARK, " ").encode()
        return piece_bytes(self.model.pieces[token_id].piece) if token_id < len(self.model.pieces) else b""

    def to_json(self) -> str:
        spec = self.model.normalizer_spec
        # SentencePiece keeps these whole but, unlike literals, puts no space after them.
        whole = [
            piece.piece
            for piece in self.model.pieces
            if piece.type == Piece.USER_DEFINED and piece.piece not in self._literal_ids
        ]
        backend = tokenizers.Tokenizer(self._export_model(ignore_merges=bool(whole)))
        steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
        splits: list[Any] = [pre_tokenizers.Split(Regex(_any_of(whole)), "isolated")] if whole else []
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        if self._space_once:
            splits.insert(0, pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
        elif self.adds_space:
            steps.append(normalizers.Prepend(SPACE_MARK))
        backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])
        if splits:
            backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
        strip = [decoders.Strip(" ", left=1)] if self.adds_space else []
        backend.decoder = decoders.Sequence(
            [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        )
        for _, token in sorted(self._literals.items()):
            flags = {flag: getattr(token, flag) for flag in ("special", "lstrip", "rstrip")}
            backend.add_tokens([AddedToken(token.content, normalized=False, **flags)])
        return backend.to_str()

    def _export_model(self, ignore_merges: bool) -> models.Model:
        trainer, pieces, unk_id = self.model.trainer_spec, self.model.pieces, self._processor.unk_id()
        if trainer.model_type == TrainerSpec.UNIGRAM:
            return models.Unigram([(piece.piece, piece.score) for piece in pieces], unk_id, trainer.byte_fallback)
        if trainer.model_type != TrainerSpec.BPE:
            raise LoadError("Only SentencePiece's BPE and Unigram can be exported. Add the model's tokenizer.json.")
        vocab = {piece.piece: token_id for token_id, piece in enumerate(pieces)}
        return models.BPE(
            vocab | self._literal_ids,
            self._merges(vocab),
            unk_token=pieces[unk_id].piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=ignore_merges,
        )

    def _merges(self, vocab: Mapping[str, int]) -> list[tuple[str, str]]:
        """Every way to join two pieces into a third, best score first."""
        pieces = [piece for piece in self.model.pieces if piece.type == Piece.NORMAL]
        ranked = sorted(
            # Among equal scores SentencePiece joins the leftmost pair, so that the left piece keeps growing.
            (-piece.score, -cut, text[:cut], text[cut:])
            for piece in pieces
            for text in [piece.piece]
            for cut in range(1, len(text))
            if text[:cut] in vocab and text[cut:] in vocab
        )
        return [(left, right) for _, _, left, right in ranked]

    def _processor_at(self, text: str, start: int) -> SentencePieceProcessor:
        return self._unspaced if start or text.startswith((" ", SPACE_MARK)) else self._processor

    def _stretches(self, text: str, literals: Iterable[re.Match[str]]) -> Iterator[tuple[int, int, int | None]]:
        """Yield each stretch of the text, with its id if it is a literal."""
        position = 0
        for match in literals:
            token_id = self._literal_ids[match[0]]
            token, (start, stop) = self._literals[token_id], match.span()
            if token.lstrip:
                start = position + len(text[position:start].rstrip())
            while token.rstrip and text[stop : stop + 1].isspace():
                stop += 1
            if position < start:
                yield position, start, None
            yield start, stop, token_id
            position = stop
        if position < len(text):
            yield position, len(text), None


def _any_of(tokens: list[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, tokens), key=len, reverse=True)))
