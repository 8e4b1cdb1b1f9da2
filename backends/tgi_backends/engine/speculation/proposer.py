"""What the engine asks of anything that guesses tokens: n-grams, a draft model, or heads on the model's states."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from tgi_backends.engine.generation import Generation
from tgi_backends.engine.scheduler import Work
from tgi_backends.engine.sequence import Sequence


class Draft:
    """The guesses for what follows `sequence.tokens`, whose last token the model has sampled and not yet read."""

    def __init__(self, generation: Generation, most: int, output_row: int) -> None:
        self.generation = generation
        self.sequence = generation.sequence
        self.most = most  # at least 1. `sequence.slots` has room for the last token and so many more
        # The row of the decoder's `final_states` that the last token was sampled from.
        self.output_row = output_row
        self.tokens: list[int] = []

    def add(self, token: int, confidence: float | None = None) -> bool:
        """False if no more are wanted. `confidence` is the probability that the proposer gives the token."""
        if (constraint := self.generation.constraint) and not constraint.allows(self.tokens, token):
            return False
        self.tokens.append(token)
        return len(self.tokens) < self.most

    def extend(self, tokens: Iterable[int]) -> None:
        all(map(self.add, tokens))


class Proposer(ABC):
    """Runs on rank 0's engine thread between two steps, while the decoder's buffers still hold the last one.

    Its guesses cannot change an answer, only how soon it comes.
    """

    reads_states = True  # of every step, so that none can be queued before the last is read

    def accepts(self, sequence: Sequence) -> bool:
        return True

    def observe(self, works: list[Work]) -> None:
        """Called after every step. Its rows are the tokens of `works`, in order, and some sequences may have ended.

        Rejected guesses are among those rows, and lie past their sequence's `computed`.
        """
        return

    def backlog_seconds(self, sequence: Sequence) -> float:
        """An estimate of what `catch_up` would take."""
        return 0.0

    def catch_up(self, sequences: list[Sequence]) -> Collection[Sequence]:
        """Do what was put off until a draft was wanted. Gives those that are still behind, which get none yet."""
        return ()

    @abstractmethod
    def propose(self, drafts: list[Draft]) -> None:
        """Add tokens to any of `drafts`. Sequences for which guessing does not pay are left out of some steps."""

    def forget(self, sequence: Sequence) -> None:
        """It has ended. A pre-empted sequence is not forgotten, and may come back in another table row."""
        return
