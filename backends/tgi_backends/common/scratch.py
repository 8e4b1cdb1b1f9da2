"""Temporary folders that are removed however their owner ends."""

import os
import subprocess
import tempfile
from pathlib import Path

# A folder that our launcher owns and removes, so that what one of its children makes there is left for the others.
SCRATCH_VARIABLE = "LIGHTSHARD_SCRATCH"
# A shell job that removes the folder once a pipe from this process closes. It ignores signals, since a service manager
# sends them to every process, and reads descriptor 3, since a background job is given no stdin.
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
