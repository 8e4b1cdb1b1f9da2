"""Options are checked against each other, and those that depend on the machine are settled."""

import ipaddress
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from loguru import logger

from tgi_backends.options.command_line import limit_conflicts
from tgi_backends.options.kvargs import Kvargs, kvargs_of
from tgi_backends.options.option import NoEffect
from tgi_backends.options.schema import OPTIONS, Options
from tgi_launcher.errors import LaunchError


def resolve_options(options: Options, environ: Mapping[str, str]) -> Options:
    """Afterwards `model_id` and `num_shard` are set, and `hostname` is an IP address."""
    if not options.model_id:
        raise LaunchError("--model-id (MODEL_ID) is required: name a folder, a GGUF file or a hub repository.")
    if options.ngrok:
        raise LaunchError("--ngrok (NGROK) is not supported: run the ngrok agent beside the server, pointed at --port.")
    if conflicts := limit_conflicts(options):
        raise LaunchError(conflicts[0])
    if options.tokenizer_config_path and not os.path.isfile(options.tokenizer_config_path):  # noqa: PTH113
        raise LaunchError(f"--tokenizer-config-path: there is no file {options.tokenizer_config_path}.")
    if options.node_rank >= options.nnodes:
        raise LaunchError(
            f"--node-rank ({options.node_rank}) counts from 0, so must be below --nnodes ({options.nnodes})."
        )
    try:
        options.master_addr.encode("idna")
    except UnicodeError:
        raise LaunchError(f"{options.master_addr} is not a host's name: choose another --master-addr.") from None
    options = replace(
        options,
        num_shard=_shard_count(options, environ),
        master_port=options.master_port or (Kvargs.master_port if options.nnodes > 1 else None),
        hostname=_address(options.hostname),
        router="none" if (options.router or "").lower() == "none" else options.router,
    )
    Kvargs.parse(kvargs_of(options))  # what the shards would refuse is refused before a long download
    log_no_effect(options, NoEffect.ALWAYS)
    if os.path.lexists(options.model_id):
        log_no_effect(options, NoEffect.LOCAL_MODEL)
    if options.num_shard == 1:
        log_no_effect(options, NoEffect.ONE_SHARD)
    if not options.otlp_endpoint:
        log_no_effect(options, NoEffect.NO_COLLECTOR)
    return options


def log_no_effect(options: Options, circumstance: NoEffect) -> None:
    """Name each option that was set, and that does nothing in this circumstance."""
    for option in OPTIONS.values():
        if option.no_effect is circumstance and option.is_set(options):
            logger.info("{} has {}", option.flag, option.no_effect_text.replace("`", ""))


def _shard_count(options: Options, environ: Mapping[str, str]) -> int:
    on_one = options.sharded is False or options.kernels == "cpu"
    count = options.num_shard or options.nnodes * (1 if on_one else max(1, _visible_gpus(environ)))
    if options.sharded and count < 2:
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
