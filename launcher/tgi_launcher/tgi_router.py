"""One of TGI's own routers in place of the built-in one. Its `--help` says what it takes; its version is unreliable."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from tgi_launcher.commands import ROUTER_SETTINGS, child_log_level, inherited, router_environment, to_arguments
from tgi_launcher.errors import LaunchError
from tgi_launcher.flags import Flags, flag_name

_BLOCK = 16  # routers round a prompt up to this before they compare it with their budgets
_DEFAULT_PREFILL_TOKENS = 4096
# Dropping one of these would leave the server open, or change its answers.
_ESSENTIAL = ("api_key", "tokenizer_config_path")


@dataclass(frozen=True)
class TgiRouter:
    program: str
    takes: frozenset[str]  # its flags, spelled as ours are in `Flags`

    @classmethod
    def inspect(cls, flags: Flags, environ: Mapping[str, str]) -> "TgiRouter":
        found = shutil.which(flags.router or "")
        if not found:
            raise LaunchError(f"--router {flags.router} is not a program: name a text-generation-router, or `none`.")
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
            if getattr(flags, name) and name not in takes:
                raise LaunchError(f"{program} has no {flag_name(name)}: use a newer router, or the built-in one.")
        if "hostname" not in takes and flags.hostname != Flags.hostname:
            raise LaunchError(f"{program} listens on every address: drop --hostname, or use a newer router.")
        return cls(program, takes)

    def command(self, flags: Flags, socket: Path, tokenizer: str, capacity: int, longest: int) -> list[str]:
        """`capacity` and `longest` are the shards', and stand in for the small defaults of old routers."""
        total = flags.max_total_tokens or longest
        prompt = flags.max_input_tokens or total - 1
        values = {
            name: getattr(flags, name) for name in (*ROUTER_SETTINGS, "waiting_served_ratio", "max_waiting_tokens")
        }
        values["tokenizer_config_path"] = flags.tokenizer_config_path and Path(flags.tokenizer_config_path).absolute()
        values["prometheus_port"] = flags.prometheus_port if (flags.prometheus_port or "").isdigit() else None
        for name, value in values.items():
            if name not in (*self.takes, "max_input_tokens") and getattr(flags, name) != getattr(Flags, name) and value:
                logger.info("{} has no effect on this router, which does not take it", flag_name(name))
        if flags.max_batch_prefill_tokens and "max_batch_prefill_tokens" in self.takes:
            given, raised = flags.max_batch_prefill_tokens, self._prefill_tokens(flags, prompt)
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
            "max_batch_prefill_tokens": self._prefill_tokens(flags, prompt),
            "usage_stats": flags.usage_stats or "off",
            "disable_usage_stats": flags.usage_stats != "on",
        }
        # Up to v0.9.3 the router does not ask the shards for their capacity. Those have no --ngrok-edge.
        if "ngrok_edge" not in self.takes:
            values["max_batch_total_tokens"] = max(capacity, total, self._prefill_tokens(flags, prompt))
        if "max_batch_prefill_tokens" not in self.takes:
            values["max_batch_size"] = None  # v0.8.2 would derive its capacity from it; the shards keep the limit
        return [self.program, *to_arguments({name: value for name, value in values.items() if name in self.takes})]

    def _prefill_tokens(self, flags: Flags, prompt: int) -> int:
        """Before v2.4.1, which added --payload-limit, a prompt over this budget may stay queued for ever."""
        budget = flags.max_batch_prefill_tokens or _DEFAULT_PREFILL_TOKENS
        return budget if "payload_limit" in self.takes else max(budget, -(-prompt // _BLOCK) * _BLOCK)


def tgi_router_environment(flags: Flags, environ: Mapping[str, str]) -> dict[str, str]:
    # Routers from v2.1.1 to v2.3.1 take their block size and prefix caching from these, not from the shards.
    return router_environment(flags, environ) | {
        "ATTENTION": "paged",
        "FLASH_DECODING": "0",
        "USE_PREFIX_CACHING": "0",
        "LOG_LEVEL": child_log_level(environ).lower(),
    }


def needs_export(model_path: Path) -> bool:
    """Whether some router would fail to read the model's tokenizer or chat template as they are saved."""
    tokenizer = model_path / "tokenizer.json"
    if not tokenizer.is_file() or (model_path / "chat_template.jinja").exists():
        return True
    content = tokenizer.read_bytes()
    return not content.lstrip().startswith(b"{") or re.search(rb'"merges"\s*:\s*\[\s*\[', content) is not None


def tokenizer_name(flags: Flags, folder: Path, workdir: Path) -> str:
    """Routers show this name as the model's id, so `folder` gets a link of that name in their working directory."""
    model = Path(flags.model_id or "")
    if model.is_absolute() and model == folder:
        return str(folder)
    name = Path(*(part for part in model.parts if part not in ("/", "..")))
    link = workdir / (name if name.parts else "model")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(folder)
    return str(link.relative_to(workdir))
