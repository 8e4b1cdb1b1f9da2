"""How likely a guess is to be right, learnt from earlier guesses."""

import math
from collections import defaultdict

_BINS = 10  # of the proposer's confidence
_DEPTHS = 3  # places in a draft that are told apart; the last stands for all later ones
_OWN_RATE = 0.2  # how far one outcome moves a sequence's own log-odds
_MOST_OWN_ODDS = 20.0
_LEAST_EVIDENCE = 0.5  # behind a bin's odds. The less there is, the further one outcome moves them
_MEMORY = 0.98


class Chances:
    """For one kind of guess: how often each confidence comes up, and the odds that it is then right."""

    def __init__(self) -> None:
        self._odds = [(index + 0.5) / (_BINS - index - 0.5) for index in range(_BINS)]
        self._evidence = [_LEAST_EVIDENCE] * _BINS
        self._counts = [1.0] * _BINS
        self._tries = float(_BINS)  # with those in which the proposer had no guess

    def of(self, confidence: float, own_odds: float) -> float:
        """`own_odds` is the factor by which the sequence has done better than others."""
        odds = self._odds[_bin(confidence)] * own_odds
        return odds / (1 + odds)

    def expected_gain(self, reached: float, price: float, own_odds: float) -> float:
        """The tokens gained by a guess that is yet to be made, and that is checked only if it is worth `price`.

        `reached` is the chance that the guesses before it hold.
        """
        gain = 0.0
        for odds, count in zip(self._odds, self._counts, strict=True):
            if (worth := reached - reached / (1 + odds * own_odds) - price) > 0:
                gain += count * worth
        return gain / self._tries

    def count(self, confidence: float | None) -> None:
        """None is for a try that gave no guess."""
        self._tries += 1
        if confidence is not None:
            self._counts[_bin(confidence)] += 1
        if self._tries * (1 - _MEMORY) > 2:
            self._tries /= 2
            self._counts = [count / 2 for count in self._counts]

    def learn(self, confidence: float, own_odds: float, was_right: bool) -> float:
        """A step of logistic regression. Returns the sequence's new `own_odds`."""
        index, chance = _bin(confidence), self.of(confidence, own_odds)
        surprise = was_right - chance
        self._evidence[index] = max(_MEMORY * self._evidence[index] + chance * (1 - chance), _LEAST_EVIDENCE)
        self._odds[index] *= math.exp(surprise / self._evidence[index])
        return min(max(own_odds * math.exp(_OWN_RATE * surprise), 1 / _MOST_OWN_ODDS), _MOST_OWN_ODDS)


class Acceptance:
    def __init__(self) -> None:
        self._kinds: defaultdict[tuple[bool, int], Chances] = defaultdict(Chances)

    def at(self, samples: bool, depth: int) -> Chances:
        """Confidence means something else for a random draw than for the likeliest token."""
        return self._kinds[samples, min(depth, _DEPTHS - 1)]


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
