"""Temporary folders that are removed however their owner ends."""

import os
import subprocess
import tempfile
from pathlib import Path

# Set by our launcher, whose children share their results, and which removes this folder at its own end.
SCRATCH_VARIABLE = "LIGHTSHARD_SCRATCH"
# A service manager signals every process. A background job gets no stdin, so the pipe moves to another number.
_REMOVE_WHEN_STDIN_CLOSES = 'trap "" HUP INT TERM; exec 3<&0; { read _ <&3; rm -rf -- "$0"; } &'


def scratch_folder(prefix: str) -> Path:
    parent = os.environ.get(SCRATCH_VARIABLE)
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    if not parent:
        # Exit handlers would miss `os._exit` and SIGKILL. The kernel closes the pipe's other end in every case.
        readable, _ = os.pipe()
        subprocess.run(
            ["/bin/sh", "-c", _REMOVE_WHEN_STDIN_CLOSES, folder],
            env={"PATH": os.defpath},
            stdin=readable,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
        os.close(readable)
    return Path(folder)
