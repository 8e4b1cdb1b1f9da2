"""Drafts what a grammar forces, such as a schema's keys and punctuation. It needs no flag and no proposer.

A grammar seldom forces a token. It forces text, which the model may split in several ways, and it may leave a choice of
spaces. Appending one split would change the answer and its logprobs, so a guess is checked like any other draft.
The guess is what the model has lately sampled under the same mask, or under a new mask the longest forced token.

llguidance's own forced bytes stop at each optional space, and have no bound on their cost: a long run is an error.
"""

from collections import OrderedDict, deque
from contextlib import suppress
from zlib import crc32

import numpy as np

from tgi_backends.engine.generation import Generation
from tgi_backends.text.tokenizer import Tokenizer

_MASKS_KEPT = 8192
_SAMPLES_KEPT = 8  # for each mask
_MOST_PIECES = 32  # more tokens than this are not the ways to start one text
_LONGEST_DRAFT = 32
_UNKNOWN = -1


class ForcedTokens:
    def __init__(self) -> None:
        self._samples: OrderedDict[int, deque[int]] = OrderedDict()  # by a hash of the mask

    def guess(self, generation: Generation, running: int) -> list[int]:
        """A draft for what follows its tokens. The more sequences are `running`, the more a wrong token costs."""
        constraint, tokenizer = generation.constraint, generation.tokenizer
        assert constraint
        least_chance, chance = (running + 8) / (running + 16), 1.0
        draft: list[int] = []
        with suppress(ValueError):  # the grammar has met a limit, which its next mask will report
            for mask, token in constraint.follow(generation.sequence.tokens):
                self._samples_under(mask, tokenizer).appendleft(token)
            while len(draft) < _LONGEST_DRAFT:
                samples = self._samples_under(constraint.mask(draft), tokenizer)
                token = max(samples, key=samples.count)
                chance *= samples.count(token) / len(samples)
                is_useful = chance >= least_chance and token != _UNKNOWN and token not in tokenizer.eos_ids
                if not (is_useful and constraint.allows(draft, token)):
                    break
                draft.append(token)
        return draft

    def _samples_under(self, mask: np.ndarray, tokenizer: Tokenizer) -> deque[int]:
        """The latest first. They start with a guess, so that one sample alone does not count as a habit."""
        if (key := crc32(mask.data)) not in self._samples:
            self._samples[key] = deque([_longest_forced(mask, tokenizer)], _SAMPLES_KEPT)
            if len(self._samples) > _MASKS_KEPT:
                self._samples.popitem(last=False)
        self._samples.move_to_end(key)
        return self._samples[key]


def _longest_forced(mask: np.ndarray, tokenizer: Tokenizer) -> int:
    """The longest allowed token, if all the others are its beginnings, with or without a space before them."""
    if np.count_nonzero(mask) > _MOST_PIECES:
        return _UNKNOWN
    tokens = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)).tolist()
    pieces = {tokenizer.token_bytes(token): token for token in tokens}
    longest = max(pieces, key=len)
    is_forced = all(longest.lstrip(b" ").startswith(piece.lstrip(b" ")) for piece in pieces)
    return pieces[longest] if is_forced else _UNKNOWN
