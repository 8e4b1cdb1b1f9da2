"""One model over two containers, which are killed and cut off from each other."""

import itertools
import os
import signal

import httpx
import pytest

from tests.containers.engine import docker, wait_for
from tests.containers.model import assert_answers, stream, whole_text

TOKENS = 600


def crash(container):
    """`docker kill` would count as a stop, which the restart policy leaves alone."""
    os.kill(container.inspect()["State"]["Pid"], signal.SIGKILL)


def begun_stream(stack):
    events = stream(stack, TOKENS)
    return itertools.chain([next(events)], events)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can kill a container's process")
def test_the_stack_heals_after_kills_and_a_cut(shipped):
    with shipped("nodes", {"STALL_TIMEOUT": "10"}) as stack:
        head, worker = (stack.up()[name].wait_until_healthy() for name in ("head", "worker"))
        undisturbed = whole_text(stream(stack, TOKENS))

        events = begun_stream(stack)
        crash(worker)
        assert whole_text(events) == undisturbed
        assert head.log.count("Ready at") == 2

        events = begun_stream(stack)
        docker("network", "disconnect", f"{stack.name}_shards", worker.id)
        worker.wait_for_log("Lost the link to node 0")
        wait_for(lambda: not stack.is_healthy(), "/health to fail")  # the head may notice a moment later
        docker("network", "connect", f"{stack.name}_shards", worker.id)
        assert whole_text(events) == undisturbed
        assert head.log.count("Ready at") == 3

        events = begun_stream(stack)
        crash(head)
        with pytest.raises(httpx.TransportError):  # the router went with it
            list(events)
        head.wait_for_log("Ready at", count=4)
        assert_answers(stack.wait_until_healthy())


def test_a_lasting_cut_ends_streams_with_an_error_and_heals_once_it_is_over(shipped):
    impatient = {"environment": {"MAX_RESTARTS": "1"}}
    with shipped("nodes", {"STALL_TIMEOUT": "5"}, head=impatient, worker=impatient) as stack:
        head, worker = (stack.up()[name].wait_until_healthy() for name in ("head", "worker"))
        events = begun_stream(stack)
        docker("network", "disconnect", f"{stack.name}_shards", worker.id)
        assert "shard" in str(list(events)[-1]["error"])
        head.wait_for_log("Node 1 has not come back")

        docker("network", "connect", f"{stack.name}_shards", worker.id)
        head.wait_for_log("Ready at", count=2)
        assert_answers(stack.wait_until_healthy())
