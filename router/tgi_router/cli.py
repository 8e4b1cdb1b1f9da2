"""`python -m tgi_router`."""

import os
import sys
from dataclasses import replace

import uvloop

from tgi_backends.common.channel import report_fatal
from tgi_backends.common.errors import LoadError
from tgi_backends.common.heap import lasting_objects, pin_mmap_threshold
from tgi_backends.common.streams import guard_streams
from tgi_backends.options.command_line import Given, parse_flags
from tgi_backends.options.option import Program, UsageError
from tgi_router.settings import StartError
from tgi_router.telemetry.logs import configure_logs

_NAME = "python -m tgi_router"


def main() -> None:
    guard_streams()
    pin_mmap_threshold()
    configure_logs("INFO")
    try:
        flags = parse_flags(Program.ROUTER, _NAME, "Lightshard's HTTP router.", sys.argv[1:])
        options = Given(Program.ROUTER, flags, os.environ).read()
        if not options.tokenizer_name:
            raise UsageError("--tokenizer-name is required: name the model's local folder or GGUF file.")
        configure_logs(options.logger_level)
        with lasting_objects():
            from tgi_router.startup import serve
        uvloop.run(serve(replace(options, model_id=options.model_id or options.tokenizer_name)))
    except (StartError, LoadError) as error:
        report_fatal(f"{error} See `{_NAME} --help`." if isinstance(error, UsageError) else str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        pass
