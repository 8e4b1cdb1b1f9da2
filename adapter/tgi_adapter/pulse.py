"""What a rank tells our launcher beside its log: that it is alive, and what its successor must know."""

import json
import os
import threading
import time

from tgi_adapter.logs import write_line
from tgi_backends.layers.activity import ACTIVITY

_INTERVAL_VARIABLE = "LIGHTSHARD_PULSE"  # in seconds; other launchers do not set it


def tell_launcher(**facts: object) -> None:
    if _INTERVAL_VARIABLE in os.environ:
        write_line(json.dumps({"facts": facts}) + "\n")


def start_pulse() -> None:
    if interval := os.environ.get(_INTERVAL_VARIABLE):
        threading.Thread(target=_beat, args=(float(interval),), name="pulse", daemon=True).start()


def _beat(interval: float) -> None:
    steps = ACTIVITY.steps
    while True:
        time.sleep(interval)
        before, steps = steps, ACTIVITY.steps
        if ACTIVITY.idle or steps != before:
            tell_launcher(pulse="moving")
        else:
            tell_launcher(pulse="waiting" if ACTIVITY.waits_for_others else "busy")
