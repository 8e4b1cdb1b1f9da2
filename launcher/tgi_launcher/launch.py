"""A launch from start to end: find the model, check it, start the shards and the router, and supervise them."""

import contextlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loguru import logger

from tgi_launcher import addresses, commands
from tgi_launcher.children import Child, Supervisor
from tgi_launcher.errors import Interrupted, LaunchError
from tgi_launcher.flags import Flags
from tgi_launcher.resolve import note_ignored
from tgi_launcher.tgi_router import TgiRouter, needs_export, tgi_router_environment, tokenizer_name

# With a shard gone, the router's requests can only fail, which it needs a moment to tell their clients.
_FAILURE_GRACE = 3


def launch(flags: Flags, environ: Mapping[str, str]) -> None:
    """Returns after a signal; any other end is a LaunchError."""
    tgi_router = None
    if flags.router == "none":
        shared_with_shards = ("max_total_tokens", "max_batch_size", "hostname", "port")
        names = (*commands.ROUTER_SETTINGS, *commands.ONLY_FOR_TGI_ROUTER, "api_key")
        note_ignored(flags, {name: "set it on your router" for name in names if name not in shared_with_shards})
    else:
        addresses.check_port(flags.hostname, flags.port, "--port")
        if flags.router:
            tgi_router = TgiRouter.inspect(flags, environ)
        else:
            note_ignored(flags, commands.ONLY_FOR_TGI_ROUTER)
    if flags.num_shard != 1:
        addresses.check_port(flags.master_addr, flags.master_port or 0, "--master-port")
    prefix = addresses.socket_prefix(flags)

    with contextlib.suppress(Interrupted), contextlib.ExitStack() as cleanup:
        workdir = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tgi-router-"))) if tgi_router else None
        cleanup.callback(addresses.remove_dead_sockets, addresses.socket_paths(prefix, flags))
        server = _Server(flags, environ, prefix, cleanup.enter_context(Supervisor()))
        server.find_model()
        server.check_model()
        server.start_shards()
        if tgi_router and workdir:
            server.start_tgi_router(tgi_router, workdir)
        elif not flags.router:
            server.start_router()  # it waits for the socket, so its imports overlap the shards' loading
        server.supervise()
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
        self._shards: list[Child] = []
        self._routers: list[Child] = []  # one or none

    def find_model(self) -> None:
        flags = self._flags
        if not (self._model / "config.json").is_file() or flags.weights_cache_override or flags.lora_adapters:
            download = self._run("download", "download-weights", flags.model_id, revision=flags.revision)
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
        if report.get("device") == "cpu":
            note_ignored(self._flags, dict.fromkeys(("cuda_graphs", "cuda_memory_fraction"), "no GPU is used"))

    def start_shards(self) -> None:
        flags = self._flags
        logger.info("Starting {} on {} shard(s)", flags.model_id, flags.num_shard)
        if flags.num_shard != 1 and not flags.master_port:
            # Chosen only now, to leave others the least time to take it.
            flags = replace(flags, master_port=addresses.check_port(flags.master_addr, 0, "--master-port"))
        level = commands.child_log_level(self._environ)
        command = commands.server_command(
            "serve", self._model, uds_path=self._prefix, logger_level=level, json_output=True
        )
        environ = commands.server_environment(flags, self._environ) | {"WORLD_SIZE": str(flags.num_shard)}
        for rank in range(flags.num_shard or 1):
            self._shards.append(self._supervisor.start(f"rank {rank}", command, environ | {"RANK": str(rank)}))

    def start_router(self) -> None:
        command = commands.router_command(self._flags, self._model, self._socket, self._environ)
        environ = commands.router_environment(self._flags, self._environ)
        self._routers.append(self._supervisor.start("router", command, environ))

    def start_tgi_router(self, router: TgiRouter, workdir: Path) -> None:
        """In a fresh folder, since routers keep a tokenizer in theirs and would reuse another model's."""
        flags = self._flags
        if name := flags.tokenizer_name:
            name = str(Path(name).absolute()) if Path(name).exists() else name
        else:
            folder = self._model
            if needs_export(folder):
                folder = workdir / ".exported"
                self._run("export", "export-tokenizer", self._model, folder)
            name = tokenizer_name(flags, folder, workdir)
        self._wait_until_ready()
        facts = self._shards[0].facts
        command = router.command(flags, self._socket, name, facts["capacity"], facts["max_seq_length"])
        environ = tgi_router_environment(flags, self._environ)
        self._routers.append(self._supervisor.start("router", command, environ, workdir))

    def supervise(self) -> None:
        flags = self._flags
        self._wait_until_ready()
        self._supervisor.serving = True
        host = f"[{flags.hostname}]" if ":" in flags.hostname else flags.hostname
        logger.info("Ready at {}", f"http://{host}:{flags.port}" if self._routers else f"unix://{self._socket}")
        try:
            self._supervisor.wait(lambda: False, self._shards + self._routers)
        except Interrupted:
            logger.info("Stopping; requests have {} s to finish", flags.graceful_termination_timeout)
            self._supervisor.stop(self._routers, flags.graceful_termination_timeout, quiet=False)
            raise
        except LaunchError:
            self._supervisor.stop(self._routers, _FAILURE_GRACE)
            raise

    def _wait_until_ready(self) -> None:
        children = self._shards + self._routers
        self._supervisor.wait(lambda: all(child.ready for child in children), children)

    def _run(self, name: str, subcommand: str, *positional: object, **options: object) -> Child:
        command = commands.server_command(subcommand, *positional, json_output=True, **options)
        child = self._supervisor.run(name, command, self._server_environ)
        if child.process.returncode != 0:
            raise self._supervisor.failure(child)
        return child
