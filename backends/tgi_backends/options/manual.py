"""`python -m tgi_backends.options.manual docs/flags.md` rewrites that page's table of the launcher's flags."""

import re
import sys
from pathlib import Path

from tgi_backends.options.command_line import shown_default
from tgi_backends.options.kvargs import OPTION_OF_KEY
from tgi_backends.options.option import Program
from tgi_backends.options.schema import OPTIONS


def with_current_table(page: str) -> str:
    keys = {name: key for key, name in OPTION_OF_KEY.items()}
    rows = ["| Flag | Default | What it does | kvargs key |\n|---|---|---|---|\n"]
    for name, option in OPTIONS.items():
        if Program.LAUNCHER in option.takers.flag:
            flags = _code(option.flag, option.short, option.other_variable)
            default, key = shown_default(option), keys.get(name, "")
            rows.append(f"| {flags} | {_code(default)} | {option.help_with_note} | {_code(key)} |\n")
    before, after = re.split(r"^\| Flag \|.*\n(?:\|.*\n)*", page, flags=re.MULTILINE)
    return before + "".join(rows).replace("  |", " |") + after


def _code(*texts: str) -> str:
    return ", ".join(f"`{text}`" for text in texts if text)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_table(path.read_text()))
