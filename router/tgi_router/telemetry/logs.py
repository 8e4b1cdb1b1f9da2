"""One JSON object a line on stdout, which the launcher relays."""

import logging
from typing import TYPE_CHECKING, Any

import orjson
from loguru import logger

from tgi_backends.common.streams import LogSink

if TYPE_CHECKING:
    from loguru import Message


class _Forward(logging.Handler):
    """Passes on what libraries log through `logging`."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        logger.opt(exception=record.exc_info).log(level, "{}", record.getMessage())


def configure_logs(level: str) -> None:
    logger.remove()
    sink = LogSink(_render, lambda text: _line("WARNING", text, {}))
    # `diagnose` would print variables, and so prompts and the key.
    logger.add(sink, level=level, format="{message}", backtrace=False, diagnose=False)
    logging.basicConfig(handlers=[_Forward()], level=logging.WARNING, force=True)


def _render(message: "Message") -> bytes:
    return _line(message.record["level"].name, message, message.record["extra"].get("fields", {}))


def _line(level: str, text: str, fields: dict[str, Any]) -> bytes:
    record = {"level": {"name": level}, "fields": fields}
    return orjson.dumps({"text": text.encode(errors="replace").decode(), "record": record})
