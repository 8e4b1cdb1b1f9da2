"""Guessing the next tokens from what followed the same few tokens earlier in the sequence."""

from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation.proposer import Draft, Proposer

_CONTEXT = 3


class _Index:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # context -> index of the token after its last occurrence
        self._indexed = _CONTEXT

    def follower(self, tokens: list[int]) -> int | None:
        for index in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[index - _CONTEXT : index])] = index
        self._indexed = max(len(tokens), _CONTEXT)
        return self._followers.get(tuple(tokens[-_CONTEXT:]))


class NgramProposer(Proposer):
    def __init__(self) -> None:
        self._indexes: dict[Sequence, _Index] = {}

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            sequence = draft.sequence
            index = self._indexes.get(sequence) or self._indexes.setdefault(sequence, _Index())
            if (start := index.follower(sequence.tokens)) is not None:
                draft.extend(sequence.tokens[start : start + draft.most])

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)
