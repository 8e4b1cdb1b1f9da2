"""The launcher of the only host, or of node 0: it keeps the ranks and the router running, and drains at a signal."""

import signal
import time
from collections.abc import Callable

from loguru import logger

from tgi_launcher import addresses
from tgi_launcher.children import Child, Supervisor
from tgi_launcher.errors import Fault, Interrupted, LaunchError
from tgi_launcher.flags import Flags
from tgi_launcher.nodes import Nodes
from tgi_launcher.ranks import Ranks
from tgi_launcher.restarts import Restarts
from tgi_launcher.stalls import Clock, is_deadlock

# With the shards gone, a router's requests can only fail, which it needs a moment to tell their clients.
_FAILURE_GRACE = 3


class HeadNode:
    def __init__(
        self,
        flags: Flags,
        ranks: Ranks,
        nodes: Nodes,
        start_router: Callable[[], Child] | None,
        supervisor: Supervisor,
        clock: Clock,
    ) -> None:
        self._flags = flags
        self._ranks = ranks
        self._nodes = nodes
        self._start_router = start_router
        self._supervisor = supervisor
        self._clock = clock
        self._restarts = Restarts(flags.max_restarts)
        self._router: Child | None = None
        # The built-in router waits for the shards, and outlives them. TGI's never repeats its Warmup, and can hang.
        self._router_waits = not flags.router
        self._announced = False
        self._drain_by: float | None = None

    def run(self, address: str) -> None:
        """Ends with Interrupted or a LaunchError."""
        try:
            while not self._has_drained():
                self._keep_ranks()
                self._keep_router()
                self._announce(address)
                self._supervisor.relay(self._clock.interval)
                self._restarts.served_seconds += self._clock.advance() * self._announced
        except LaunchError as error:
            self._nodes.dismiss(str(error) or "A shard could not start; the log of node 0 says why.")
            if self._router and self._router_waits:
                self._router.signal(signal.SIGUSR1)  # so that it fails its requests, and waits for no restart
            self._ranks.kill()
            self._stop_router()
            raise
        self._supervisor.kill([self._router] if self._router else [])
        self._nodes.dismiss()
        raise Interrupted

    def _has_drained(self) -> bool:
        """Ranks are restarted meanwhile too, since open requests wait for them."""
        if not self._supervisor.signalled and not self._nodes.one_is_leaving:
            return False
        if not self._router or not self._router.ready or not self._router.running:
            return True
        if not self._drain_by:
            logger.info("Stopping; requests have {} s to finish", self._flags.graceful_termination_timeout)
            self._drain_by = time.monotonic() + self._flags.graceful_termination_timeout
            self._router.signal(signal.SIGTERM)
        return self._supervisor.hurry or time.monotonic() >= self._drain_by

    def _keep_ranks(self) -> None:
        try:
            self._nodes.check()
            self._ranks.check()
            moved_at = max(self._ranks.moved_at, self._nodes.moved_at)
            if self._ranks.started and is_deadlock(moved_at, self._clock):
                raise Fault("The ranks all wait for each other (--stall-timeout): check the network between them.")
        except Fault as fault:
            self._restarts.allow(fault, "the shards")
            self._announced = False
            self._nodes.halt(str(fault))
            self._ranks.kill()
            if not self._router_waits:
                self._stop_router()
        if not self._ranks.started and not self._nodes.missing and (self._router or not self._drain_by):
            logger.info("Starting {} on {} shard(s)", self._flags.model_id, self._flags.num_shard)
            port = addresses.meeting_port(self._flags)
            self._nodes.start(port)
            self._ranks.start(port)

    def _keep_router(self) -> None:
        if not self._start_router or self._drain_by:
            return
        if self._router and not self._router.running:
            self._restarts.allow(self._supervisor.failure(self._router), "the router")
            self._announced = False
            self._stop_router()
        if not self._router and (self._router_waits or self._ranks.ready):
            self._router = self._start_router()

    def _stop_router(self) -> None:
        if self._router:
            self._supervisor.stop([self._router], _FAILURE_GRACE)
            self._router = None

    def _announce(self, address: str) -> None:
        router_is_ready = self._router.ready if self._router else not self._start_router
        if not self._announced and router_is_ready and self._ranks.ready:
            self._announced = self._supervisor.serving = True
            logger.info("Ready at {}", address)
