"""A warning for each field that clients send and no route reads, since such a request succeeds all the same."""

from typing import Any

from loguru import logger

from tgi_router.http.bodies import Body

MOST_NAMES = 100
_LONGEST_NAME = 64


class UnknownFields:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def report(self, body: Body, value: dict[str, Any], path: str = "") -> None:
        """`value` is the JSON that `body` was read from. Lists, such as `messages`, are not searched."""
        if body.model_extra is not None:  # it keeps them, for the chat template
            return
        known = {field.alias or name: name for name, field in type(body).model_fields.items()}
        for key, given in value.items():
            if len(self._logged) >= MOST_NAMES:
                return
            if key not in known:
                if given is not None:
                    self._warn((path + key)[:_LONGEST_NAME])
            elif isinstance(inner := getattr(body, known[key]), Body) and isinstance(given, dict):
                self.report(inner, given, f"{path}{key}.")

    def _warn(self, name: str) -> None:
        if name not in self._logged:
            self._logged.add(name)
            last = " No more such fields will be logged." if len(self._logged) == MOST_NAMES else ""
            logger.warning("A request has the unknown field {!r}, which is ignored.{}", name, last)
