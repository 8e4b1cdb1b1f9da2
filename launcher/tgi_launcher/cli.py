"""`text-generation-launcher`. Keep this file free of slow imports: see `main`."""

import os
import signal


def main() -> None:
    # A container's first process never gets a signal that it has no handler for, and the imports take a while.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    from tgi_launcher.command_line import run

    run()
