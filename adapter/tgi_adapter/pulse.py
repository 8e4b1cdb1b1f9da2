"""What a rank tells our launcher beside its log: that it is alive, and what its successor must know."""

import json
import os
import threading
import time

from tgi_adapter.logs import write_line
from tgi_backends.layers.activity import ACTIVITY

_INTERVAL_VARIABLE = "LIGHTSHARD_PULSE"  # in seconds; other launchers do not set it
_LEAST_SHARE = 0.1  # of a core, for a rank to count as computing


def tell_launcher(**facts: object) -> None:
    if _INTERVAL_VARIABLE in os.environ:
        write_line(json.dumps({"facts": facts}) + "\n")


def start_pulse() -> None:
    if interval := os.environ.get(_INTERVAL_VARIABLE):
        threading.Thread(target=_beat, args=(float(interval),), name="pulse", daemon=True).start()


def _beat(interval: float) -> None:
    steps, seconds = ACTIVITY.steps, ACTIVITY.seconds_computed
    while True:
        time.sleep(interval)
        before, steps = steps, ACTIVITY.steps
        earlier, seconds = seconds, ACTIVITY.seconds_computed
        if ACTIVITY.idle or steps != before:
            tell_launcher(pulse="moving")
        elif ACTIVITY.waits_for_others:
            tell_launcher(pulse="waiting")
        else:
            tell_launcher(pulse="moving" if seconds - earlier > _LEAST_SHARE * interval else "busy")
