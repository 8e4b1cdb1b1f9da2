"""This host's ranks, which start, fail and restart together."""

import json
from collections.abc import Mapping
from pathlib import Path

from tgi_backends.common.channel import Status
from tgi_backends.options.option import Program
from tgi_backends.options.schema import Options
from tgi_launcher import addresses, commands
from tgi_launcher.children import Child
from tgi_launcher.errors import Fault
from tgi_launcher.model_files import ModelFiles
from tgi_launcher.stalls import Liveness, find_stalled
from tgi_launcher.standby import release
from tgi_launcher.supervisor import Supervisor


class Ranks:
    def __init__(
        self,
        options: Options,
        environ: Mapping[str, str],
        files: ModelFiles,
        prefix: Path,
        supervisor: Supervisor,
        standby: Child | None,
    ) -> None:
        self.status: Status = {}  # what the first rank has reported, even after its end
        self._options = options
        self._environ = environ
        self._prefix = prefix
        self._standby = standby
        self._files = files
        self._supervisor = supervisor
        self._clock = supervisor.clock
        self._ranks: list[Liveness] = []

    @property
    def started(self) -> bool:
        return bool(self._ranks)

    @property
    def ready(self) -> bool:
        return self.started and all(rank.child.ready for rank in self._ranks)

    @property
    def moved_at(self) -> float:
        """When one of them last made progress."""
        return max((rank.moved_at for rank in self._ranks), default=0.0)

    def start(self, port: int | None) -> None:
        """`port` is for the rendezvous of all hosts' ranks. Raises a LoadError if the files have changed."""
        self._files.require_unchanged()
        traits = self.status.get("router_traits", {})
        variables = self._files.environ | {
            "LIGHTSHARD_HEARTBEAT": str(self._clock.interval),
            "LIGHTSHARD_ROUTER_TRAITS": json.dumps(traits),
        }
        for rank in addresses.local_ranks(self._options):
            self._ranks.append(Liveness(self._start_rank(rank, port, variables), self._clock))
        self.status = self._ranks[0].child.status
        self.status["router_traits"] = traits

    def _start_rank(self, rank: int, port: int | None, variables: Mapping[str, str]) -> Child:
        standby, self._standby = self._standby, None
        if standby and standby.running:
            release(standby, self._files.path, variables)
            return standby
        self._supervisor.kill([standby] if standby else [])
        options = commands.rank_options(self._options, self._prefix, rank, port)
        environ = {**self._environ, **variables}
        command = commands.server_command(Program.SERVE, options, environ, self._files.path)
        environ = commands.environment(Program.SERVE, options, environ)
        return self._supervisor.watch(Child(f"rank {rank}", command, environ))

    def check(self) -> None:
        """Raises a Fault if one has ended or stalled."""
        if not all(rank.child.running for rank in self._ranks):
            raise self._supervisor.failure([rank.child for rank in self._ranks])
        for rank in self._ranks:
            rank.update()
        if stalled := find_stalled(self._ranks, self._clock):
            raise Fault(
                f"The {stalled.name} process has made no progress for {self._clock.timeout:g} s (--stall-timeout) "
                f"while {'serving' if stalled.ready else 'loading'}."
            )

    def kill(self) -> None:
        """With SIGKILL, since they have nothing to save."""
        ranks, self._ranks = self._ranks, []
        self._supervisor.kill(rank.child for rank in ranks)
