"""The arguments and environments of our own children: the shards' commands and the built-in router."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from tgi_launcher.flags import Flags, flag_name
from tgi_launcher.logs import log_level
from tgi_launcher.parsing import VARIABLES

# These reach `text-generation-server` as variables of the same names, which is how TGI passes most of them.
_SHARD_SETTINGS = (
    "huggingface_hub_cache",
    "weights_cache_override",
    "num_shard",
    "dtype",
    "mode",
    "quantize",
    "lora_adapters",
    "trust_remote_code",
    "kernels",
    "disable_custom_kernels",
    "kv_cache_dtype",
    "speculate",
    "cuda_graphs",
    "cuda_memory_fraction",
    "rope_scaling",
    "rope_factor",
    "watermark_gamma",
    "watermark_delta",
    "master_addr",
    "master_port",
    "nnodes",
    "max_input_tokens",
    "max_total_tokens",
    "max_batch_total_tokens",
    "max_batch_prefill_tokens",
    "max_batch_size",
)
# Flags that the built-in router and TGI's take under the launcher's names.
ROUTER_SETTINGS = (
    "hostname",
    "port",
    "max_concurrent_requests",
    "max_best_of",
    "max_stop_sequences",
    "max_top_n_tokens",
    "max_input_tokens",
    "max_total_tokens",
    "max_client_batch_size",
    "max_batch_size",
    "validation_workers",
    "payload_limit",
    "tokenizer_config_path",
    "disable_grammar_support",
    "parse_control_tokens",
    "cors_allow_origin",
    "otlp_endpoint",
    "otlp_service_name",
)
ONLY_FOR_TGI_ROUTER = {
    "waiting_served_ratio": "the built-in router admits requests at every step",
    "max_waiting_tokens": "the built-in router admits requests at every step",
    "tokenizer_name": "the built-in router reads the model's own tokenizer",
    "prometheus_port": "the built-in router serves /metrics on --port",
    "usage_stats": "the built-in router sends no statistics",
}


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """Without the launcher's own variables: children read the same names, and would undo what the flags decided."""
    dropped = {*VARIABLES.values(), "PROMETHEUS_MULTIPROC_DIR"}  # another service's, but the metrics library obeys it
    return {name: value for name, value in environ.items() if name not in dropped}


def to_arguments(values: Mapping[str, object]) -> list[str]:
    arguments = []
    for name, value in values.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            if each is True:
                arguments.append(flag_name(name))
            elif each is not None and each is not False:
                arguments += [flag_name(name), str(each)]
    return arguments


def server_command(subcommand: str, *positional: object, **options: object) -> list[str]:
    """Our own `text-generation-server`. PATH may lack it, or have TGI's."""
    script = Path(sys.executable).with_name("text-generation-server")
    program = [sys.executable, str(script)] if script.is_file() else [sys.executable, "-P", "-m", "tgi_adapter"]
    return [*program, subcommand, *to_arguments(options), "--", *map(str, positional)]


def server_environment(flags: Flags, environ: Mapping[str, str]) -> dict[str, str]:
    values = {name.upper(): getattr(flags, name) for name in _SHARD_SETTINGS}
    values["HF_HUB_CACHE"] = flags.huggingface_hub_cache  # the newer name would otherwise win over the flag
    return inherited(environ) | {
        name: str(value) for name, value in values.items() if value is not None and value is not False
    }


def child_log_level(environ: Mapping[str, str]) -> str:
    """Children say that they are ready at INFO, so they log at least that; the launcher filters."""
    return level if (level := log_level(environ)) in ("TRACE", "DEBUG") else "INFO"


def router_command(flags: Flags, model_path: Path, socket: Path, environ: Mapping[str, str]) -> list[str]:
    snapshots = [folder for folder in (model_path, *model_path.parents) if folder.parent.name == "snapshots"]
    options = {name: getattr(flags, name) for name in ROUTER_SETTINGS} | {
        "master_shard_uds_path": socket,
        "tokenizer_name": model_path,
        "model_id": flags.model_id,
        "model_sha": snapshots[0].name if snapshots and not os.path.lexists(flags.model_id or "") else None,
        "logger_level": child_log_level(environ),
    }
    return [sys.executable, "-P", "-m", "tgi_router", *to_arguments(options)]


def router_environment(flags: Flags, environ: Mapping[str, str]) -> dict[str, str]:
    # Not an argument, which every user of the host could read.
    return inherited(environ) | ({"API_KEY": flags.api_key} if flags.api_key else {})
