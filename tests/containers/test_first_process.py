"""The launcher as a container's PID 1."""

from concurrent.futures import ThreadPoolExecutor

from tests.containers.engine import docker
from tests.containers.model import assert_answers, stream, whole_text
from tests.launcher.running import wait_for
from tests.router.helpers import metric

# Each is smaller than the rank, so the kernel picks the rank. They leave when it has gone.
TAKE_MEMORY = """
import os, psutil, time
(rank,) = [each for each in psutil.Process(1).children() if "RANK" in each.environ()]
for _ in range(40):
    if not rank.is_running():
        break
    if not os.fork():
        held = b"x" * (40 << 20)
        rank.wait(60)
        os._exit(0)
    time.sleep(0.2)
"""


def test_orphans_are_reaped_and_a_stop_finishes_open_streams(written_for_tgi):
    with written_for_tgi() as stack, ThreadPoolExecutor() as pool:
        server = stack.up().wait_until_healthy()["tgi"]
        orphan = server.exec("sh", "-c", "sleep 0.5 >/dev/null 2>&1 & echo $!")
        wait_for(lambda: orphan not in server.exec("ls", "/proc").split(), "the orphan's end", timeout=30)

        server.signal_rank("suspend")  # so that the stream is surely still open
        text = pool.submit(whole_text, stream(stack, 300))
        wait_for(lambda: metric(stack.http, "tgi_request_count"), "the request")
        stopped = pool.submit(docker, "stop", "-t", "120", server.id)
        server.wait_for_log("Stopping")
        assert not text.done()
        server.signal_rank("resume")
        assert text.result()
        stopped.result()
        assert server.inspect()["State"]["ExitCode"] == 0


def test_a_shard_that_is_killed_for_memory_is_named_so(written_for_tgi):
    with written_for_tgi(mem_limit="1g", memswap_limit="1g") as stack:
        server = stack.up().wait_until_healthy()["tgi"]
        server.python(TAKE_MEMORY)
        server.wait_for_log("The rank 0 process was killed because memory ran out")
        assert_answers(stack.wait_until_healthy())

        server.signal_rank("kill")
        server.wait_for_log("The rank 0 process was killed by SIGKILL. Restarting")
