"""The one log of the whole server: the launcher's lines and its children's, with secrets taken out."""

import contextlib
import json
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from loguru import logger

from tgi_launcher.flags import Flags

if TYPE_CHECKING:
    from loguru import Message

# Loguru's names and Rust's. Like TGI, we read Rust's in LOG_LEVEL and write them in JSON.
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
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+(?=@)")


class Record(NamedTuple):
    level: str
    text: str
    extra: Mapping[str, Any]
    ours: bool  # and not from TGI's router
    fields: Mapping[str, Any] = {}  # shown beside the text under --json-output


def log_level(environ: Mapping[str, str]) -> str:
    """LOG_LEVEL may be a list of Rust's directives, such as `info,text_generation_router=debug`."""
    words = [word.strip() for word in environ.get("LOG_LEVEL", "").upper().split(",")]
    return next((_LEVELS[word] for word in words if word in _LEVELS), "INFO")


def configure_logs(flags: Flags, environ: Mapping[str, str]) -> None:
    secrets = (flags.api_key, flags.ngrok_authtoken, flags.ngrok_password, *map(environ.get, _TOKEN_VARIABLES))
    # Whole words, so that a short key does not garble the log.
    patterns = [re.compile(rf"(?<!\w){re.escape(word)}(?!\w)") for each in secrets if (word := (each or "").strip())]

    def hide(value: Any) -> Any:
        if isinstance(value, str):
            for pattern in (*patterns, _URL_CREDENTIALS):
                value = pattern.sub("***", value)
        return value

    def write(message: "Message") -> None:
        record = message.record
        text = hide(record["message"])
        time, level = record["time"].isoformat(timespec="milliseconds"), record["level"].name
        source = record["extra"].get("source", "launcher")
        if flags.json_output:
            level = "WARN" if level == "WARNING" else level
            fields = {name: hide(value) for name, value in record["extra"].get("fields", {}).items()}
            line = json.dumps({"timestamp": time, "level": level, "message": text, "target": source, **fields})
        else:
            line = f"{time} {level:<7} {source}: {text}"
        with contextlib.suppress(OSError):  # whoever read the log has gone; the server goes on
            sys.stdout.buffer.write(line.encode(errors="replace") + b"\n")
            sys.stdout.buffer.flush()

    logger.remove()
    logger.add(write, level=log_level(environ), format="{message}")


def parse_record(line: str) -> Record | None:
    """Read a line of loguru's JSON, as our children write it, or of `tracing`'s, as TGI's router does."""
    try:
        data = json.loads(line)
        if "facts" in data:  # for the launcher alone
            return Record("", "", dict(data["facts"]), True)
        if "record" in data:
            record = data["record"]
            level, fields = _LEVELS[record["level"]["name"]], dict(record.get("fields", {}))
            return Record(level, data["text"].rstrip(), record.get("extra", {}), True, fields)
        return Record(_LEVELS[data["level"]], str(data.get("fields", data).get("message", "")), {}, False)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
