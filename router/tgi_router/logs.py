"""One JSON object a line on stdout, which the launcher relays."""

import contextlib
import logging
import sys
from typing import TYPE_CHECKING

import orjson
from loguru import logger

if TYPE_CHECKING:
    from loguru import Message

_ALIASES = {"WARN": "WARNING", "OFF": "CRITICAL"}


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        logger.opt(exception=record.exc_info).log(level, "{}", record.getMessage())


def configure_logs(level: str) -> None:
    name = level.strip().upper()
    try:
        threshold = logger.level(_ALIASES.get(name, name)).name
    except ValueError:
        threshold = "INFO"
    logger.remove()
    # `diagnose` would print variables, and so prompts and the key.
    logger.add(_write, level=threshold, format="{message}", backtrace=False, diagnose=False)
    logging.basicConfig(handlers=[_Forward()], level=logging.WARNING, force=True)


def _write(message: "Message") -> None:
    text = message.encode(errors="replace").decode()
    record = {"level": {"name": message.record["level"].name}, "fields": message.record["extra"].get("fields", {})}
    line = orjson.dumps({"text": text, "record": record})
    with contextlib.suppress(OSError):
        sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
