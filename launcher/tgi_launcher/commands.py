"""The arguments and environments of our own children: `text-generation-server` and the built-in router."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tgi_backends.checkpoints.layout import OWN_SPECULATOR
from tgi_backends.options.command_line import flags_for, to_arguments, variables_for
from tgi_backends.options.option import Program
from tgi_backends.options.schema import OPTIONS, Options
from tgi_launcher.logs import log_level

_SUBCOMMANDS = {
    Program.SERVE: "serve",
    Program.CHECK: "check",
    Program.DOWNLOAD: "download-weights",
    Program.EXPORT: "export-tokenizer",
}
LAUNCHER_VARIABLES = {
    name
    for each in OPTIONS.values()
    for name in (each.variable, each.other_variable)
    if name and Program.LAUNCHER in each.takers.variable
}


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """Without the launcher's own variables: children read the same names, and would undo what the flags decided."""
    dropped = {*LAUNCHER_VARIABLES, "PROMETHEUS_MULTIPROC_DIR"}  # meant for another service, but our metrics obey it
    return {name: value for name, value in environ.items() if name not in dropped}


def environment(program: Program, options: Options, environ: Mapping[str, str]) -> dict[str, str]:
    cache = {"HF_HUB_CACHE": options.huggingface_hub_cache} if options.huggingface_hub_cache else {}
    return inherited(environ) | cache | variables_for(program, options)


def server_command(program: Program, options: Options, environ: Mapping[str, str], *positional: object) -> list[str]:
    """Ours is found beside the interpreter, since PATH may lack it or have TGI's."""
    script = Path(sys.executable).with_name("text-generation-server")
    start = [sys.executable, str(script)] if script.is_file() else [sys.executable, "-P", "-m", "tgi_adapter"]
    return [*start, _SUBCOMMANDS[program], *_arguments(program, options, environ), "--", *map(str, positional)]


def rank_options(options: Options, prefix: Path, rank: int, port: int | None) -> Options:
    return replace(options, uds_path=str(prefix), world_size=options.num_shard, rank=rank, master_port=port)


def router_command(options: Options, model_path: Path, socket: Path, environ: Mapping[str, str]) -> list[str]:
    named = link.readlink() if (link := model_path / OWN_SPECULATOR).is_symlink() else model_path
    snapshots = [folder for folder in (named, *named.parents) if folder.parent.name == "snapshots"]
    commit = snapshots[0].name if snapshots and not os.path.lexists(options.model_id) else None
    options = replace(options, master_shard_uds_path=str(socket), tokenizer_name=str(model_path), model_sha=commit)
    return [sys.executable, "-P", "-m", "tgi_router", *_arguments(Program.ROUTER, options, environ)]


def _arguments(program: Program, options: Options, environ: Mapping[str, str]) -> list[str]:
    for_child = replace(options, json_output=True, logger_level=log_level(environ), check_first=True)
    return to_arguments(flags_for(program, for_child))
