"""The one log of the whole server: the launcher's lines and its children's, with secrets taken out."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from loguru import logger

from tgi_backends.common.settings import TOKEN_VARIABLES
from tgi_backends.common.streams import LogSink
from tgi_backends.options.schema import OPTIONS, Options

if TYPE_CHECKING:
    from loguru import Message

# From loguru's names of levels, and from Rust's, which TGI reads in LOG_LEVEL and writes in its JSON.
_LEVELS = {
    "TRACE": "TRACE",
    "DEBUG": "DEBUG",
    "INFO": "INFO",
    "SUCCESS": "INFO",
    "WARN": "WARNING",
    "WARNING": "WARNING",
    "ERROR": "ERROR",
    "CRITICAL": "ERROR",
}
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+(?=@)")


class Record(NamedTuple):
    level: str
    text: str
    fields: Mapping[str, Any]  # shown beside the text under --json-output


def log_level(environ: Mapping[str, str]) -> str:
    """LOG_LEVEL may be a list of Rust's directives, such as `info,text_generation_router=debug`."""
    words = [word.strip() for word in environ.get("LOG_LEVEL", "").upper().split(",")]
    return next((_LEVELS[word] for word in words if word in _LEVELS), "INFO")


def configure_logs(options: Options, environ: Mapping[str, str]) -> None:
    secrets = [getattr(options, name) for name, each in OPTIONS.items() if each.secret]
    secrets += map(environ.get, TOKEN_VARIABLES)
    # Whole words, so that a short key does not garble the log.
    patterns = [re.compile(rf"(?<!\w){re.escape(word)}(?!\w)") for each in secrets if (word := (each or "").strip())]

    def hide(value: Any) -> Any:
        if isinstance(value, str):
            for pattern in (*patterns, _URL_CREDENTIALS):
                value = pattern.sub("***", value)
        return value

    def line(when: datetime, level: str, text: str, extra: Mapping[str, Any]) -> bytes:
        time, source = when.isoformat(timespec="milliseconds"), extra.get("source", "launcher")
        if not options.json_output:
            return f"{time} {level:<7} {source}: {text}".encode(errors="replace")
        level = "WARN" if level == "WARNING" else level
        fields = {name: hide(value) for name, value in extra.get("fields", {}).items()}
        return json.dumps({"timestamp": time, "level": level, "message": text, "target": source, **fields}).encode()

    def render(message: "Message") -> bytes:
        record = message.record
        return line(record["time"], record["level"].name, hide(record["message"]), record["extra"])

    logger.remove()
    sink = LogSink(render, lambda text: line(datetime.now().astimezone(), "WARNING", text, {}))
    logger.add(sink, level=log_level(environ), format="{message}")


def parse_record(line: str) -> Record | None:
    """Read a child's log line: loguru's JSON from ours, or that of Rust's `tracing` from TGI's router."""
    try:
        data = json.loads(line)
        if record := data.get("record"):
            return Record(_LEVELS[record["level"]["name"]], data["text"].rstrip(), dict(record.get("fields", {})))
        return Record(_LEVELS[data["level"]], str(data.get("fields", data).get("message", "")), {})
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
