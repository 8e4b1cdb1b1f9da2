"""Loaded by ranks that have this folder on their PYTHONPATH, so that a test can time a fault to the step.

A file named after a rank's pid says how many steps it may run, and whether it then "waits" (with progress) or "hangs".
"""

import hashlib
import os
import time
from pathlib import Path


def read(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def install(orders):
    from tgi_backends.layers.activity import ACTIVITY
    from tgi_backends.models.runner import Runner

    run, order, done = Runner.run, orders / str(os.getpid()), 0

    def obedient_run(self, plan):
        nonlocal done
        while (words := read(order).split()) and done >= int(words[0]):
            order.with_suffix(f".held-{done}").touch()
            ACTIVITY.steps += words[1] == "waits"
            time.sleep(0.02)
        done += order.exists()
        if (poison := read(orders / "poison")) and poison in str(plan.token_ids):
            raise MemoryError
        if (slow := orders / "step-takes").exists():
            end = time.monotonic() + int(slow.read_text())
            slow.unlink()
            while time.monotonic() < end:
                pass
        return run(self, plan)

    def spin(self):
        """As CUDA does behind an all-reduce that never ends: in one call, on a core, and without the GIL."""
        ACTIVITY.queues_collectives = True
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**28)

    Runner.run = obedient_run
    if (orders / "warm-up-spins").exists():
        Runner.warm_up = spin


def load_slowly(orders):
    """The first rank to find the order hangs; the next takes so many seconds, in small steps."""
    if (orders / "load-hangs").exists():
        (orders / "load-hangs").unlink()
        time.sleep(3600)
    if (orders / "load-takes").exists():
        for _ in range(10 * int((orders / "load-takes").read_text())):
            time.sleep(0.1)
        (orders / "load-takes").unlink()


if "RANK" in os.environ:
    load_slowly(Path(os.environ["SABOTAGE"]))
    install(Path(os.environ["SABOTAGE"]))
