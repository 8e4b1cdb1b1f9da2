"""One child process: its start, its log, what it reports, and why it ended."""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from loguru import logger

from tgi_backends.common.cgroups import oom_kills
from tgi_backends.common.channel import CHANNEL_VARIABLE, Status
from tgi_launcher.errors import Fault, LaunchError
from tgi_launcher.logs import parse_record

_PR_SET_PDEATHSIG = 1
_MEMORY_REMEDY = "Give the container or host more, or lower --max-batch-total-tokens."


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environ: Mapping[str, str],
        cwd: Path | None = None,
        ready_text: str = "",
        has_input: bool = False,
    ) -> None:
        """`ready_text` is for TGI's router, which does not use our channel: how its log line starts once it serves."""
        self.name = name
        self.status: Status = {}
        self.is_being_stopped = False
        self.raw_output: deque[str] = deque(maxlen=30)  # its last lines that were not log records
        self.oom_kills_survived = oom_kills()  # the cgroup's count when this child was last known to live
        self._ready_text = ready_text
        (log, log_end), (channel, channel_end) = os.pipe(), os.pipe()
        self.pipes: dict[int, Callable[[str], None]] = {log: self._relay_log, channel: self._note_status}
        try:
            self.process = subprocess.Popen(
                command,
                env={**environ, CHANNEL_VARIABLE: str(channel_end)},
                cwd=cwd,
                stdin=subprocess.PIPE if has_input else subprocess.DEVNULL,
                stdout=log_end,
                stderr=log_end,
                pass_fds=[channel_end],
                process_group=0,  # Ctrl-C reaches only the launcher, which stops the others in order
                preexec_fn=_die_with_parent(),
            )
        except OSError as error:
            raise LaunchError(f"Cannot run {command[0]}: {error.strerror}.") from None
        finally:
            os.close(log_end)
            os.close(channel_end)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def ready(self) -> bool:
        return self.status.get("ready", False)

    def note_oom_kills(self, count: int | None) -> None:
        """OOM kills that this child has outlived hit other processes. Read the cgroup's `count` before this call."""
        if count != self.oom_kills_survived and self.process.returncode is None and _is_spared(self.process.pid):
            self.oom_kills_survived = count

    def _note_status(self, line: str) -> None:
        with contextlib.suppress(ValueError):  # a line is cut short if the child is killed while it writes
            self.status.update(json.loads(line))

    def _relay_log(self, line: str) -> None:
        log = logger.bind(source=self.name)
        if not (record := parse_record(line)):
            self.raw_output.append(line)
            log.log("ERROR" if "panicked at" in line else "DEBUG", "{}", line)  # a panic of TGI's router
            return
        if self._ready_text and record.text.startswith(self._ready_text):
            self.status["ready"] = True
        level = "DEBUG" if record.level == "ERROR" and self.is_being_stopped else record.level
        log.bind(fields=record.fields).log(level, "{}", record.text)


def explain_end(group: Sequence[Child]) -> Fault:
    """Why one of `group` has ended. When a rank fails, the others fail for its loss, so only the first is named."""
    failed = sorted(
        (each for each in group if "error" in each.status), key=lambda each: each.status.get("failed_at", 0)
    )
    error = f"{failed[0].name.capitalize()}: {failed[0].status['error']}" if failed else ""
    child = min((each for each in group if not each.running), key=lambda each: each.process.returncode >= 0)
    code = child.process.returncode
    if error and code >= 0:
        return Fault(error, is_refusal=True)
    # Native code, such as NCCL, says why it aborts outside the log.
    details = "".join(f"\n{line}" for line in (*child.raw_output, error) if line)
    if code >= 0:
        return Fault(f"The {child.name} process exited with status {code}.{details}", is_refusal=code > 0)
    if code == -signal.SIGKILL:
        if oom_kills() != child.oom_kills_survived:
            return Fault(f"The {child.name} process was killed because memory ran out. {_MEMORY_REMEDY}")
        is_unknown = child.oom_kills_survived is None
        details = f" If you did not send it, memory ran out. {_MEMORY_REMEDY}" if is_unknown else ""
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return Fault(f"The {child.name} process was killed by {name}.{details}")


def _is_spared(pid: int) -> bool:
    """No SIGKILL is pending. A large process seems to run for seconds after one, while its memory is freed."""
    with contextlib.suppress(OSError):
        if pending := re.search(rb"ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes()):
            return not int(pending[1], 16) & 1 << (signal.SIGKILL - 1)
    return False


def _die_with_parent() -> Callable[[], None] | None:
    """What a child runs first, so that Linux kills it when the launcher dies, even if the reaper has died too."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def request_signal() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it died before the request
            os._exit(1)

    return request_signal
