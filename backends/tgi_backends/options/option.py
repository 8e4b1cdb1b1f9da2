"""What an entry of the schema can say about an option."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Enum, Flag, auto
from typing import Any, NamedTuple, TypeVar

from tgi_backends.common.errors import LoadError
from tgi_backends.options.kinds import BadNumber, Kind, kind_of

T = TypeVar("T")


class UsageError(LoadError):
    """A command line that cannot be parsed."""


class Program(Flag):
    NONE = 0
    LAUNCHER = auto()
    SERVE = auto()  # this and the next three are the commands of `text-generation-server`
    CHECK = auto()
    DOWNLOAD = auto()
    EXPORT = auto()
    ROUTER = auto()  # the built-in one
    TGI_ROUTER = auto()


class Takers(NamedTuple):
    """The programs that take an option as a flag, and those that read its variable."""

    flag: Program = Program.NONE
    variable: Program = Program.NONE


class NoEffect(Enum):
    """When an option does nothing. The launcher then says so, if the option was set."""

    ALWAYS = ""
    LOCAL_MODEL = " with a local model"
    ONE_SHARD = " with one shard"
    NO_GPU = " without a GPU"
    NO_COLLECTOR = " without `--otlp-endpoint`"
    BUILT_IN_ROUTER = " with the built-in router"


@dataclass(frozen=True)
class Option:
    name: str  # `max_best_of` is the flag `--max-best-of` and the variable MAX_BEST_OF
    default: Any
    kind: Kind
    help: str
    takers: Takers
    short: str = ""
    other_variable: str = ""  # read if its own is unset
    # For a variable that other programs set too: gives the part of its value that is ours, and a warning or None.
    sift_variable: Callable[[str], tuple[str, str | None]] | None = None
    ignored_by: Program = Program.NONE  # commands that accept the flag only because TGI's do
    value_follows_in: Program = Program.NONE  # commands in which this switch is written `--name true`
    no_effect: NoEffect | None = None
    note: str = ""  # why it has no effect, or else what it is clamped to
    same_on_all_nodes: bool = False
    secret: bool = False  # kept out of logs
    hidden: bool = False  # kept out of `--help`

    @property
    def flag(self) -> str:
        return flag_name(self.name)

    @property
    def variable(self) -> str:
        return self.name.upper()

    @property
    def no_effect_text(self) -> str:
        return f"no effect{self.no_effect.value}{': ' * bool(self.note)}{self.note}" if self.no_effect else ""

    @property
    def help_with_note(self) -> str:
        note = self.no_effect_text or self.note
        return f"{self.help} {note[0].upper()}{note[1:]}.".strip() if note else self.help

    def is_set(self, options: object) -> bool:
        return bool(getattr(options, self.name) != self.default)

    def read(self, value: Any, label: str) -> Any:
        """None and blank text give the default. `label` is what an error calls the option."""
        if is_blank(value):
            return self.default
        try:
            return self.kind.read(value)
        except LoadError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            message = f"{label} must be {self.kind.expected}, not {reprlib.repr(value)}."
            raise (UsageError if isinstance(error, BadNumber) else LoadError)(message) from None


def option(default: T, help: str = "", takers: Takers | None = None, kind: Kind | None = None, **details: Any) -> T:
    """A dataclass's field that declares an option. `details` are further fields of `Option`."""
    entry = {"help": help, "takers": takers or Takers(), "kind": kind, **details}
    return field(default=default, repr=not details.get("secret"), metadata=entry)


def options_of(cls: Any) -> dict[str, Option]:
    """The options that a dataclass declares, by name."""
    entries = [(each, dict(each.metadata)) for each in fields(cls) if each.metadata]
    return {
        each.name: Option(each.name, each.default, entry.pop("kind") or kind_of(each.type), **entry)
        for each, entry in entries
    }


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
