"""Guessing the next tokens from what followed the same few tokens earlier in the sequence."""

_CONTEXT = 3
_LONGEST_PAUSE = 32


class Drafter:
    """N-gram speculation. A wrong guess wastes compute, so a miss shortens the next draft or skips a few steps."""

    def __init__(self, most_tokens: int) -> None:
        self._most = most_tokens
        self._length = min(most_tokens, 2)
        self._followers: dict[tuple[int, ...], int] = {}  # context -> index of the token after its last occurrence
        self._indexed = _CONTEXT
        self._pause = 0
        self._next_pause = 1

    def propose(self, tokens: list[int], room: int) -> list[int]:
        for index in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[index - _CONTEXT : index])] = index
        self._indexed = max(len(tokens), _CONTEXT)
        if self._pause:
            self._pause -= 1
            return []
        start = self._followers.get(tuple(tokens[-_CONTEXT:]))
        return [] if start is None else tokens[start : start + max(min(self._length, room), 0)]

    def learn(self, proposed: int, accepted: int) -> None:
        self._length = min(2 * self._length if accepted == proposed else accepted + 1, self._most)
        if accepted:
            self._next_pause = 1
        else:
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _LONGEST_PAUSE)
