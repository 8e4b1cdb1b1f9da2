"""The head node: node 0, or the only host. It keeps the ranks and the router running, and drains at a signal."""

import signal
import time
from collections.abc import Callable

from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.options.schema import Options
from tgi_launcher import addresses
from tgi_launcher.children import Child
from tgi_launcher.errors import Fault, Interrupted
from tgi_launcher.ranks import Ranks
from tgi_launcher.restarts import Restarts
from tgi_launcher.stalls import is_deadlock
from tgi_launcher.supervisor import Supervisor
from tgi_launcher.worker_links import WorkerLinks

_FAILURE_GRACE = 3  # seconds for a router that has lost its shards to send its clients their errors


class HeadNode:
    def __init__(
        self,
        options: Options,
        ranks: Ranks,
        workers: WorkerLinks,
        start_router: Callable[[], Child] | None,
        supervisor: Supervisor,
    ) -> None:
        self._options = options
        self._ranks = ranks
        self._workers = workers
        self._start_router = start_router
        self._supervisor = supervisor
        self._clock = supervisor.clock
        self._restarts = Restarts(options.max_restarts)
        self._router: Child | None = None
        # The built-in router starts beside the ranks and outlives their restarts. TGI's starts after them each time.
        self._router_is_built_in = not options.router
        self._is_serving = False
        self._drain_by: float | None = None

    def run(self, address: str) -> None:
        """Ends with Interrupted or a LoadError."""
        try:
            while not self._has_drained():
                self._keep_ranks()
                self._keep_router()
                self._announce(address)
                self._supervisor.poll(self._clock.interval)
                self._restarts.served_seconds += self._clock.advance() * self._is_serving
        except LoadError as error:
            self._workers.stop(str(error))
            if self._router and self._router_is_built_in:
                self._router.process.send_signal(signal.SIGUSR1)  # tells it that no restart will come
            self._ranks.kill()
            self._stop_router()
            raise
        self._supervisor.kill([self._router] if self._router else [])
        self._workers.stop()
        raise Interrupted

    def _has_drained(self) -> bool:
        """After a signal, open requests get time to finish. Ranks are still restarted meanwhile, for their sake."""
        if not self._supervisor.signalled and not self._workers.one_is_leaving:
            return False
        if not self._router or not self._router.ready or not self._router.running:
            return True
        if not self._drain_by:
            logger.info("Stopping; requests have {} s to finish", self._options.graceful_termination_timeout)
            self._drain_by = time.monotonic() + self._options.graceful_termination_timeout
            self._router.process.send_signal(signal.SIGTERM)
        return self._supervisor.signalled_twice or time.monotonic() >= self._drain_by

    def _keep_ranks(self) -> None:
        try:
            self._workers.check()
            self._ranks.check()
            moved_at = max(self._ranks.moved_at, self._workers.moved_at)
            if self._ranks.started and is_deadlock(moved_at, self._clock):
                raise Fault("The ranks all wait for each other (--stall-timeout): check the network between them.")
        except Fault as fault:
            self._restarts.allow(fault, "the shards")
            self._is_serving = False
            self._workers.halt(str(fault))
            self._ranks.kill()
            if not self._router_is_built_in:
                self._stop_router()
        if not self._ranks.started and not self._workers.missing and (self._router or not self._drain_by):
            logger.info("Starting {} on {} shard(s)", self._options.model_id, self._options.num_shard)
            port = addresses.rendezvous_port(self._options)
            self._workers.start(port)
            self._ranks.start(port)

    def _keep_router(self) -> None:
        if not self._start_router or self._drain_by:
            return
        if self._router and not self._router.running:
            self._restarts.allow(self._supervisor.failure([self._router]), "the router")
            self._is_serving = False
            self._stop_router()
        if not self._router and (self._router_is_built_in or self._ranks.ready):
            self._router = self._supervisor.watch(self._start_router())

    def _stop_router(self) -> None:
        if self._router:
            self._supervisor.stop([self._router], _FAILURE_GRACE)
            self._router = None

    def _announce(self, address: str) -> None:
        router_is_ready = self._router.ready if self._router else not self._start_router
        if not self._is_serving and router_is_ready and self._ranks.ready:
            self._is_serving = True
            logger.info("Ready at {}", address)
