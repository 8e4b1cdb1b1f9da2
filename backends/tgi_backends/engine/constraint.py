"""One request's place in its grammar, and the tokens that are allowed there and after each token of a draft."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tgi_backends.text.grammar import Matcher


class Constraint:
    """A draft moves a copy of the matcher, so a rejection has nothing to undo. Not every grammar can be rolled back."""

    def __init__(self, matcher: "Matcher", prompt_length: int) -> None:
        self._matcher = self._after_draft = matcher
        self._matched = prompt_length  # the matcher has been advanced past this many of the sequence's tokens
        self._draft: list[int] = []
        self._masks: list[np.ndarray] = []  # before each token of the draft, and after the last

    def follow(self, tokens: list[int]) -> list[tuple[np.ndarray, int]]:
        """Move to the end of the sequence's `tokens`. Raises ValueError if the grammar has met one of its limits.

        Gives the new tokens, each after the mask that it was sampled under.
        """
        new, sampled = tokens[self._matched :], []
        if new or not self._masks:
            sampled = list(zip(self._masks, new, strict=False))
            self._draft, self._masks = [], []
            for token in new:
                self._matcher.advance(token)
                self._matched += 1
            self._masks.append(self._matcher.mask())
        return sampled

    def mask(self, draft: list[int]) -> np.ndarray:
        """A bit for each token that may follow `draft`, which is the start of what `allows` has passed."""
        assert draft == self._draft[: len(draft)]
        return self._masks[len(draft)]

    def allows(self, draft: list[int], token: int) -> bool:
        """Whether `token` may be appended to `draft`. Ask for each token of a draft in turn, until one is refused."""
        if not self._masks or token // 32 >= len(mask := self.mask(draft)) or not mask[token // 32] >> token % 32 & 1:
            return False
        if not draft:
            self._draft, self._masks, self._after_draft = [], [mask], self._matcher.copy()
        try:
            self._after_draft.advance(token)
            self._masks.append(self._after_draft.mask())
        except ValueError:  # a limit, which ends the request only if the token is really sampled
            return False
        self._draft.append(token)
        return True
