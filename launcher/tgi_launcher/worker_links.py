"""The head node's links to the launchers of the worker nodes. With one host there are none, and nothing listens.

From a worker:  hello   its node rank and its cluster config (under `terms`, the key that released launchers read)
                fault   its ranks have failed
                leave   it has had a signal to stop
From the head:  taken   another worker has that node rank
                start   start the ranks, with this rendezvous port
                halt    kill the ranks, and wait for another start
                stop    exit, with this error if there is one
From both:      beat    a heartbeat; a worker's says whether its ranks have made progress
"""

import contextlib
import socket
from collections.abc import Mapping
from typing import Any

from loguru import logger

from tgi_backends.options.schema import Options
from tgi_launcher.cluster_config import describe_disagreement
from tgi_launcher.errors import Fault, LaunchError
from tgi_launcher.link import Link
from tgi_launcher.supervisor import Supervisor

_SPARE_CONNECTIONS = 16  # that may wait to say hello, beyond one for each node
_HELLO_SECONDS = 10


class WorkerLinks:
    def __init__(self, options: Options, config: Mapping[str, str], supervisor: Supervisor) -> None:
        self.one_is_leaving = False
        self.moved_at = 0.0  # when one of their ranks last made progress
        self._count = options.nnodes
        self._config = config
        self._supervisor = supervisor
        self._clock = supervisor.clock
        self._links: dict[int, Link] = {}
        self._newcomers: list[Link] = []  # connections that have not said hello, oldest first
        self._port: int | None = None  # of the running ranks' rendezvous, which tells one start from the next
        self._missing_since: float | None = None  # None until the first start, since a download may take hours
        self._listener: socket.socket | None = None
        if options.nnodes > 1:
            self._listener = socket.create_server((options.master_addr, options.master_port))
            self._listener.setblocking(False)
            supervisor.wake_on(self._listener)
            logger.info("Waiting for {} more node(s) at {}:{}", options.nnodes - 1, *self._listener.getsockname())

    @property
    def missing(self) -> list[int]:
        return [node for node in range(1, self._count) if node not in self._links]

    def start(self, port: int | None) -> None:
        self._port = port
        self._tell_all("start", port=port)

    def halt(self, reason: str) -> None:
        self._port, self._missing_since = None, self._clock.now
        self._tell_all("halt", reason)

    def stop(self, error: str = "") -> None:
        self._tell_all("stop", error)

    def check(self) -> None:
        """Raises a Fault if a worker reports one or is lost, and a LaunchError if a joining worker's config differs."""
        self._greet_newcomers()
        for node, link in list(self._links.items()):
            link.send_heartbeat()
            # A fault raises, so it comes last.
            for message in sorted(link.receive(), key=lambda message: message["kind"] == "fault"):
                self._handle(node, message)
            if not link.is_open:
                del self._links[node]
                if self._port:
                    raise Fault(f"Lost the link to node {node}.")
        if self.missing and self._missing_since is not None and self._clock.has_expired(self._missing_since):
            raise Fault(f"Node {self.missing[0]} has not come back in {self._clock.timeout:g} s.")

    def _handle(self, node: int, message: dict[str, Any]) -> None:
        if message["kind"] == "leave":
            logger.info("Node {} was told to stop", node)
            self.one_is_leaving = True
        elif message["kind"] == "beat" and message.get("moved"):
            self.moved_at = self._clock.now
        elif message["kind"] == "fault" and self._port and message.get("port") == self._port:
            if message.get("is_final"):
                raise LaunchError(f"Node {node}: {message['text']}")
            raise Fault(f"Node {node}: {message['text']}", is_refusal=bool(message.get("is_refusal")))

    def _greet_newcomers(self) -> None:
        if self._listener:
            with contextlib.suppress(OSError):
                self._newcomers.append(Link(self._listener.accept()[0], self._supervisor))
        newcomers, self._newcomers = self._newcomers, []
        for newer, link in enumerate(reversed(newcomers)):
            if messages := link.receive():
                self._greet(link, messages[0])
            elif newer >= self._count + _SPARE_CONNECTIONS or self._clock.now - link.opened_at > _HELLO_SECONDS:
                link.close()
            elif link.is_open:
                self._newcomers.insert(0, link)

    def _greet(self, link: Link, hello: dict[str, Any]) -> None:
        node, config = hello.get("node"), hello.get("terms")
        if hello["kind"] != "hello" or not isinstance(node, int) or not isinstance(config, dict):
            link.close()
        elif disagreement := describe_disagreement(self._config, config, node):
            link.send("stop", disagreement)
            link.close()
            if self.missing:
                raise LaunchError(disagreement)
            logger.warning("Turned a node away. {}", disagreement)
        elif node in self.missing:
            logger.info("Node {} has joined", node)
            self._links[node] = link
        else:
            link.send("taken")
            link.close()

    def _tell_all(self, kind: str, text: str = "", **fields: object) -> None:
        for link in self._links.values():
            link.send(kind, text, **fields)
