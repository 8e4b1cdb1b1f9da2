"""After a step has failed, its sequences run one at a time, so that only the one at fault ends."""

from collections.abc import Callable

from tgi_backends.engine.sequence import Sequence


class Isolation:
    """Holds every sequence back until each suspect has got its next token alone, or has ended."""

    def __init__(self, suspects: list[Sequence], held: list[Sequence]) -> None:
        self.held = held  # every sequence that waits for the end of the isolation, the suspects included
        self.batch_size = len(suspects)  # of the step that failed; 0 once a suspect has failed alone
        self.on_trial: Sequence | None = None
        self._suspects = suspects[::-1]
        self._length = 0  # of the one on trial, when its trial began

    def trial_is_over(self, is_open: Callable[[Sequence], bool]) -> bool:
        return not self.on_trial or not is_open(self.on_trial) or len(self.on_trial.tokens) > self._length

    def next_trial(self, is_open: Callable[[Sequence], bool]) -> Sequence | None:
        self._suspects = list(filter(is_open, self._suspects))
        self.on_trial = self._suspects.pop() if self._suspects else None
        self._length = len(self.on_trial.tokens) if self.on_trial else 0
        return self.on_trial
