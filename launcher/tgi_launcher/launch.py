"""A launch from start to end: find the model, check it, start the shards and the router, and supervise them."""

import contextlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from loguru import logger

from tgi_backends.common.scratch import SCRATCH_VARIABLE
from tgi_launcher import addresses, commands
from tgi_launcher.children import Child, Supervisor
from tgi_launcher.cluster_config import cluster_config
from tgi_launcher.errors import Interrupted, LaunchError
from tgi_launcher.flags import Flags
from tgi_launcher.head_node import HeadNode
from tgi_launcher.model_files import ModelFiles
from tgi_launcher.nodes import Nodes
from tgi_launcher.ranks import Ranks
from tgi_launcher.reaper import Reaper
from tgi_launcher.resolve import note_ignored
from tgi_launcher.stalls import Clock
from tgi_launcher.tgi_router import TgiRouter, needs_export, tgi_router_environment, tokenizer_name
from tgi_launcher.worker_node import WorkerNode


def launch(flags: Flags, environ: Mapping[str, str]) -> None:
    """Returns after a signal; any other end is a LaunchError."""
    tgi_router = None
    if flags.node_rank:
        logger.info("This is node {}; the router's flags have effect only on node 0", flags.node_rank)
    elif flags.router == "none":
        shared_with_shards = ("max_total_tokens", "max_batch_size", "hostname", "port")
        names = (*commands.ROUTER_SETTINGS, *commands.ONLY_FOR_TGI_ROUTER, "api_key")
        note_ignored(flags, {name: "set it on your router" for name in names if name not in shared_with_shards})
    else:
        addresses.check_port(flags.hostname, flags.port, "--port")
        if flags.router:
            tgi_router = TgiRouter.inspect(flags, environ)
        else:
            note_ignored(flags, commands.ONLY_FOR_TGI_ROUTER)
    if flags.num_shard != 1 and not flags.node_rank:
        addresses.check_port(flags.master_addr, flags.master_port or 0, "--master-port")
    prefix, folder = addresses.given_prefix(flags), addresses.private_folder()
    with (
        contextlib.suppress(Interrupted),
        Reaper(folder, addresses.socket_paths(prefix, flags) if prefix else []) as reaper,
        Supervisor(reaper.note) as supervisor,
    ):
        server = _Server(flags, {**environ, SCRATCH_VARIABLE: str(folder)}, prefix or folder / "shard", supervisor)
        server.find_model()
        server.check_model()
        server.supervise(tgi_router, folder / "router")
    logger.info("Stopped")


class _Server:
    def __init__(self, flags: Flags, environ: Mapping[str, str], prefix: Path, supervisor: Supervisor) -> None:
        self._flags = flags
        self._environ = environ
        self._server_environ = commands.server_environment(flags, environ)
        self._prefix = prefix
        self._socket = addresses.socket_paths(prefix, flags)[0]
        self._supervisor = supervisor
        self._model = Path(flags.model_id or "").absolute()
        self._device: str | None = None
        self._adapters: dict[str, str] = {}

    def find_model(self) -> None:
        flags = self._flags
        if not (self._model / "config.json").is_file() or flags.weights_cache_override or flags.lora_adapters:
            download = self._run(
                "download", "download-weights", flags.model_id, revision=flags.revision, check_first=True
            )
            self._model = Path(download.facts["model_path"])

    def check_model(self) -> None:
        command = commands.server_command("check", self._model, json=True)
        check = self._supervisor.run("check", command, self._server_environ)
        output = "\n".join(check.plain)
        report: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # a library's warnings may stand around it
            report = json.JSONDecoder().raw_decode(output, f"\n{output}".index("\n{"))[0]
        if problems := report.get("problems"):
            raise LaunchError(" ".join(problems))
        if check.process.returncode != 0:
            raise self._supervisor.failure(check)
        self._device = report.get("device")
        self._adapters = dict(report["kvargs"]["lora_adapters"])
        if self._device == "cpu":
            note_ignored(self._flags, dict.fromkeys(("cuda_graphs", "cuda_memory_fraction"), "no GPU is used"))

    def supervise(self, tgi_router: TgiRouter | None, workdir: Path) -> None:
        flags, supervisor, clock = self._flags, self._supervisor, Clock(self._flags.stall_timeout)
        files = ModelFiles(flags, self._model, self._adapters)
        ranks = Ranks(flags, self._environ, files, self._prefix, supervisor, clock)
        config = cluster_config(flags, files, self._device) if flags.nnodes > 1 else {}
        if flags.node_rank:
            WorkerNode(flags, config, ranks, supervisor, clock).run()
            return
        start_router: Callable[[], Child] | None = None if flags.router else partial(self._start_router, files)
        if tgi_router:
            start_router = self._prepare_tgi_router(tgi_router, workdir, ranks, files)
        host = f"[{flags.hostname}]" if ":" in flags.hostname else flags.hostname
        head = HeadNode(flags, ranks, Nodes(flags, config, supervisor, clock), start_router, supervisor, clock)
        head.run(f"http://{host}:{flags.port}" if start_router else f"unix://{self._socket}")

    def _start_router(self, files: ModelFiles) -> Child:
        files.require_unchanged()
        command = commands.router_command(self._flags, self._model, self._socket, self._environ)
        return self._supervisor.start(
            "router", command, commands.router_environment(self._flags, self._environ) | files.environ
        )

    def _prepare_tgi_router(
        self, router: TgiRouter, workdir: Path, ranks: Ranks, files: ModelFiles
    ) -> Callable[[], Child]:
        """In a fresh folder, since routers keep a tokenizer in theirs and would reuse another model's."""
        flags = self._flags
        workdir.mkdir()
        if given := flags.tokenizer_name:
            name = str(Path(given).absolute()) if Path(given).exists() else given
        else:
            folder = self._model
            if needs_export(folder):
                folder = workdir / ".exported"
                self._run("export", "export-tokenizer", self._model, folder)
            name = tokenizer_name(flags, folder, workdir)

        def start() -> Child:
            files.require_unchanged()
            command = router.command(flags, self._socket, name, ranks.facts["capacity"], ranks.facts["max_seq_length"])
            return self._supervisor.start("router", command, tgi_router_environment(flags, self._environ), workdir)

        return start

    def _run(self, name: str, subcommand: str, *positional: object, **options: object) -> Child:
        command = commands.server_command(subcommand, *positional, json_output=True, **options)
        child = self._supervisor.run(name, command, self._server_environ)
        if child.process.returncode != 0:
            raise self._supervisor.failure(child)
        return child
