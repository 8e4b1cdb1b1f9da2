"""Flags and variables become `Options`, and `Options` become the flags and variables of a child process."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from tgi_backends.common.errors import LoadError
from tgi_backends.options.kinds import BOOLEAN, HOSTS, ORIGINS
from tgi_backends.options.option import Option, Program, UsageError, flag_name
from tgi_backends.options.schema import OPTIONS, Options

HELP_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 120}


def click_flags(program: Program) -> list[click.Parameter]:
    """Click leaves each value as text, or None. `Given` parses it, so a flag and its variable get the same checks."""
    taken = [each for each in OPTIONS.values() if program in each.takers.flag | each.ignored_by]
    # A switch's short form is a flag of its own that takes no value, so that `-ep 80` is `-e -p 80`.
    short_switches = [
        click.Option([each.short, each.name], is_flag=True, flag_value="true", hidden=True)
        for each in taken
        if each.short and each.kind is BOOLEAN
    ]
    return [*(_click_flag(each, program) for each in taken), *short_switches]


class _SwitchWithShortForm(click.Option):
    """Its line of help also names the short form."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return record and (f"{OPTIONS[str(self.name)].short}, {record[0]}", record[1])


def _click_flag(option: Option, program: Program) -> click.Option:
    names, is_launcher = [option.flag], program is Program.LAUNCHER
    settings: dict[str, Any] = {"metavar": option.kind.metavar, "multiple": option.kind in (HOSTS, ORIGINS)}
    if option.kind is BOOLEAN and is_launcher:  # `--name`, `--name false` or `--name=false`
        settings = {"is_flag": False, "flag_value": "true", "metavar": ""}
    elif option.kind is BOOLEAN and program not in option.value_follows_in:
        names, settings = [f"{option.flag}/--no-{option.flag[2:]}"], {"default": None}
    text = option.help_with_note if is_launcher else option.help
    text += f"  [default: {default}]" if (default := shown_default(option)) else ""
    ignored = program in option.ignored_by
    names += [option.short] if option.short and option.kind is not BOOLEAN else []
    flag_class = _SwitchWithShortForm if option.short and option.kind is BOOLEAN else click.Option
    return flag_class(names, help=text, hidden=option.hidden or ignored, expose_value=not ignored, **settings)


def shown_default(option: Option) -> str:
    is_plain = option.default is False or option.default in (None, "", ())
    return "" if is_plain else "true" if option.default is True else str(option.default)


def parse_flags(program: Program, name: str, description: str, argv: Sequence[str]) -> dict[str, Any]:
    """For a program without subcommands. Exits after `--help`."""
    command = click.Command(name, HELP_SETTINGS, params=click_flags(program), help=description)
    try:
        return command.make_context(name, list(argv)).params
    except click.exceptions.Exit:
        sys.exit(0)
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None


class Given:
    """A program's flags and variables, still unchecked. A flag wins, even an empty one, which means unset."""

    def __init__(self, program: Program, flags: Mapping[str, Any], environ: Mapping[str, str]) -> None:
        self.warnings: list[str] = []
        self._values: dict[str, tuple[Any, str]] = {}  # each with what an error calls it
        for name, option in OPTIONS.items():
            if flags.get(name) not in (None, ()):
                self._values[name] = flags[name], option.flag
            elif program in option.takers.variable:
                self._take_variable(option, environ)

    def _take_variable(self, option: Option, environ: Mapping[str, str]) -> None:
        for variable in (option.variable, option.other_variable):
            if text := environ.get(variable, "").strip():  # a file saved on Windows leaves a carriage return
                text, warning = option.sift_variable(text) if option.sift_variable else (text, None)
                self.warnings += [warning] if warning else []
                self._values[option.name] = text, f"{option.flag} (from {variable})" if option.takers.flag else variable
                return

    def read(self, *only: str) -> Options:
        """`only` names the options to read, such as those that are needed to log an error in the others."""
        names = [name for name in self._values if name in only or not only]
        return _apply_synonyms(Options(**{name: OPTIONS[name].read(*self._values[name]) for name in names}))

    def read_for_logging(self) -> Options:
        return self.read("json_output", "logger_level", *(name for name, each in OPTIONS.items() if each.secret))


def _apply_synonyms(options: Options) -> Options:
    if options.disable_custom_kernels and options.kernels not in ("auto", "reference"):
        raise LoadError(f"--disable-custom-kernels contradicts --kernels {options.kernels}: drop one of them.")
    return replace(
        options,
        max_input_tokens=options.max_input_tokens or options.max_input_length,
        kernels="reference" if options.disable_custom_kernels else options.kernels,
        usage_stats="off" if options.disable_usage_stats or options.disable_crash_reports else options.usage_stats,
    )


def limit_conflicts(options: Options) -> list[str]:
    """Token limits that contradict each other, whatever the model."""
    prompt, total, cache = options.max_input_tokens, options.max_total_tokens, options.max_batch_total_tokens
    conflicts = []
    if options.max_input_length not in (None, prompt):
        conflicts.append("--max-input-tokens and --max-input-length are one limit, with two values: drop the second.")
    if prompt and total and prompt >= total:
        flag = "--max-input-length" if options.max_input_length else "--max-input-tokens"
        conflicts.append(f"{flag} ({prompt}) must be less than --max-total-tokens ({total}), which includes output.")
    if total and cache and total > cache:
        conflicts.append(f"--max-total-tokens ({total}) must be at most --max-batch-total-tokens ({cache}).")
    return conflicts


def variables_for(program: Program, options: Options) -> dict[str, str]:
    return {
        each.variable: each.kind.write(getattr(options, name))
        for name, each in OPTIONS.items()
        if program in each.takers.variable and each.is_set(options)
    }


def flags_for(program: Program, options: Options) -> dict[str, Any]:
    """The values, by name, of the options that `program` takes only as flags."""
    names = [name for name, each in OPTIONS.items() if program in each.takers.flag & ~each.takers.variable]
    return {name: getattr(options, name) for name in names}


def to_arguments(values: Mapping[str, object]) -> list[str]:
    arguments = []
    for name, value in values.items():
        for each in value if isinstance(value, tuple) else [value]:
            if each is True:
                arguments.append(flag_name(name))
            elif each is not False and each not in (None, ""):
                arguments += [flag_name(name), str(each)]
    return arguments
