"""Flags, variables and kvargs are either understood or refused with a message."""

import io
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import fields

from tests.fuzz.damage import NUMBERS, TEXTS, damaged_value
from tgi_backends.common.errors import LoadError
from tgi_backends.options.command_line import Given
from tgi_backends.options.kvargs import Kvargs, kvargs_of
from tgi_backends.options.modes import MODES, normalise_mode
from tgi_backends.options.option import Program, flag_name
from tgi_backends.options.schema import OPTIONS
from tgi_launcher.command_line import parse_command_line
from tgi_launcher.resolve import resolve_options

# No command line or variable can hold a NUL, and bytes that are not UTF-8 arrive as low surrogates.
ARGUMENTS = [text.replace("\ud800", "\udc80") for text in TEXTS if "\0" not in text]
ARGUMENTS += [*map(str, NUMBERS), "inf", "0.5", "-", "--", "-p", "linear", "cpu", "eetq", "a@b=c", "[::1]", *MODES[:2]]
NAMES = [name for name, each in OPTIONS.items() if Program.LAUNCHER in each.takers.flag]


def launcher_flags(dice, folder):
    argv, environ = ["--model-id", "org/model"], {}
    for _ in range(dice.below(5)):
        name, value = dice.pick(NAMES), dice.pick(ARGUMENTS)
        flag = flag_name(name)
        argv += dice.pick([[flag, value], [f"{flag}={value}"], [flag], [], [], [flag, value], [value]])
        environ |= {name.upper(): value} if dice.below(2) else {}
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(LoadError, SystemExit):
        resolve_options(parse_command_line(argv, environ).read(), environ)


def shard_settings(dice, folder):
    names = [name for name, each in OPTIONS.items() if Program.SERVE in each.takers.variable]
    given = {dice.pick(names).upper(): dice.pick(ARGUMENTS) for _ in range(dice.below(4))}
    with suppress(LoadError):
        Kvargs.parse(kvargs_of(Given(Program.SERVE, {"model_id": str(folder)}, given).read()))


def model_kvargs(dice, folder):
    keys = [*(each.name for each in fields(Kvargs)), "finetune_config", *MODES[:2]]
    given = damaged_value(dice, {"weight_dir": "model", "mode": [MODES[0]], "cuda_graphs": [1, 2]}, keys)
    if isinstance(given, dict):
        with suppress(LoadError):
            Kvargs.parse(given)


def mode_lists(dice, folder):
    modes = [dice.pick(MODES) for _ in range(dice.below(4))]
    spelled = [dice.pick([mode, mode.upper(), f" {mode}\r\n"]) for mode in modes]
    for value in (spelled, [*spelled, "", None], str(modes), dice.pick([",", " ", " , ,"]).join(spelled)):
        assert normalise_mode(value) == sorted(set(modes), key=modes.index)


TARGETS = [launcher_flags, shard_settings, model_kvargs, mode_lists]
