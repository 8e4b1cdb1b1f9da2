"""Logs on stdout, as text or as the JSON lines that TGI's launcher and ours relay."""

import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING

from loguru import logger

if TYPE_CHECKING:
    from loguru import Message


def configure_logs(level: str, json_output: bool) -> None:
    logger.remove()
    logger.add(
        _write_json if json_output else _write_line,
        level=level,
        format="{message}" if json_output else "{time:YYYY-MM-DD HH:mm:ss.SSS} {level: <7} {message}",
        backtrace=False,
        diagnose=False,  # it would print variables, and so tokens and prompts
    )


def _write_json(message: "Message") -> None:
    record = {"level": {"name": message.record["level"].name}}
    _write_line(json.dumps({"text": str(message), "record": record}) + "\n")


def _write_line(line: str) -> None:
    # One write, since TGI's launcher parses each read alone. A reader that has died must not stop the clean-up.
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), line.encode(errors="replace"))
