"""What guessing and checking cost, learnt from the time that steps take.

The unit is one token of plain decoding at the same load: a step without drafts, divided by its sequences.
"""

from dataclasses import dataclass

# By device: the batch at which a step's arithmetic takes about as long as reading the weights. Only a first estimate.
_BALANCED_BATCH = {"cpu": 8, "cuda": 128}
_MEMORY = 0.97
_OUTLIER = 1.5  # a time counts as at most so many times what was expected, since the host has other work


@dataclass
class Costs:
    """At one load."""

    check: float  # of one more row in a step
    guess: float  # of the proposer's work for one token
    step_seconds: float = 0.0  # without drafts; 0 until one has been timed
    _evidence: float = 1.0  # for `check`: the sum of the squared changes in rows a sequence
    _guesses: float = 4.0  # recent ones, which `guess` is the mean of. The first is slow, and must not end all drafting
    _tokens: float = 1.0  # that recent steps gave each sequence
    _spent: float = 1.0  # on those

    @property
    def speedup(self) -> float:
        """What a unit of time yields at present, and so what one that goes into a longer draft must beat."""
        return max(self._tokens / self._spent, 1)

    def learn_step(self, drafted: float, seconds: float) -> float:
        """`drafted` is the guesses checked for each sequence. Returns `seconds`, less what looks like disturbance."""
        slowdown = 1 + self.check * drafted
        if not self.step_seconds:
            self.step_seconds = seconds / slowdown
        seconds = min(seconds, _OUTLIER * self.step_seconds * slowdown)
        self.step_seconds += 0.2 * (seconds / slowdown - self.step_seconds)
        return seconds

    def learn_change(self, drafted: float, seconds: float) -> None:
        """From the differences between two steps in a row, in which contexts and the host's other load cancel out."""
        self._evidence = _MEMORY * self._evidence + drafted**2
        self.check += drafted * (seconds / self.step_seconds - self.check * drafted) / self._evidence
        self.check = min(max(self.check, 0.01), 1)

    def learn_guesses(self, count: int, cost: float) -> None:
        self._guesses = 0.9 * self._guesses + count
        cost = min(cost, count * (2 * self.guess + 0.2))
        self.guess += (cost - count * self.guess) / self._guesses

    def learn_yield(self, tokens: float, drafted: float, guessed: float) -> None:
        """Each is a step's mean over its sequences."""
        self._tokens = _MEMORY * self._tokens + tokens
        self._spent = _MEMORY * self._spent + 1 + self.check * drafted + self.guess * guessed


class CostModel:
    def __init__(self, device: str) -> None:
        self._balanced = _BALANCED_BATCH.get(device, _BALANCED_BATCH["cpu"])
        self._by_load: dict[int, Costs] = {}
        self._last: tuple[int, float, float] | None = None  # the last step's sequences, `drafted` and seconds

    def at(self, sequences: int) -> Costs:
        """Loads within a factor of two share their costs."""
        load = sequences.bit_length()
        if load not in self._by_load:
            guess = min((costs.guess for costs in self._by_load.values()), default=0.0)
            self._by_load[load] = Costs(sequences / (sequences + self._balanced), guess)
        return self._by_load[load]

    def learn(self, sequences: int, checked: int, seconds: float) -> None:
        """From a step that had no prompt, and `checked` guesses."""
        costs, drafted = self.at(sequences), checked / sequences
        seconds = costs.learn_step(drafted, seconds)
        if self._last and self._last[0] == sequences and self._last[1] != drafted:
            costs.learn_change(drafted - self._last[1], seconds - self._last[2])
        self._last = sequences, drafted, seconds

    def interrupt(self) -> None:
        """The next step cannot be compared with the last."""
        self._last = None
