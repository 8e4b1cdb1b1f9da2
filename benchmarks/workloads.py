"""The workloads, and prompts of an exact number of tokens for them."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from tgi_backends.text.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: int
    own_prompt: int
    new_tokens: int
    shared_prefix: int = 0
    counts_all: bool = False  # whether its figure is prompt and generated tokens together

    @property
    def counts_prompts(self) -> bool:
        """Whether its figure is prompt tokens a second, and not generated ones."""
        return self.new_tokens == 1


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", clients=1, requests=2, own_prompt=32, new_tokens=128),
        Workload("batch", clients=16, requests=32, own_prompt=128, new_tokens=64),
        Workload("prefill", clients=1, requests=3, own_prompt=1024, new_tokens=1),
        Workload("prefix", clients=8, requests=16, own_prompt=32, new_tokens=32, shared_prefix=1024),
        Workload("long", clients=1, requests=1, own_prompt=8000, new_tokens=64, counts_all=True),
    )
}
WARM_UP = Workload("warm-up", clients=1, requests=1, own_prompt=32, new_tokens=8)


class Prompts:
    """Random words of one token each. No prompt repeats, so no cache helps beyond a workload's shared prefix."""

    def __init__(self, model: Path) -> None:
        tokenizer = load_tokenizer(model)
        pieces = (tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size))
        words = [piece.decode() for piece in pieces if re.fullmatch(rb" [a-z]{2,}", piece)]
        base = len(tokenizer.encode("a"))
        self._words = [word for word in words if len(tokenizer.encode("a" + word)) == base + 1]
        self._random = random.Random()

    def text(self, tokens: int) -> str:
        return "".join(self._random.choices(self._words, k=tokens))

    def of(self, workload: Workload) -> list[str]:
        prefix = self.text(workload.shared_prefix)
        return [prefix + self.text(workload.own_prompt) for _ in range(workload.requests)]
