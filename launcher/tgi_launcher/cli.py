"""`text-generation-launcher`."""

import os
import platform
import signal
import sys

from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.common.streams import guard_streams
from tgi_backends.options.modes import read_mode_variable
from tgi_launcher.cluster_config import installed_version
from tgi_launcher.errors import LaunchError
from tgi_launcher.flags import Flags
from tgi_launcher.launch import launch
from tgi_launcher.logs import configure_logs
from tgi_launcher.parsing import parse_flags, read_router_variable
from tgi_launcher.resolve import gpu_names, resolve_flags


def main() -> None:
    guard_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a container's first process would ignore it
    configure_logs(Flags(), os.environ)
    try:
        mode, warning = read_mode_variable(os.environ.get("MODE", ""))
        router, router_warning = read_router_variable(os.environ.get("ROUTER", ""))
        flags = parse_flags(sys.argv[1:], os.environ | {"MODE": mode, "ROUTER": router})
        if flags.version:
            print(f"text-generation-launcher (Lightshard) {installed_version('lightshard')}")
            return
        configure_logs(flags, os.environ)
        if warning and not any(argument.partition("=")[0] == "--mode" for argument in sys.argv):
            logger.warning("{}", warning)
        if router_warning and not flags.router:
            logger.warning("{}", router_warning)
        if flags.env:
            _log_machine()
        launch(resolve_flags(flags, os.environ), os.environ)
    except (LaunchError, LoadError) as error:
        if str(error):
            logger.error("{}", error)
        sys.exit(1)
    except OSError as error:
        logger.error("{}. Check that name, and this user's access to it.", error)
        sys.exit(1)
    except KeyboardInterrupt:  # before there was a child to stop
        pass


def _log_machine() -> None:
    packages = ", ".join(f"{name} {installed_version(name)}" for name in ("lightshard", "torch", "triton", "grpcio"))
    logger.info("Python {}, {}", platform.python_version(), packages)
    logger.info("{}, {} CPUs, GPUs: {}", platform.platform(), os.cpu_count(), ", ".join(gpu_names()) or "none")
