"""This host's ranks, which start, fail and restart together."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tgi_backends.common.channel import Status
from tgi_backends.options.option import Program
from tgi_backends.options.schema import Options
from tgi_launcher import addresses, commands
from tgi_launcher.children import Child
from tgi_launcher.errors import Fault
from tgi_launcher.model_files import ModelFiles
from tgi_launcher.stalls import Liveness, find_stalled
from tgi_launcher.supervisor import Supervisor


class Ranks:
    def __init__(
        self, options: Options, environ: Mapping[str, str], files: ModelFiles, prefix: Path, supervisor: Supervisor
    ) -> None:
        self.status: Status = {}  # what the first rank has reported, even after its end
        self._options = replace(options, uds_path=str(prefix), world_size=options.num_shard)
        self._environ = {**environ, **files.environ, "LIGHTSHARD_HEARTBEAT": str(supervisor.clock.interval)}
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
        environ = self._environ | {"LIGHTSHARD_ROUTER_TRAITS": json.dumps(traits)}
        for rank in addresses.local_ranks(self._options):
            options = replace(self._options, rank=rank, master_port=port)
            command = commands.server_command(Program.SERVE, options, environ, self._files.path)
            child = Child(f"rank {rank}", command, commands.environment(Program.SERVE, options, environ))
            self._ranks.append(Liveness(self._supervisor.watch(child), self._clock))
        self.status = self._ranks[0].child.status
        self.status["router_traits"] = traits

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
