"""The model's step times, for a router's metrics. A call's own duration says nothing of them, since it runs no step."""

from typing import TYPE_CHECKING, Any

from tgi_backends.engine.requests import StepTime

if TYPE_CHECKING:
    from tgi_backends.engine.engine import Engine


class Timings:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._last_prefill = self._last_decode = StepTime(0, 0, 0, 0)

    def list_steps(self, response: Any) -> None:
        """For the built-in router: every step that has run since the last such list."""
        if steps := self._engine.take_step_times():
            seconds, delivery_seconds, prompts, decoded = zip(*steps, strict=True)
            listed = response.steps
            listed.forward_seconds.extend(seconds)
            listed.delivery_seconds.extend(delivery_seconds)
            listed.prompts.extend(prompts)
            listed.decoded.extend(decoded)

    def write_last_step(self, response: Any, is_prefill: bool) -> None:
        """TGI's router takes every answer for one step, so it is told of the latest of that kind."""
        for step in self._engine.take_step_times():
            if step.prompts:
                self._last_prefill = step
            if step.decoded:
                self._last_decode = step
        step = self._last_prefill if is_prefill else self._last_decode
        response.forward_ns, response.decode_ns = round(step.seconds * 1e9), round(step.delivery_seconds * 1e9)
