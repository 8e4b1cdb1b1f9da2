"""Ranks on GPUs as the launcher sees them, on a clock that the test turns. Waiting there burns CPU time."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from tgi_adapter import heartbeat
from tgi_backends.layers.activity import Activity
from tgi_launcher import stalls

TIMEOUT = 10
CHECKS_PER_HEARTBEAT = 4


def verdict(monkeypatch, heartbeats, ready):
    """After three timeouts in which each rank repeats its heartbeat. None is no heartbeat at all."""
    cpu_seconds = itertools.count()
    monkeypatch.setattr(stalls, "_usage", lambda pid: next(cpu_seconds))
    clock = stalls.Clock(TIMEOUT)
    children = [SimpleNamespace(ready=ready, status={}, process=SimpleNamespace(pid=0)) for _ in heartbeats]
    ranks = [stalls.Liveness(child, clock) for child in children]
    for check in range(3 * TIMEOUT * CHECKS_PER_HEARTBEAT):
        clock.now += clock.interval / CHECKS_PER_HEARTBEAT
        for rank, said in zip(ranks, heartbeats, strict=True):
            rank.child.status["heartbeat"] = None if check % CHECKS_PER_HEARTBEAT else said
            rank.update()
        if stalled := stalls.find_stalled(ranks, clock):
            return f"rank {[child is stalled for child in children].index(True)}"
        if stalls.is_deadlock(max(rank.moved_at for rank in ranks), clock):
            return "all"
    return None


@pytest.mark.parametrize(
    ("heartbeats", "ready", "stalled"),
    [
        (["waiting", "waiting"], False, "all"),  # NCCL cannot connect
        (["blocked", "blocked"], False, "all"),  # the warm-up's first all-reduce never ends
        (["blocked", "waiting"], False, "all"),
        (["blocked", "busy"], False, None),  # a peer compiles or tunes
        (["waiting", None], False, None),  # a peer's long import holds the GIL
        (["blocked", "waiting"], True, "rank 0"),  # it waits for a step's event, and the other for the next step
        (["waiting", "waiting"], True, "all"),
        (["blocked", None], True, "rank 1"),
        (["moving", "waiting"], True, None),  # an idle server
    ],
)
def test_who_counts_as_stalled(monkeypatch, heartbeats, ready, stalled):
    assert verdict(monkeypatch, heartbeats, ready) == stalled


def test_a_thread_that_stays_in_one_call_is_blocked_once_collectives_are_queued(monkeypatch):
    activity = Activity()
    monkeypatch.setattr(heartbeat, "ACTIVITY", activity)
    monitor = heartbeat.ActivityMonitor(1, threading.current_thread())

    def stay():
        return [monitor.sample() for _ in range(3)]

    assert stay() == ["busy"] * 3  # as while it reads weights from a slow disk
    activity.queues_collectives = True
    assert stay() == ["busy", "blocked", "blocked"]
    assert [monitor.sample(), monitor.sample()] == ["busy", "busy"]  # two calls
    activity.idle = True
    assert stay() == ["moving"] * 3
