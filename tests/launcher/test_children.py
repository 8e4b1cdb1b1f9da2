"""What children report, and what the operator is told when they end. Shell scripts stand in for them."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tgi_launcher.children import Child
from tgi_launcher.stalls import Clock
from tgi_launcher.supervisor import Supervisor

SUPERVISE = """
import os, sys
from tgi_backends.options.schema import Options
from tgi_launcher.children import Child
from tgi_launcher.logs import configure_logs
from tgi_launcher.stalls import Clock
from tgi_launcher.supervisor import Supervisor

configure_logs(Options(), {})
with Supervisor(Clock(0)) as supervisor:
    scripts = zip(sys.argv[1::2], sys.argv[2::2])
    group = [Child(name, ["sh", "-c", "ulimit -c 0; " + script], os.environ) for name, script in scripts]
    for child in group:
        supervisor.watch(child).process.wait()
    print(supervisor.failure(group), f"ready={group[0].ready}")
"""


def logs(text):
    """An error as TGI's router logs one, which it may survive."""
    return f"""echo '{{"level": "ERROR", "message": "{text}"}}'; """


def reports(**status):
    return f"echo '{json.dumps(status)}' > /dev/fd/$LIGHTSHARD_CHANNEL; "


def fails(error, at):
    return reports(error=error, failed_at=at) + "exit 1"


@pytest.mark.parametrize(
    ("children", "told"),
    [
        (["router", logs("no tokenizer") + logs("bad limits") + "exit 1"], ["no tokenizer", "bad limits"]),
        (["router", logs("no tokenizer") + "echo Error: Warmup; exit 1"], ["no tokenizer", "Error: Warmup"]),
        (["rank 0", fails("lost a peer", 2), "rank 1", fails("no memory", 1)], ["Rank 1: no memory", "Rank"]),
        (["rank 0", fails("lost a peer", 1), "rank 1", "kill -SEGV $$"], ["rank 1 process was killed by SIGSEGV"]),
        (["rank 0", "echo NCCL timed out >&2; kill -ABRT $$"], ["SIGABRT", "NCCL timed out"]),
        (["rank 0", "kill -40 $$"], ["killed by signal 40"]),
        (["rank 0", reports(ready=True) + "printf '{' > /dev/fd/$LIGHTSHARD_CHANNEL"], ["status 0", "ready=True"]),
        (["router", logs("Connected") + """echo '{"ready": true}'"""], ["ready=False"]),  # a log is only a log
    ],
)
def test_the_cause_of_an_end_is_told_once(children, told):
    log = subprocess.check_output([sys.executable, "-c", SUPERVISE, *children], text=True, timeout=60)
    assert [log.count(text) for text in told] == [1] * len(told), log


def test_a_fatal_error_goes_to_our_launcher_or_else_to_the_log():
    command = [sys.executable, "-m", "tgi_adapter", "serve", "m", "--dtype", "int3", "--json-output"]
    readable, writable = os.pipe()
    environ = os.environ | {"LIGHTSHARD_CHANNEL": str(writable)}
    ours = subprocess.run(command, env=environ, pass_fds=[writable], capture_output=True, timeout=60)
    os.close(writable)
    with os.fdopen(readable) as channel:
        error = json.load(channel)["error"]
    assert (ours.returncode, ours.stdout, "--dtype" in error) == (1, b"", True)
    assert json.loads(subprocess.run(command, capture_output=True, timeout=60).stdout)["text"].strip() == error


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("is_victim", "told"), [(True, "because memory ran out"), (False, "killed by SIGKILL.")])
def test_only_an_oom_kill_that_a_child_did_not_outlive_is_blamed(monkeypatch, is_victim, told):
    count = 0
    for module in ("children", "supervisor"):
        monkeypatch.setattr(f"tgi_launcher.{module}.oom_kills", lambda: count)
    supervisor = Supervisor(Clock(60))
    child = supervisor.watch(Child("rank 0", ["sleep", "60"], os.environ))
    count = 1
    if is_victim:
        os.kill(child.process.pid, signal.SIGKILL)  # until it is waited for, it seems to run, as a large one does
    supervisor.poll(0)
    child.process.kill()
    child.process.wait()
    assert told in str(supervisor.failure([child]))
