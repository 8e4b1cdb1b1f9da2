"""Flags are checked against each other, and those that depend on the machine are settled."""

import ipaddress
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.options.modes import known_modes
from tgi_launcher.errors import LaunchError
from tgi_launcher.flags import Flags, flag_name

_TGI_MASTER_PORT = 29500
_REFUSED = {"ngrok": "run the ngrok agent beside the server, pointed at --port"}
_NO_EFFECT = {
    "enable_prefill_logprobs": "prompt logprobs are always available",
    "enable_cuda_graphs": "graphs are on by default; see --cuda-graphs",
} | dict.fromkeys(
    ("ngrok_authtoken", "ngrok_edge", "ngrok_domain", "ngrok_username", "ngrok_password"), "no tunnel is opened"
)


def resolve_flags(flags: Flags, environ: Mapping[str, str]) -> Flags:
    """Afterwards `model_id` and `num_shard` are set, `hostname` is an address, and old names have become new ones."""
    if not flags.model_id:
        raise LaunchError("--model-id (MODEL_ID) is required: name a folder, a GGUF file or a hub repository.")
    for name, alternative in _REFUSED.items():
        if getattr(flags, name):
            raise LaunchError(f"{flag_name(name)} ({name.upper()}) is not supported: {alternative}.")
    if (
        None not in (flags.max_input_tokens, flags.max_input_length)
        and flags.max_input_tokens != flags.max_input_length
    ):
        raise LaunchError("--max-input-tokens and --max-input-length are one limit, with two values: drop the second.")
    if flags.tokenizer_config_path and not Path(flags.tokenizer_config_path).is_file():
        raise LaunchError(f"--tokenizer-config-path: there is no file {flags.tokenizer_config_path}.")
    usage_stats = "off" if flags.disable_usage_stats or flags.disable_crash_reports else flags.usage_stats
    if usage_stats and usage_stats.lower() not in ("on", "off", "no-stack"):
        raise LaunchError(f"--usage-stats must be on, off or no-stack, not {usage_stats!r}.")
    flags = replace(
        flags,
        max_input_tokens=flags.max_input_tokens or flags.max_input_length,
        num_shard=_shard_count(flags, environ),
        master_port=flags.master_port or (_TGI_MASTER_PORT if flags.nnodes > 1 else None),
        hostname=_address(flags.hostname),
        cors_allow_origin=_origins(flags.cors_allow_origin or []) or None,
        usage_stats=usage_stats and usage_stats.lower(),
        router="none" if (flags.router or "").lower() == "none" else flags.router,
    )
    _check_mode(flags)
    _check_limits(flags)
    _check_nodes(flags)
    note_ignored(flags, _NO_EFFECT)
    if Path(flags.model_id or "").exists():
        note_ignored(flags, {"revision": "the model is local"})
    if flags.num_shard == 1:
        note_ignored(flags, dict.fromkeys(("master_addr", "master_port"), "there is one shard"))
    if not flags.otlp_endpoint:
        note_ignored(flags, {"otlp_service_name": "there is no --otlp-endpoint"})
    return flags


def note_ignored(flags: Flags, reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        if getattr(flags, name) != getattr(Flags, name):
            logger.info("{} has no effect: {}", flag_name(name), reason)


def _origins(values: list[str]) -> list[str]:
    """Routers compare them exactly with what browsers send, which is in lower case and has no final slash."""
    return [origin.lower().rstrip("/") for value in values for origin in value.replace(",", " ").split()]


def _check_mode(flags: Flags) -> None:
    """The shards get it as a variable, in which they would forgive a bad value."""
    try:
        known_modes(flags.mode)
    except LoadError as error:
        raise LaunchError(str(error)) from None


def _check_limits(flags: Flags) -> None:
    prompt, total, cache = flags.max_input_tokens, flags.max_total_tokens, flags.max_batch_total_tokens
    if prompt and total and prompt >= total:
        flag = "--max-input-length" if flags.max_input_length else "--max-input-tokens"
        raise LaunchError(f"{flag} ({prompt}) must be less than --max-total-tokens ({total}), which includes output.")
    if total and cache and total > cache:
        raise LaunchError(f"--max-total-tokens ({total}) must be at most --max-batch-total-tokens ({cache}).")
    if not flags.stall_timeout >= 0:
        raise LaunchError("--stall-timeout must be a number of seconds, or 0 for never.")


def _check_nodes(flags: Flags) -> None:
    if flags.node_rank >= flags.nnodes:
        raise LaunchError(f"--node-rank ({flags.node_rank}) counts from 0, so must be below --nnodes ({flags.nnodes}).")
    if (flags.num_shard or 1) % flags.nnodes:
        raise LaunchError(
            f"--num-shard ({flags.num_shard}) counts the shards of all hosts: "
            f"set it to a multiple of --nnodes ({flags.nnodes})."
        )
    try:
        flags.master_addr.encode("idna")
    except UnicodeError:
        raise LaunchError(f"{flags.master_addr} is not a host's name: choose another --master-addr.") from None


def _shard_count(flags: Flags, environ: Mapping[str, str]) -> int:
    on_one = flags.sharded is False or (flags.kernels or "").lower() == "cpu"
    count = flags.num_shard or flags.nnodes * (1 if on_one else max(1, _visible_gpus(environ)))
    if flags.sharded and count < 2:
        raise LaunchError("--sharded true needs two shards or more: set --num-shard, or drop --sharded.")
    return count


def _visible_gpus(environ: Mapping[str, str]) -> int:
    """As TGI counts them: without either variable, one GPU is used however many there are."""
    devices = environ.get("CUDA_VISIBLE_DEVICES", environ.get("NVIDIA_VISIBLE_DEVICES", "")).strip()
    if devices in ("all", "void"):
        return len(gpu_names())
    return len([device for device in devices.split(",") if device.strip()])


def gpu_names() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return result.stdout.strip().splitlines() if result.returncode == 0 else []


def _address(hostname: str) -> str:
    if hostname.lower() == "localhost":
        return "127.0.0.1"
    try:
        return str(ipaddress.ip_address(hostname.strip("[]")))
    except ValueError:
        # Docker puts the container's id in HOSTNAME.
        logger.info("--hostname {} is not an IP address, so the server listens on 0.0.0.0", hostname)
        return "0.0.0.0"
