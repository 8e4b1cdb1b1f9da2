"""A worker node: any host but node 0, the head node. It runs its ranks when told to, and reports their faults.

`worker_links.py` is the other end, and lists the messages.
"""

import socket
import time
from collections.abc import Mapping
from typing import Any

from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.options.schema import Options
from tgi_launcher.errors import Fault, Interrupted, LaunchError
from tgi_launcher.link import Link
from tgi_launcher.ranks import Ranks
from tgi_launcher.restarts import Restarts
from tgi_launcher.supervisor import Supervisor

_CONNECT_SECONDS = 2
_RETRY_SECONDS = 0.5


class WorkerNode:
    def __init__(self, options: Options, config: Mapping[str, str], ranks: Ranks, supervisor: Supervisor) -> None:
        self._options = options
        self._config = config
        self._ranks = ranks
        self._supervisor = supervisor
        self._clock = supervisor.clock
        self._restarts = Restarts(options.max_restarts)
        self._port: int | None = None  # of the ranks' rendezvous, which tells one start from the next
        self._missing_since: float | None = None  # None until node 0 has first answered
        self._announced = self._warned_of_duplicate = False

    def run(self) -> None:
        """Ends with Interrupted or a LaunchError."""
        options = self._options
        logger.info("Waiting for node 0 at {}:{}", options.master_addr, options.master_port)
        while not self._supervisor.signalled:
            try:
                connection = socket.create_connection((options.master_addr, options.master_port), _CONNECT_SECONDS)
            except OSError:  # node 0 is not up yet, and its name may not even resolve
                pass
            else:
                self._serve_head(Link(connection, self._supervisor))
            if self._missing_since and time.monotonic() - self._missing_since > self._clock.timeout:
                self._note_loss(f"Node 0 has not come back in {self._clock.timeout:g} s.")
            self._supervisor.poll(_RETRY_SECONDS)
        raise Interrupted

    def _serve_head(self, link: Link) -> None:
        """Returns when the link has closed."""
        link.send("hello", node=self._options.node_rank, terms=self._config)
        joined, leave_by = False, None
        while link.is_open:
            self._supervisor.poll(self._clock.interval)
            self._restarts.served_seconds += self._clock.advance() * self._ranks.ready
            for message in link.receive():
                joined |= message["kind"] != "taken"
                self._obey(link, message)
            self._watch_ranks(link)
            if self._supervisor.signalled and not leave_by:
                # The model cannot run without this node, so the whole server drains and stops.
                link.send("leave")
                leave_by = time.monotonic() + self._options.graceful_termination_timeout
            if leave_by and (self._supervisor.signalled_twice or time.monotonic() > leave_by):
                raise Interrupted
        self._ranks.kill()
        if joined and not leave_by:
            self._note_loss("Lost the link to node 0.")

    def _obey(self, link: Link, message: dict[str, Any]) -> None:
        kind, text = message["kind"], message["text"]
        if kind == "stop":
            raise LaunchError(f"Node 0: {text}") if text else Interrupted
        if kind == "halt":
            logger.warning("Node 0 restarts the shards: {}", text)
            self._ranks.kill()
        elif kind == "start" and isinstance(port := message.get("port"), int):
            self._ranks.kill()
            self._port, self._announced = port, False
            try:
                self._ranks.start(port)
            except LoadError as error:  # node 0 then stops every node
                link.send("fault", str(error), port=port, is_final=True)
        elif kind == "taken" and not self._warned_of_duplicate:
            self._warned_of_duplicate = True
            logger.warning(
                "Node 0 already has a node {}: check each --node-rank. Still trying.", self._options.node_rank
            )

    def _watch_ranks(self, link: Link) -> None:
        try:
            self._ranks.check()
        except Fault as fault:
            link.send("fault", str(fault), port=self._port, is_refusal=fault.is_refusal)
            logger.error("{}", fault)
            self._ranks.kill()
        link.send_heartbeat(moved=not self._clock.has_expired(self._ranks.moved_at, 0.5))
        if self._ranks.ready and not self._announced:
            self._announced = True
            logger.info("Ready as node {} of {}", self._options.node_rank, self._options.nnodes)

    def _note_loss(self, message: str) -> None:
        self._restarts.allow(Fault(message), "the shards once it answers")
        self._missing_since = time.monotonic()
