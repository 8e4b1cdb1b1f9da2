"""`text-generation-server`. Each command imports what it needs, so that help and bad flags are answered at once."""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from loguru import logger

from tgi_adapter.adapters import parse_adapters
from tgi_adapter.kvargs import MODEL_SETTINGS, OTHER_SETTINGS, Settings, build_kvargs
from tgi_adapter.logs import configure_logs
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path
from tgi_backends.common.streams import guard_streams
from tgi_backends.options.modes import read_mode_variable

if TYPE_CHECKING:
    from tgi_backends.hub.locate import Found
    from tgi_backends.planning.check import Report

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[str, typer.Argument(help="A folder, a GGUF file or a hub repository.")]
Trust = Annotated[bool, typer.Option(help="Run the code of a model that has no family here.")]
Ignored = typer.Option(hidden=True)  # passed by TGI's launcher, and without effect here


def _takes_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` one option for each model setting, which it receives in `**flags`."""
    option = Annotated[str | None, typer.Option(help="As the launcher's flag, and its variable.")]
    names = (*MODEL_SETTINGS, *OTHER_SETTINGS)
    own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option) for name in names]
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return command


@app.command()
@_takes_model_flags
def serve(
    model_id: Model,
    revision: str | None = None,
    uds_path: Annotated[Path, typer.Option(help="`-RANK` is appended.")] = Path("/tmp/text-generation-server"),
    logger_level: str = "INFO",
    json_output: bool = False,
    sharded: Annotated[bool, Ignored] = False,
    trust_remote_code: Trust = False,
    otlp_endpoint: Annotated[str | None, Ignored] = None,
    otlp_service_name: Annotated[str | None, Ignored] = None,
    **flags: str | None,
) -> None:
    """Run one rank of a model, as RANK of WORLD_SIZE, behind a gRPC socket."""
    configure_logs(logger_level, json_output)
    from tgi_adapter.shard import run_shard, run_spare

    flags["mode"], warning = _choose_mode(flags["mode"])
    settings = Settings(flags | {"trust_remote_code": "true" if trust_remote_code else None}, os.environ)
    if warning and not settings.get("rank", int):
        logger.warning("{}", warning)
    trusts_code = build_kvargs(Path(model_id), settings).get("trust_remote_code")  # bad flags come before a download
    kvargs = _kvargs(_find(model_id, revision, settings.flags).complete(bool(trusts_code)), settings)
    if kvargs["world_size"] == 1 and 0 < kvargs["tp_rank"] < (settings.get("world_size", int) or 1):
        run_spare(kvargs["tp_rank"], uds_path)
    status = run_shard(kvargs, uds_path, settings.get("max_input_tokens", int))
    # The interpreter's own exit would wait for threads that are blocked on ranks which have left.
    os._exit(status)


@app.command()
def download_weights(
    model_id: Model,
    revision: str | None = None,
    logger_level: str = "INFO",
    json_output: bool = False,
    extension: Annotated[str, Ignored] = ".safetensors",
    auto_convert: Annotated[bool, Ignored] = True,
    trust_remote_code: Trust = False,
    merge_lora: Annotated[bool, Ignored] = False,
    check_first: Annotated[bool, typer.Option(hidden=True)] = False,  # our launcher's: it will serve here, and at once
) -> None:
    """Fetch the files that serving needs, unless they are there already or the model cannot be served."""
    configure_logs(logger_level, json_output)
    flags = {"trust_remote_code": "true" if trust_remote_code else None, "mode": _choose_mode(None)[0]}
    found = _find(model_id, revision, {})
    if check_first and found.headers and (problems := _check(found, _as_first_rank(flags)).problems):
        raise LoadError(" ".join(problems))
    path = found.complete(bool(found.download and _trusts_code(found, _as_first_rank(flags))))
    _locate_adapters(Settings({}, os.environ))
    logger.bind(model_path=str(path)).info("The model is in {}", path)


@app.command()
@_takes_model_flags
def check(
    model_id: Model,
    revision: str | None = None,
    num_shard: Annotated[str | None, typer.Option(help="The number of ranks.")] = None,
    huggingface_hub_cache: str | None = None,
    weights_cache_override: str | None = None,
    max_input_length: Annotated[str | None, typer.Option(help="The old name of --max-input-tokens.")] = None,
    disable_custom_kernels: Annotated[bool, typer.Option("--disable-custom-kernels")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    sharded: Annotated[str | None, Ignored] = None,
    trust_remote_code: Trust = False,
    **flags: str | None,
) -> None:
    """Say whether a model will load and fit, from its config and tensor headers. Exits with 1 if it will not."""
    configure_logs("ERROR", json_output=False)
    flags["mode"], warning = _choose_mode(flags["mode"])
    flags |= {
        "num_shard": num_shard,
        "huggingface_hub_cache": huggingface_hub_cache,
        "weights_cache_override": weights_cache_override,
        "max_input_tokens": flags["max_input_tokens"] or max_input_length,
        "disable_custom_kernels": "true" if disable_custom_kernels else None,
        "trust_remote_code": "true" if trust_remote_code else None,
    }
    try:
        settings = _as_first_rank(flags)
        found = _find(model_id, revision, flags)
        if found.download and not found.headers:
            found.refuse_unservable(_trusts_code(found, settings))
            raise LoadError(
                f"The weights of {model_id} are not safetensors, so they can be checked only once they are here. "
                "Run `text-generation-server download-weights` on it first."
            )
        report = _check(found, settings)
    except LoadError as error:
        typer.echo(json.dumps({"problems": [str(error)]}) if as_json else str(error))
        raise typer.Exit(1) from None
    report.notes += [warning] if warning else []
    typer.echo(report.to_json() if as_json else report.to_text())
    raise typer.Exit(1 if report.problems else 0)


@app.command()
def export_tokenizer(
    model_id: Model,
    out_dir: Annotated[Path, typer.Argument(help="The folder to write, for the router's --tokenizer-name.")],
    revision: str | None = None,
    json_output: bool = False,
) -> None:
    """Write a model's tokenizer and chat template in the form that every TGI router reads."""
    configure_logs("INFO", json_output)
    from tgi_backends.text import export

    export.export_tokenizer(_find(model_id, revision, {}, weights=False).complete(), out_dir)
    logger.info("Exported the tokenizer to {}", out_dir)


def _choose_mode(flag: str | None) -> tuple[str, str | None]:
    """With a warning, if there is one."""
    return read_mode_variable(os.environ.get("MODE", "")) if flag is None else (flag, None)


def _as_first_rank(flags: Mapping[str, str | None]) -> Settings:
    shards = Settings(flags, os.environ).get("num_shard", int)
    return Settings({**flags, "rank": "0", "world_size": str(1 if shards is None else shards)}, os.environ)


def _trusts_code(found: "Found", settings: Settings) -> bool:
    return bool(build_kvargs(found.path, settings).get("trust_remote_code"))


def _check(found: "Found", settings: Settings) -> "Report":
    from tgi_adapter.check import check_settings

    return check_settings(_kvargs(found.path, settings), settings, found.headers)


def _kvargs(model: Path, settings: Settings) -> dict[str, Any]:
    from tgi_backends.checkpoints.transformers_backend import needs_transformers

    kvargs = build_kvargs(model, settings)
    if adapters := _locate_adapters(settings):
        kvargs["lora_adapters"] = adapters
    is_first = kvargs["tp_rank"] == 0
    if not needs_transformers(Path(kvargs["weight_dir"])):
        if is_first and kvargs.get("trust_remote_code"):
            logger.info("--trust-remote-code has no effect: this model's family is built in")
    elif kvargs["world_size"] > 1 and kvargs.get("nnodes", 1) == 1:
        if is_first:
            logger.warning("This model runs through transformers, on one shard instead of {}", kvargs["world_size"])
        kvargs["world_size"] = 1
    return kvargs


def _locate_adapters(settings: Settings) -> dict[str, str]:
    if pinned := os.environ.get("LIGHTSHARD_ADAPTER_FOLDERS"):  # by our launcher, since a branch in the cache may move
        return dict(json.loads(pinned))
    folders = {}
    for name, path, revision in settings.get("lora_adapters", parse_adapters) or ():
        try:
            found = as_path(path) if path else _find(name, revision, settings.flags, adapter=True).complete()
        except LoadError as error:
            advice = str(error).replace("--model-id", "--lora-adapters").replace("--revision", "the part after @")
            raise LoadError(advice) from None
        folders[name] = str(found)
    return folders


def _find(model_id: str, revision: str | None, flags: Mapping[str, str | None], **wanted: bool) -> "Found":
    _prepare_hub_variables()
    from tgi_backends.hub.locate import find_model

    return find_model(
        model_id,
        revision,
        cache_dir=flags.get("huggingface_hub_cache"),
        weights_override=None if wanted.get("adapter") else Settings(flags, os.environ).get("weights_cache_override"),
        report=lambda line: logger.info("{}", line),
        **wanted,
    )


def _prepare_hub_variables() -> None:
    """huggingface_hub reads its variables once, when imported, and takes an empty one for a value."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        os.environ[name] = os.environ[name].strip()
        if not os.environ[name]:
            del os.environ[name]
    # TGI's launcher and image ask for a downloader that is not installed with us.
    os.environ.pop("HF_HUB_ENABLE_HF_TRANSFER", None)


def main() -> None:
    guard_streams()
    try:
        app(prog_name="text-generation-server")
    except LoadError as error:
        logger.error("{}", error)
        os._exit(1)
    except Exception as error:
        logger.exception("Unexpected failure: {}", error)
        os._exit(1)
