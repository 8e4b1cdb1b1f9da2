"""Logs on stdout, as text or as the JSON lines that TGI's launcher and ours parse."""

import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING

from loguru import logger

if TYPE_CHECKING:
    from loguru import Message

# TGI's launcher passes its own level, in Rust's spelling.
_LEVELS = {name: name for name in ("TRACE", "DEBUG", "INFO", "SUCCESS", "WARNING", "ERROR", "CRITICAL")} | {
    "WARN": "WARNING",
    "OFF": "CRITICAL",
}


def configure_logs(level: str, json_output: bool) -> None:
    logger.remove()
    logger.add(
        _write_json if json_output else write_line,
        level=_LEVELS.get(level.strip().upper(), "INFO"),
        format="{message}" if json_output else "{time:YYYY-MM-DD HH:mm:ss.SSS} {level: <7} {message}",
        backtrace=False,
        diagnose=False,  # it would print variables, and so tokens and prompts
    )


def _write_json(message: "Message") -> None:
    record = {"level": {"name": message.record["level"].name}, "extra": message.record["extra"]}
    write_line(json.dumps({"text": str(message), "record": record}, default=str) + "\n")


def write_line(line: str) -> None:
    # One write, since TGI's launcher parses each read alone. A reader that has died must not stop the clean-up.
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), line.encode(errors="replace"))
