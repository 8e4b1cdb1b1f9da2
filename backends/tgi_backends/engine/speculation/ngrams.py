"""Guessing the next tokens from what followed the same few tokens earlier in the sequence."""

from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation.proposer import Draft, Proposer

_CONTEXT = 3
_LONGEST_MATCH = 32  # a longer one is no surer
_EVEN_MATCH = 3  # the length of match at which a guess is first taken to be as often right as wrong


class _Index:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # context -> index of the token after its last occurrence
        self._indexed = _CONTEXT
        self._distance = 0  # from the end, of the last match

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """How far back the last tokens occurred before, and how many of them. The latter is 0 if they never did."""
        for index in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[index - _CONTEXT : index])] = index
        self._indexed = max(len(tokens), _CONTEXT)
        if (latest := self._followers.get(tuple(tokens[-_CONTEXT:]))) is None:
            return 0, 0
        # A copy goes on from where it was, though its last few tokens may also have occurred since.
        distances = {len(tokens) - latest, self._distance} - {0}
        length, self._distance = max((_match_length(tokens, distance), distance) for distance in distances)
        return self._distance, length


def _match_length(tokens: list[int], distance: int) -> int:
    most = min(len(tokens) - distance, _LONGEST_MATCH)
    return next((length for length in range(most) if tokens[-1 - length] != tokens[-1 - length - distance]), most)


class NgramProposer(Proposer):
    reads_states = False

    def __init__(self) -> None:
        self._indexes: dict[Sequence, _Index] = {}

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            tokens = draft.sequence.tokens
            index = self._indexes.get(draft.sequence) or self._indexes.setdefault(draft.sequence, _Index())
            distance, length = index.match(tokens)
            # Past the end, a text that repeats itself goes round again.
            while length and draft.add(
                tokens[len(draft.tokens) % distance - distance], length / (length + _EVEN_MATCH)
            ):
                length += 1

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)
