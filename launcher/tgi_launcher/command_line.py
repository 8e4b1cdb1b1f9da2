"""The launcher's flags and variables in, and its last error and exit status out."""

import os
import platform
import signal
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise

from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.common.streams import guard_streams
from tgi_backends.options.command_line import Given, parse_flags
from tgi_backends.options.kinds import BOOLEAN
from tgi_backends.options.option import Program, UsageError
from tgi_backends.options.schema import OPTIONS, Options
from tgi_launcher.cluster_config import installed_version
from tgi_launcher.launch import launch
from tgi_launcher.logs import configure_logs
from tgi_launcher.resolve import gpu_names, resolve_options

_NAME = "text-generation-launcher"


def run() -> None:
    guard_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # from here on, there may be files to remove
    configure_logs(Options(), os.environ)
    try:
        given = parse_command_line(sys.argv[1:], os.environ)
        if given.read("version").version:
            print(f"{_NAME} (Lightshard) {installed_version('lightshard')}")
            return
        configure_logs(given.read_for_logging(), os.environ)
        options = given.read()
        for warning in given.warnings:
            logger.warning("{}", warning)
        if options.env:
            _log_machine()
        launch(resolve_options(options, os.environ), os.environ)
    except UsageError as error:
        print(f"Error: {error}\nSee `{_NAME} --help`.", file=sys.stderr)
        sys.exit(2)
    except LoadError as error:
        logger.error("{}", error)
        sys.exit(1)
    except OSError as error:
        logger.error("{}. Check that name, and this user's access to it.", error)
        sys.exit(1)
    except KeyboardInterrupt:  # before there was a child to stop
        pass


def parse_command_line(argv: Sequence[str], environ: Mapping[str, str]) -> Given:
    if not environ.get("PORT", "").strip():  # Compose leaves variables empty, which hides the image's own PORT
        environ = {**environ, "PORT": environ.get("LIGHTSHARD_DEFAULT_PORT", "")}
    if argv and argv[0] == "serve":  # SageMaker starts an image so, and expects this port whatever the image's PORT
        argv, environ = argv[1:], {**environ, "PORT": environ.get("SAGEMAKER_BIND_TO_PORT", "").strip() or "8080"}
    # With an empty $KEY, `--api-key $KEY --json-output` would otherwise set a key that anyone can guess.
    spellings = {"-h", *(name for each in OPTIONS.values() for name in (each.flag, each.short) if name)}
    need_values = {each.flag for each in OPTIONS.values() if each.kind is not BOOLEAN}
    for flag, value in pairwise(argv):
        if flag in need_values and (name := value.partition("=")[0]) in spellings:
            raise UsageError(f"{flag} needs a value, but is followed by {name}.")
    flags = parse_flags(Program.LAUNCHER, _NAME, "Serve a language model with TGI's HTTP API.", argv)
    return Given(Program.LAUNCHER, flags, environ)


def _log_machine() -> None:
    packages = ", ".join(f"{name} {installed_version(name)}" for name in ("lightshard", "torch", "triton", "grpcio"))
    logger.info("Python {}, {}", platform.python_version(), packages)
    logger.info("{}, {} CPUs, GPUs: {}", platform.platform(), os.cpu_count(), ", ".join(gpu_names()) or "none")
