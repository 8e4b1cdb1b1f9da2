"""A launch from start to end: find the model, check it, start the shards and the router, and supervise them."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from loguru import logger

from tgi_backends.checkpoints.layout import ADAPTER_CONFIG, speculator_kind
from tgi_backends.common.channel import Status
from tgi_backends.common.scratch import SCRATCH_VARIABLE
from tgi_backends.options.command_line import flags_for
from tgi_backends.options.option import NoEffect, Program
from tgi_backends.options.schema import OPTIONS, Options
from tgi_launcher import addresses, commands
from tgi_launcher.children import Child
from tgi_launcher.cluster_config import cluster_config
from tgi_launcher.errors import Interrupted
from tgi_launcher.head_node import HeadNode
from tgi_launcher.model_files import ModelFiles
from tgi_launcher.ranks import Ranks
from tgi_launcher.reaper import Reaper
from tgi_launcher.resolve import log_no_effect
from tgi_launcher.stalls import Clock
from tgi_launcher.standby import start_standby
from tgi_launcher.supervisor import Supervisor
from tgi_launcher.tgi_router import READY_TEXT, TgiRouter, needs_export, tgi_router_environment, tokenizer_name
from tgi_launcher.worker_links import WorkerLinks
from tgi_launcher.worker_node import WorkerNode


def launch(options: Options, environ: Mapping[str, str]) -> None:
    """Returns after a signal; any other end is a LoadError."""
    tgi_router = None
    if options.node_rank:
        logger.info("This is node {}; the router's flags have effect only on node 0", options.node_rank)
    elif options.router == "none":
        # These get no message: the shards use the first two as well, and Docker images set the others.
        unremarkable = ("max_total_tokens", "max_batch_size", "hostname", "port")
        for name in (*flags_for(Program.TGI_ROUTER, options), "api_key"):
            if name not in unremarkable and OPTIONS[name].is_set(options):
                logger.info("{} has no effect: set it on your router", OPTIONS[name].flag)
    else:
        addresses.check_port(options.hostname, options.port, "--port")
        if options.router:
            tgi_router = TgiRouter.inspect(options, environ)
        else:
            log_no_effect(options, NoEffect.BUILT_IN_ROUTER)
    if options.num_shard != 1 and not options.node_rank:
        addresses.check_port(options.master_addr, options.master_port or 0, "--master-port")
    prefix, folder = addresses.public_prefix(options), addresses.private_folder()
    with (
        contextlib.suppress(Interrupted),
        Reaper(folder, addresses.socket_paths(prefix, options) if prefix else []) as reaper,
        Supervisor(Clock(options.stall_timeout), reaper.note_groups) as supervisor,
    ):
        server = _Server(options, {**environ, SCRATCH_VARIABLE: str(folder)}, prefix or folder / "shard", supervisor)
        server.find_model()
        server.supervise(server.check_model(), tgi_router, folder / "router")
    logger.info("Stopped")


class _Server:
    def __init__(self, options: Options, environ: Mapping[str, str], prefix: Path, supervisor: Supervisor) -> None:
        self._options = options
        self._environ = environ
        self._prefix = prefix
        self._socket = addresses.socket_paths(prefix, options)[0]
        self._supervisor = supervisor
        self._model = Path(options.model_id).absolute()
        standby = start_standby(options, environ, prefix)
        self._standby = standby and supervisor.watch(standby)

    def find_model(self) -> None:
        options = self._options
        is_whole = (self._model / "config.json").is_file() and not (self._model / ADAPTER_CONFIG).exists()
        is_whole = is_whole and not speculator_kind(self._model)
        if not is_whole or options.weights_cache_override or options.lora_adapters or options.draft_model:
            self._model = Path(self._run(Program.DOWNLOAD, options.model_id)["model_path"])

    def check_model(self) -> Status:
        checked = self._run(Program.CHECK, self._model)
        if checked["device"] == "cpu":
            log_no_effect(self._options, NoEffect.NO_GPU)
        return checked

    def supervise(self, checked: Status, tgi_router: TgiRouter | None, workdir: Path) -> None:
        options, supervisor = self._options, self._supervisor
        files = ModelFiles(options, self._model, checked["adapter_folders"])
        ranks = Ranks(options, self._environ, files, self._prefix, supervisor, self._standby)
        config = cluster_config(options, files, checked["device"]) if options.nnodes > 1 else {}
        if options.node_rank:
            WorkerNode(options, config, ranks, supervisor).run()
            return
        start_router: Callable[[], Child] | None = None if options.router else partial(self._start_router, files)
        if tgi_router:
            start_router = self._prepare_tgi_router(tgi_router, workdir, ranks, files)
        host = f"[{options.hostname}]" if ":" in options.hostname else options.hostname
        head = HeadNode(options, ranks, WorkerLinks(options, config, supervisor), start_router, supervisor)
        head.run(f"http://{host}:{options.port}" if start_router else f"unix://{self._socket}")

    def _start_router(self, files: ModelFiles) -> Child:
        files.require_unchanged()
        command = commands.router_command(self._options, self._model, self._socket, self._environ)
        return Child(
            "router", command, commands.environment(Program.ROUTER, self._options, self._environ) | files.environ
        )

    def _prepare_tgi_router(
        self, router: TgiRouter, workdir: Path, ranks: Ranks, files: ModelFiles
    ) -> Callable[[], Child]:
        """TGI's routers save a tokenizer in their working directory and reuse it, so `workdir` is a new one."""
        options = self._options
        workdir.mkdir()
        if given := options.tokenizer_name:
            name = str(Path(given).absolute()) if Path(given).exists() else given
        else:
            folder = self._model
            if needs_export(folder):
                folder = workdir / ".exported"
                self._run(Program.EXPORT, self._model, folder)
            name = tokenizer_name(options, folder, workdir)

        def start() -> Child:
            files.require_unchanged()
            command = router.command(
                options, self._socket, name, ranks.status["capacity"], ranks.status["max_seq_length"]
            )
            return Child("router", command, tgi_router_environment(options, self._environ), workdir, READY_TEXT)

        return start

    def _run(self, program: Program, *positional: object) -> Status:
        """Run a command of `text-generation-server` to its end, and return what it reported."""
        command = commands.server_command(program, self._options, self._environ, *positional)
        environ = commands.environment(Program.CHECK, self._options, self._environ)  # the download checks too
        return self._supervisor.run(Child(str(program.name).lower(), command, environ)).status
