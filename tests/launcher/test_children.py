"""What the operator is told when a child ends. Shell scripts stand in for the children."""

import subprocess
import sys

import pytest

SUPERVISE = """
import os, sys
from tgi_launcher.children import Supervisor
from tgi_launcher.flags import Flags
from tgi_launcher.logs import configure_logs

configure_logs(Flags(), {})
with Supervisor() as supervisor:
    for name, script in zip(sys.argv[1::2], sys.argv[2::2]):
        child = supervisor.run(name, ["sh", "-c", "ulimit -c 0; " + script], os.environ)
    print(supervisor.failure(child))
"""
NO_MEMORY = """echo '{"text": "no memory", "record": {"level": {"name": "ERROR"}}}'; exit 1"""


def error(text):
    """As TGI's router logs one, which it may survive."""
    return f"""echo '{{"level": "ERROR", "message": "{text}"}}'; """


@pytest.mark.parametrize(
    ("children", "told"),
    [
        (["router", error("no tokenizer") + error("bad limits") + "exit 1"], ["no tokenizer", "bad limits"]),
        (["router", error("no tokenizer") + "echo Error: Warmup; exit 1"], ["no tokenizer", "Error: Warmup"]),
        (["router", error("no tokenizer"), "rank 0", NO_MEMORY, "rank 1", NO_MEMORY], ["no memory"]),
        (["rank 0", "echo NCCL timed out >&2; kill -ABRT $$"], ["SIGABRT", "NCCL timed out"]),
        (["rank 0", "kill -40 $$"], ["killed by signal 40"]),
    ],
)
def test_the_cause_of_an_end_is_told_once(children, told):
    log = subprocess.check_output([sys.executable, "-c", SUPERVISE, *children], text=True, timeout=60)
    assert [log.count(text) for text in told] == [1] * len(told), log
