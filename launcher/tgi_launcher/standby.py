"""A lone rank is started early, so that it imports torch while the model is fetched and checked."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from tgi_backends.common.cgroups import available_memory
from tgi_backends.common.channel import STANDBY_VARIABLE
from tgi_backends.options.option import Program
from tgi_backends.options.schema import Options
from tgi_launcher import commands
from tgi_launcher.children import Child

_LEAST_FREE_BYTES = 1 << 30  # with less, torch could exhaust the memory before the check says that the model will


def start_standby(options: Options, environ: Mapping[str, str], prefix: Path) -> Child | None:
    """Several ranks would slow the check and its errors, and a model may turn out to need only one of them."""
    if options.num_shard != 1 or available_memory() < _LEAST_FREE_BYTES:
        return None
    options = commands.rank_options(options, prefix, 0, None)
    command = commands.server_command(Program.SERVE, options, environ, options.model_id)
    environ = commands.environment(Program.SERVE, options, environ) | {STANDBY_VARIABLE: "1"}
    return Child("rank 0", command, environ, has_input=True)


def release(rank: Child, model: Path, variables: Mapping[str, str]) -> None:
    """Tell it what was not known at its start, and so let it load."""
    assert rank.process.stdin
    with contextlib.suppress(BrokenPipeError), rank.process.stdin as pipe:  # its end is noticed like any rank's
        pipe.write(json.dumps({"model": str(model), "variables": variables}).encode())
