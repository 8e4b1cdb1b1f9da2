"""One of TGI's own routers in place of the built-in one. Its `--help` says what it takes; its version is unreliable."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from tgi_backends.options.command_line import flags_for, to_arguments
from tgi_backends.options.option import Program, flag_name
from tgi_backends.options.schema import OPTIONS, Options
from tgi_launcher.commands import environment, inherited
from tgi_launcher.errors import LaunchError
from tgi_launcher.logs import log_level

READY_TEXT = "Connected"  # how its log says that it serves
_BLOCK = 16  # routers round a prompt up to this before they compare it with their budgets
_DEFAULT_PREFILL_TOKENS = 4096
# Dropping one of these would leave the server open, or change its answers.
_ESSENTIAL = ("api_key", "tokenizer_config_path")


@dataclass(frozen=True)
class TgiRouter:
    program: str
    takes: frozenset[str]  # its flags, spelled as the fields of `Options` are

    @classmethod
    def inspect(cls, options: Options, environ: Mapping[str, str]) -> "TgiRouter":
        found = shutil.which(options.router or "")
        if not found:
            raise LaunchError(f"--router {options.router} is not a program: name a text-generation-router, or `none`.")
        program = str(Path(found).absolute())
        try:
            result = subprocess.run(
                [program, "--help"], env=inherited(environ), capture_output=True, text=True, timeout=30, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise LaunchError(f"--router {program} cannot be run: {error}") from None
        takes = frozenset(name.replace("-", "_") for name in re.findall(r"--([a-z][a-z-]+)", result.stdout))
        if "master_shard_uds_path" not in takes:
            raise LaunchError(
                f"--router {program} does not answer --help as TGI's router does. {result.stderr}".strip()
            )
        for name in _ESSENTIAL:
            if getattr(options, name) and name not in takes:
                raise LaunchError(f"{program} has no {flag_name(name)}: use a newer router, or the built-in one.")
        if "hostname" not in takes and options.hostname != Options.hostname:
            raise LaunchError(f"{program} listens on every address: drop --hostname, or use a newer router.")
        return cls(program, takes)

    def command(self, options: Options, socket: Path, tokenizer: str, capacity: int, longest: int) -> list[str]:
        """The shards' KV `capacity` and `longest` sequence replace the small defaults of old routers."""
        total = options.max_total_tokens or longest
        prompt = options.max_input_tokens or total - 1
        values = flags_for(Program.TGI_ROUTER, options)
        values["tokenizer_config_path"] = (
            options.tokenizer_config_path and Path(options.tokenizer_config_path).absolute()
        )
        values["prometheus_port"] = options.prometheus_port if (options.prometheus_port or "").isdigit() else None
        for name, value in values.items():
            # Older routers have the last two under other names.
            if name not in (*self.takes, "max_input_tokens", "usage_stats") and OPTIONS[name].is_set(options) and value:
                logger.info("{} has no effect on this router, which does not take it", flag_name(name))
        if options.max_batch_prefill_tokens and "max_batch_prefill_tokens" in self.takes:
            given, raised = options.max_batch_prefill_tokens, self._prefill_tokens(options, prompt)
            if raised > given:
                logger.info(
                    "--max-batch-prefill-tokens is {} for this router, which needs a whole prompt to fit", raised
                )
        values |= {
            "master_shard_uds_path": socket,
            "tokenizer_name": tokenizer,
            "json_output": True,
            "max_input_tokens": prompt,
            "max_input_length": None if "max_input_tokens" in self.takes else prompt,
            "max_total_tokens": total,
            "max_batch_prefill_tokens": self._prefill_tokens(options, prompt),
            "usage_stats": options.usage_stats or "off",
            "disable_usage_stats": options.usage_stats != "on",
        }
        # Up to v0.9.3, routers do not ask the shards for their capacity. --ngrok-edge marks the later ones.
        if "ngrok_edge" not in self.takes:
            values["max_batch_total_tokens"] = max(capacity, total, self._prefill_tokens(options, prompt))
        if "max_batch_prefill_tokens" not in self.takes:
            values["max_batch_size"] = None  # v0.8.2 would derive its capacity from it; the shards keep the limit
        return [self.program, *to_arguments({name: value for name, value in values.items() if name in self.takes})]

    def _prefill_tokens(self, options: Options, prompt: int) -> int:
        """Before v2.4.1, which added --payload-limit, a prompt over this budget may stay queued for ever."""
        budget = options.max_batch_prefill_tokens or _DEFAULT_PREFILL_TOKENS
        return budget if "payload_limit" in self.takes else max(budget, -(-prompt // _BLOCK) * _BLOCK)


def tgi_router_environment(options: Options, environ: Mapping[str, str]) -> dict[str, str]:
    # Routers from v2.1.1 to v2.3.1 take their block size and prefix caching from these, not from the shards.
    return environment(Program.TGI_ROUTER, options, environ) | {
        "ATTENTION": "paged",
        "FLASH_DECODING": "0",
        "USE_PREFIX_CACHING": "0",
        "LOG_LEVEL": level.lower() if (level := log_level(environ)) in ("TRACE", "DEBUG") else "info",  # for READY_TEXT
    }


def needs_export(model_path: Path) -> bool:
    """Whether some router would fail to read the model's tokenizer or chat template as they are saved."""
    tokenizer = model_path / "tokenizer.json"
    if not tokenizer.is_file() or (model_path / "chat_template.jinja").exists():
        return True
    content = tokenizer.read_bytes()
    return not content.lstrip().startswith(b"{") or re.search(rb'"merges"\s*:\s*\[\s*\[', content) is not None


def tokenizer_name(options: Options, folder: Path, workdir: Path) -> str:
    """Routers show this name as the model's id, so `folder` gets a link of that name in their working directory."""
    model = Path(options.model_id)
    if model.is_absolute() and model == folder:
        return str(folder)
    name = Path(*(part for part in model.parts if part not in ("/", "..")))
    link = workdir / (name if name.parts else "model")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(folder)
    return str(link.relative_to(workdir))
