"""`text-generation-server`. Each command imports what it needs, so that help and bad flags are answered at once."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from loguru import logger

from tgi_adapter.logs import configure_logs
from tgi_adapter.model_files import check_found, find, locate_adapters, locate_draft_model, located_kvargs
from tgi_backends.checkpoints.layout import speculator_kind
from tgi_backends.common.channel import STANDBY_VARIABLE, report_fatal, tell_launcher
from tgi_backends.common.errors import LoadError
from tgi_backends.common.streams import guard_streams
from tgi_backends.options.command_line import HELP_SETTINGS, Given, click_flags
from tgi_backends.options.kvargs import Kvargs, kvargs_of
from tgi_backends.options.option import Program
from tgi_backends.options.schema import Options

app = click.Group(context_settings=HELP_SETTINGS)


def _command(name: str, program: Program) -> Callable[[Callable[..., None]], click.Command]:
    parameters = [click.Argument(["model_id"], metavar="MODEL"), *click_flags(program)]
    return app.command(name, params=parameters, epilog="MODEL is a folder, a GGUF file or a hub repository.")


def _start(program: Program, flags: dict[str, Any]) -> Options:
    """Set up the log, and read the options."""
    given = Given(program, flags, os.environ)
    early = given.read_for_logging()
    configure_logs(early.logger_level, early.json_output)
    options = given.read()
    for warning in () if options.rank else given.warnings:
        logger.warning("{}", warning)
    return options


@_command("serve", Program.SERVE)
def serve(**flags: Any) -> None:
    """Run one rank of a model, as RANK of WORLD_SIZE, behind a gRPC socket."""
    if os.environ.pop(STANDBY_VARIABLE, None):
        from tgi_adapter.standby import await_model

        flags["model_id"] = await_model(Given(Program.SERVE, flags, os.environ).read())
    options = _start(Program.SERVE, flags)
    from tgi_adapter.shard import run_idle_shard, run_shard

    options = replace(options, num_shard=options.world_size)
    Kvargs.parse(kvargs_of(options))  # so that a bad value is reported before a long download
    kvargs = located_kvargs(find(options).complete(options.trust_remote_code), options)
    if options.rank and kvargs["world_size"] == 1:
        run_idle_shard(options)
    # The interpreter's own exit would wait for threads that are blocked on ranks which have left.
    os._exit(run_shard(kvargs, options))


@_command("download-weights", Program.DOWNLOAD)
def download_weights(**flags: Any) -> None:
    """Fetch the files that serving needs, unless they are there already or the model cannot be served."""
    options = _start(Program.DOWNLOAD, flags)
    # TGI's launcher also runs this for each of --lora-adapters, whose bases are not needed, and then omits the flag.
    found = find(options, with_base=options.merge_lora or options.check_first)
    if speculator_kind(found.path):
        found = find(options)
    if options.check_first and found.headers:
        report = check_found(found, Given(Program.CHECK, flags, os.environ).read())
        if report.problems:
            raise LoadError(" ".join(report.problems))
    elif options.check_first and found.download and found.download.has_config:
        from tgi_backends.text.tokenizer import load_tokenizer

        found.refuse_unservable(options.trust_remote_code)
        load_tokenizer(found.path)
    path = found.complete(options.trust_remote_code)
    locate_adapters(options)
    locate_draft_model(options)
    logger.info("The model is in {}", path)
    tell_launcher(model_path=str(path))


@_command("check", Program.CHECK)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(as_json: bool, **flags: Any) -> None:
    """Say whether a model will load and fit, from its config, tokenizer and tensor headers. Exits with 1 if not."""
    configure_logs("ERROR", json_output=False)
    given = Given(Program.CHECK, flags, os.environ)
    try:
        options = given.read()
        found = find(options)
        if found.download and not found.headers:
            found.refuse_unservable(options.trust_remote_code)
            raise LoadError(
                f"The weights of {options.model_id} are not safetensors, so they can be checked only once they are "
                "here. Run `text-generation-server download-weights` on it first."
            )
        report = check_found(found, options)
    except LoadError as error:
        problems = [str(error)]
        click.echo(json.dumps({"problems": problems}) if as_json else str(error))
    else:
        report.notes += given.warnings
        problems = report.problems
        click.echo(report.to_json() if as_json else report.to_text())
        tell_launcher(device=report.device, adapter_folders=dict(report.kvargs.lora_adapters))
    if problems:
        tell_launcher(error=" ".join(problems))
        sys.exit(1)


@_command("export-tokenizer", Program.EXPORT)
@click.argument("folder", type=Path)
def export_tokenizer(folder: Path, **flags: Any) -> None:
    """Write a model's tokenizer, chat template and any settings for images to FOLDER, as TGI's routers read them."""
    options = _start(Program.EXPORT, flags)
    from tgi_backends.text import export

    export.export_tokenizer(find(options, weights=False).complete(), folder)
    logger.info("Exported the tokenizer to {}", folder)


def main() -> None:
    guard_streams()
    try:
        sys.exit(app(prog_name="text-generation-server", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:  # Ctrl-C
        sys.exit(130)
    except LoadError as error:
        report_fatal(str(error))
    except Exception as error:
        report_fatal(f"Unexpected failure: {error}\n{traceback.format_exc()}")
    os._exit(1)
