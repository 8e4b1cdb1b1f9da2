"""This host's ranks, which start, fail and restart together."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tgi_launcher import addresses, commands
from tgi_launcher.children import Supervisor
from tgi_launcher.errors import Fault
from tgi_launcher.flags import Flags
from tgi_launcher.model_files import ModelFiles
from tgi_launcher.stalls import Clock, Vitals, find_stalled


class Ranks:
    def __init__(
        self,
        flags: Flags,
        environ: Mapping[str, str],
        files: ModelFiles,
        prefix: Path,
        supervisor: Supervisor,
        clock: Clock,
    ) -> None:
        self.facts: dict[str, Any] = {}  # the first rank's, which outlast it
        self._flags = flags
        self._environ = {**environ, **files.environ}
        self._files = files
        self._supervisor = supervisor
        self._clock = clock
        level = commands.child_log_level(environ)
        self._command = commands.server_command(
            "serve", files.path, uds_path=prefix, logger_level=level, json_output=True
        )
        self._ranks: list[Vitals] = []

    @property
    def started(self) -> bool:
        return bool(self._ranks)

    @property
    def ready(self) -> bool:
        return self.started and all(rank.child.ready for rank in self._ranks)

    @property
    def moved_at(self) -> float:
        return max((rank.moved_at for rank in self._ranks), default=0.0)

    def start(self, port: int | None) -> None:
        """`port` is where the ranks of all hosts meet. Raises a LaunchError if the files have changed."""
        self._files.require_unchanged()
        environ = commands.server_environment(replace(self._flags, master_port=port), self._environ) | {
            "WORLD_SIZE": str(self._flags.num_shard),
            "LIGHTSHARD_HEARTBEAT": str(self._clock.interval),
            "LIGHTSHARD_ROUTER_TRAITS": json.dumps(self.facts.get("router_traits", {})),
        }
        self._supervisor.error_shown = False
        for rank in addresses.local_ranks(self._flags):
            child = self._supervisor.start(f"rank {rank}", self._command, environ | {"RANK": str(rank)})
            self._ranks.append(Vitals(child, self._clock))
        self._ranks[0].child.facts = self.facts

    def check(self) -> None:
        """Raises a Fault if one has ended or stalled."""
        if ended := [rank.child for rank in self._ranks if not rank.child.running]:
            # When one rank is killed, the others leave by themselves.
            raise self._supervisor.failure(min(ended, key=lambda one: (one.process.returncode >= 0, not one.error)))
        for rank in self._ranks:
            rank.update()
        if stalled := find_stalled(self._ranks, self._clock):
            raise Fault(
                f"The {stalled.name} process has made no progress for {self._clock.timeout:g} s (--stall-timeout) "
                f"while {'serving' if stalled.ready else 'loading'}."
            )

    def kill(self) -> None:
        """They hold nothing that is worth a gentler end."""
        ranks, self._ranks = self._ranks, []
        self._supervisor.kill(rank.child for rank in ranks)
