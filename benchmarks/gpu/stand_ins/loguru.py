"""As much of loguru as the engine uses, for a GPU's machine that lacks it and cannot install it."""

import sys
import traceback


class _Logger:
    def opt(self, exception: BaseException | None = None) -> "_Logger":
        if exception:
            traceback.print_exception(exception)
        return self

    def info(self, message: str, *values: object) -> None:
        print(message.format(*values) if values else message, file=sys.stderr)

    debug = warning = error = info


logger = _Logger()
