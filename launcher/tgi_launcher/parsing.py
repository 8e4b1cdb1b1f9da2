"""The command line and the environment become `Flags`."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NoReturn, get_type_hints

import typer

from tgi_launcher.errors import LaunchError
from tgi_launcher.flags import Flags, flag_name

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off")
_SWITCHES = {name for name, hint in get_type_hints(Flags).items() if hint in (bool, bool | None)}
_NAMES = {flag_name(each.name): each.name for each in fields(Flags)}
_SHORT_FLAGS = ("-p", "-g", "-e", "-V", "-h")
# ENV and VERSION are set for other purposes in many containers.
VARIABLES = {name: name.upper() for name in _NAMES.values() if name not in ("env", "version")}
SAGEMAKER_VARIABLES = {
    "model_id": "HF_MODEL_ID",
    "revision": "HF_MODEL_REVISION",
    "num_shard": "SM_NUM_GPUS",
    "quantize": "HF_MODEL_QUANTIZE",
    "trust_remote_code": "HF_MODEL_TRUST_REMOTE_CODE",
}


def build_command() -> Any:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})(Flags)
    command = typer.main.get_command(app)
    for parameter in command.params:
        parameter.secondary_opts = []  # TGI has no `--no-...` forms
    return command


def parse_flags(argv: Sequence[str], environ: Mapping[str, str]) -> Flags:
    """Exits on `--help`, and with 2 and a usage message if something cannot be parsed."""
    if argv and argv[0] == "serve":  # how SageMaker starts an image, whose own PORT it knows nothing of
        argv, environ = argv[1:], {**environ, "PORT": environ.get("SAGEMAKER_BIND_TO_PORT", "").strip() or "8080"}
    arguments, overrides = _lift_values(argv)
    defaults: dict[str, Any] = {}
    variables = _find_variables(environ)
    # Stripped, since a file of variables saved on Windows leaves a carriage return on each.
    for name, text in ({name: environ[each].strip() for name, each in variables.items()} | overrides).items():
        if text and name in _SWITCHES:
            defaults[name] = _boolean(name, text)
        elif text:
            defaults[name] = [text] if name == "cors_allow_origin" else text
    try:
        parsed = build_command().main(
            arguments, "text-generation-launcher", standalone_mode=False, default_map=defaults
        )
    except Exception as error:
        # Typer's usage errors have no public class that is the same in all of its releases.
        if not hasattr(error, "format_message"):
            raise
        name = getattr(getattr(error, "param", None), "name", "")
        origin = f" (from {variables[name]})" if name in variables and flag_name(name) not in arguments else ""
        _usage_error(error.format_message(), origin)
    if not isinstance(parsed, Flags):
        sys.exit(parsed)
    return parsed


def read_router_variable(value: str) -> tuple[str, str | None]:
    """With a warning, if it is dropped: TGI does not read ROUTER, so a stack's shared variables may hold another's."""
    value = value.strip()
    if value.lower() in ("", "none") or value.startswith(("/", ".", "text-generation")) or shutil.which(value):
        return value, None
    return "", f"ROUTER={value!r} names no program, and is ignored."


def _usage_error(message: str, origin: str = "") -> NoReturn:
    typer.echo(f"Error{origin}: {message}\nSee `text-generation-launcher --help`.", err=True)
    sys.exit(2)


def _find_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variable that sets each flag, of those that one sets."""
    candidates = (*SAGEMAKER_VARIABLES.items(), *VARIABLES.items())
    return {name: variable for name, variable in candidates if environ.get(variable, "").strip()}


def _lift_values(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Take out what typer cannot parse: a switch with a value, and an empty value, which means unset."""
    arguments: list[str] = []
    lifted: dict[str, str] = {}
    rest = list(argv)
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        name = _NAMES.get(flag)
        has_value = bool(equals)
        if name and not equals and rest and not (name in _SWITCHES and rest[0].startswith("-")):
            value, has_value = rest.pop(0), True
            # An unquoted empty variable would otherwise make `--api-key $KEY --json-output` a key that all can guess.
            if value.partition("=")[0] in (*_NAMES, *_SHORT_FLAGS):
                _usage_error(f"{flag} needs a value, but is followed by {value.partition('=')[0]}.")
        if not name or not has_value:
            arguments.append(argument)
        elif name in _SWITCHES or not value.strip():
            lifted[name] = value.strip()
        else:
            arguments += [flag, value.strip()]
    return arguments, lifted


def _boolean(name: str, text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise LaunchError(f"{flag_name(name)} ({name.upper()}) must be true or false, not {text!r}.")
    return text.lower() in _TRUE
