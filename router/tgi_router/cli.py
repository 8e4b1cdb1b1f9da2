"""`python -m tgi_router`: the flags of TGI's router that apply to this one."""

import argparse
import os
import sys
from typing import NoReturn

import uvloop
from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.common.streams import guard_streams
from tgi_router.http.server import serve
from tgi_router.settings import Settings, StartError
from tgi_router.telemetry.logs import configure_logs

# Flag, default and least value.
_COUNTS = (
    ("--port", 3000, 1),
    ("--max-concurrent-requests", 128, 1),
    ("--max-best-of", 2, 1),
    ("--max-stop-sequences", 4, 0),
    ("--max-top-n-tokens", 5, 0),
    ("--max-input-tokens", None, 1),
    ("--max-total-tokens", None, 2),
    ("--max-client-batch-size", 4, 1),
    ("--max-batch-size", None, 1),
    ("--validation-workers", 2, 1),
    ("--payload-limit", 2_000_000, 1),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message}. See `{self.prog} --help`.")


def main() -> None:
    guard_streams()
    configure_logs("INFO")
    try:
        uvloop.run(serve(_read_settings()))
    except (StartError, LoadError) as error:
        logger.error("{}", error)
        sys.exit(1)
    except KeyboardInterrupt:
        pass


def _read_settings() -> Settings:
    parser = _Parser(prog="python -m tgi_router", description="Lightshard's HTTP router.", allow_abbrev=False)
    parser.add_argument("--master-shard-uds-path", default="/tmp/text-generation-server-0", help="rank 0's socket")
    parser.add_argument("--tokenizer-name", required=True, help="the model's local folder or GGUF file")
    parser.add_argument("--tokenizer-config-path", help="another tokenizer_config.json")
    parser.add_argument("--model-id", help="the name that clients see")
    parser.add_argument("--model-sha")
    parser.add_argument("--hostname", default="0.0.0.0")
    for flag, default, _ in _COUNTS:
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"default: {default}")
    parser.add_argument("--disable-grammar-support", action="store_true")
    parser.add_argument("--parse-control-tokens", action="store_true")
    parser.add_argument("--cors-allow-origin", action="append", default=[])
    parser.add_argument("--otlp-endpoint")
    parser.add_argument("--otlp-service-name", default="text-generation-inference.router")
    parser.add_argument("--logger-level", default="INFO")
    values = vars(parser.parse_args())
    for flag, _, least in _COUNTS:
        value = values[flag[2:].replace("-", "_")]
        if value is not None and not least <= value < 2**32:
            parser.error(f"{flag} must be from {least} to {2**32 - 1}, not {value}")
    configure_logs(values.pop("logger_level"))
    values["model_id"] = values["model_id"] or values["tokenizer_name"]
    for name in ("api_key", "compute_type", "docker_label"):
        values[name] = os.environ.get(name.upper(), "").strip() or None
    return Settings(**values)
