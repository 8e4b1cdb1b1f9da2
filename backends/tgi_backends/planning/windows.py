"""Divides the KV cache's memory between the layers that keep every token and those that keep a window.

`room` is that memory, as the number of tokens that would fit if every layer kept them all.
"""

from dataclasses import dataclass

from tgi_backends.specs.model import ModelSpec

_KEPT_SHARE = 0.75  # of the room, for window slots: sequences shorter than the window need one for every token
_SLOTS_PER_WINDOW_SLOT = 4  # where every layer has a window, other slots cost only the scheduler's own memory


@dataclass(frozen=True)
class WindowSplit:
    window: int  # the widest of any layer
    windowed_layers: int
    full_layers: int
    longest: int  # sequence
    fewest: int  # window slots, with which one sequence can run
    ample: int  # window slots: for the most sequences that run at once, and as many again for the prefix cache

    @classmethod
    def of(
        cls, spec: ModelSpec, longest: int, step_tokens: int, sequences: int, draft_layers: int
    ) -> "WindowSplit | None":
        """None if no token ever leaves a window. A draft's cache keeps every token, and weighs `draft_layers`."""
        windows = [layer.cache.window for layer in spec.layers if layer.cache.window]
        if not windows or (window := max(windows)) >= longest or spec.cache_policy.compresses_from:
            return None
        fewest, ample = window + step_tokens, 2 * sequences * window + step_tokens
        return cls(window, len(windows), len(spec.layers) - len(windows) + draft_layers, longest, fewest, ample)

    def most_slots(self, room: int) -> int:
        return self._slots_beside(room, self.fewest)

    def usual_slots(self, room: int) -> int:
        """Suits sequences whose lengths are spread evenly up to the longest, without starving short ones."""
        in_window = 1 - (1 - self.window / self.longest) ** 2  # the share of their tokens
        balanced = room * self._layers / (self.windowed_layers + self.full_layers / in_window)
        window_slots = min(int(max(balanced, _KEPT_SHARE * room)), self.ample)
        return self._slots_beside(room, max(window_slots, self.fewest))

    def window_slots(self, room: int, slots: int) -> int:
        """How many to have beside `slots`. 0 if there would be as many, and one pool then serves every layer."""
        fitting = min((room * self._layers - slots * self.full_layers) // self.windowed_layers, self.ample)
        return fitting if fitting < slots else 0

    @property
    def _layers(self) -> int:
        return self.windowed_layers + self.full_layers

    def _slots_beside(self, room: int, window_slots: int) -> int:
        if window_slots > room:
            return room
        if not self.full_layers:
            return max(_SLOTS_PER_WINDOW_SLOT * room, self.longest)
        return (room * self._layers - window_slots * self.windowed_layers) // self.full_layers
