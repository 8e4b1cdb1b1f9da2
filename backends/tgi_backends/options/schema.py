"""Every option of every program: TGI's, past and present, and ours.

One entry gives an option its flag, its variable, its checks, its way from the launcher to the children that take it,
and its row in docs/flags.md. Put it in `ModelOptions` if the model or the engine reads it, and otherwise in `Options`.
"""

import shutil
from dataclasses import dataclass
from typing import Literal

from tgi_backends.options import kinds
from tgi_backends.options.kinds import count
from tgi_backends.options.modes import MODE_LIST, read_mode_variable
from tgi_backends.options.option import NoEffect, Program, Takers, option, options_of
from tgi_backends.options.schemes import AT_LOAD, QUANTIZE
from tgi_backends.specs.model import DtypeName

_LAUNCHER, _ROUTER, _TGI_ROUTER = Program.LAUNCHER, Program.ROUTER, Program.TGI_ROUTER
_SERVE, _CHECK, _DOWNLOAD, _EXPORT = Program.SERVE, Program.CHECK, Program.DOWNLOAD, Program.EXPORT
_MODEL = _LAUNCHER | _SERVE | _CHECK
_SERVER = _SERVE | _CHECK | _DOWNLOAD | _EXPORT

# The launcher hands an option to a child as a variable if the child reads that, and otherwise as a flag.
LAUNCHER = Takers(_LAUNCHER, _LAUNCHER)
SHARDS = Takers(_MODEL, _MODEL)
SHARDS_AND_DOWNLOAD = Takers(_MODEL | _DOWNLOAD, _MODEL | _DOWNLOAD)
ROUTERS = Takers(_LAUNCHER | _ROUTER | _TGI_ROUTER, _LAUNCHER)
SHARDS_AND_ROUTERS = Takers(SHARDS.flag | ROUTERS.flag, SHARDS.variable)
TGI_ROUTER = Takers(_LAUNCHER | _TGI_ROUTER, _LAUNCHER)

_CLAMPED = "lowered, with a warning, to the most that a step takes on the device"
_NO_TUNNEL = {"no_effect": NoEffect.ALWAYS, "note": "no tunnel is opened", "hidden": True}
_NO_BATCHES = {"no_effect": NoEffect.BUILT_IN_ROUTER, "note": "it admits requests at every step"}


def _read_router_variable(value: str) -> tuple[str, str | None]:
    if value.lower() in ("", "none") or value.startswith(("/", ".", "text-generation")) or shutil.which(value):
        return value, None
    return "", f"ROUTER={value!r} names no program, and is ignored."


# The formatter would give each argument of an entry its own line.
# fmt: off
@dataclass(frozen=True, kw_only=True)
class _FileOptions:
    """Where the model's files are. A class of their own only so that they come first in `--help`."""

    model_id: str = option("", "A model or an adapter, on disk or on the hub. Clients see this as its name.",
        Takers(_LAUNCHER | _ROUTER, _LAUNCHER), other_variable="HF_MODEL_ID")
    revision: str | None = option(None, "The hub repository's branch, tag or commit.",
        Takers(_LAUNCHER | _SERVER, _LAUNCHER), other_variable="HF_MODEL_REVISION", no_effect=NoEffect.LOCAL_MODEL)
    huggingface_hub_cache: str | None = option(None, "The folder that downloads are kept in.",
        Takers(_LAUNCHER | _CHECK, _LAUNCHER))
    weights_cache_override: str | None = option(None, "A folder that already holds the model's files.",
        Takers(_LAUNCHER | _SERVER, _LAUNCHER | _SERVER))
    tokenizer_config_path: str | None = option(None, "Another `tokenizer_config.json`, for its template.", ROUTERS)
    lora_adapters: str | None = option(None, "`id`, `id@revision` or `id=folder`, separated by commas.",
        SHARDS_AND_DOWNLOAD)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Each is also a kvargs key, and an attribute of `Kvargs`, of the same name."""

    lora_adapter_dir: str | None = option(None, "The only folder that `/v1/load_lora_adapter` may read. Unset: off.",
        SHARDS, same_on_all_nodes=True)
    trust_remote_code: bool = option(False, "Run the code of a model that has no family here.",
        SHARDS_AND_DOWNLOAD, other_variable="HF_MODEL_TRUST_REMOTE_CODE")
    quantize: str | None = option(None, "Quantise while loading, such as `eetq` or `bitsandbytes-nf4`.",
        SHARDS, QUANTIZE, other_variable="HF_MODEL_QUANTIZE", same_on_all_nodes=True)
    mode: tuple[str, ...] = option((), "LightLLM's modes, separated by commas. May be empty.",
        SHARDS, MODE_LIST, sift_variable=read_mode_variable, same_on_all_nodes=True)
    kernels: Literal["auto", "reference", "cpu", "triton"] = option("auto", "`auto`, `reference`, `cpu` or `triton`.",
        SHARDS, same_on_all_nodes=True)
    kv_cache_dtype: Literal["fp8_e4m3fn", "fp8_e5m2"] | None = option(None,
        "`fp8_e4m3fn` or `fp8_e5m2`, for a smaller cache.", SHARDS, same_on_all_nodes=True)
    prefix_caching: bool = option(True, "`false` stops requests from reusing the KV cache of a common prefix.",
        SHARDS, other_variable="USE_PREFIX_CACHING", value_follows_in=_SERVER)
    speculate: int | None = option(None,
        "The most tokens to guess ahead in a step; `0` for none. Unset: none, unless a model is given to guess.",
        SHARDS, count(0))
    adaptive_speculation: bool = option(True, "`false` always guesses `--speculate` tokens, whether or not that pays.",
        SHARDS, value_follows_in=_SERVER)
    draft_model: str | None = option(None, "A small model with the same tokenizer, or a speculator, to guess with.",
        SHARDS_AND_DOWNLOAD, same_on_all_nodes=True)
    draft_quantize: str | None = option(None, "Like `--quantize`, or `none`. Unset: 8 bits, unless it is quantised.",
        SHARDS, kinds.choice("none", *AT_LOAD))
    cuda_graphs: tuple[int, ...] | None = option(None, "Batch sizes to capture, separated by commas; `0` for none.",
        SHARDS, kinds.BATCH_SIZES, no_effect=NoEffect.NO_GPU, same_on_all_nodes=True)
    rope_scaling: Literal["linear", "dynamic", "yarn"] | None = option(None,
        "`linear`, `dynamic` or `yarn`, in place of the model's scaling.", SHARDS, same_on_all_nodes=True)
    rope_factor: float | None = option(None, "The factor of `--rope-scaling`. Alone, it means `linear`.",
        SHARDS, kinds.POSITIVE, same_on_all_nodes=True)
    baichuan_generation: int | None = option(None, "`1` or `2`, for a Baichuan whose files do not tell.",
        SHARDS, count(1, 2), same_on_all_nodes=True)
    watermark_gamma: float = option(0.5, "The share of tokens that the watermark favours.", SHARDS, kinds.FRACTION)
    watermark_delta: float = option(2.0, "What the watermark adds to their logits.", SHARDS)
    max_images: int = option(
        8, "The most images in a request; 0 serves only text.", SHARDS_AND_ROUTERS, count(0), same_on_all_nodes=True
    )
    max_image_pixels: int = option(64_000_000, "The most pixels in an image, before it is resized.", SHARDS)
    image_cache_size: int = option(256, "MiB of encoded images to keep for later requests.", SHARDS, count(0))
    nnodes: int = option(1, "Hosts that share the `--num-shard` shards equally.",
        SHARDS, count(1, 1024), same_on_all_nodes=True)
    master_addr: str = option("localhost", "Where the shards meet: an address of node 0.",
        SHARDS, kinds.WORD, no_effect=NoEffect.ONE_SHARD)


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions, _FileOptions):
    """What one program was given. Options that it does not take keep their defaults."""

    # The shards. `Kvargs` has some of these under LightLLM's names.
    master_port: int | None = option(None, "The port that they meet on. Unset: a free one, or 29500 with `--nnodes`.",
        SHARDS, count(0, 65535), no_effect=NoEffect.ONE_SHARD)
    node_rank: int = option(0, "This host's number, from 0. Node 0 runs the router.", LAUNCHER, count(0))
    num_shard: int | None = option(None, "Tensor-parallel processes. Unset: one per visible GPU, or 1.",
        Takers(_LAUNCHER | _CHECK, _LAUNCHER | _CHECK), count(1, 1024), other_variable="SM_NUM_GPUS",
        same_on_all_nodes=True)
    sharded: bool | None = option(None, "`false` means one shard; `true` insists on several.",
        LAUNCHER, ignored_by=_SERVE | _CHECK, value_follows_in=_CHECK)
    dtype: DtypeName | None = option(None, "`float16`, `bfloat16` or `float32`. Unset: as stored.",
        SHARDS, kinds.DTYPE, same_on_all_nodes=True)
    disable_custom_kernels: bool = option(False, "The same as `--kernels reference`.", SHARDS)
    cuda_memory_fraction: float = option(0.95, "The share of each GPU's memory to use.",
        SHARDS, kinds.FRACTION, no_effect=NoEffect.NO_GPU)
    shard_uds_path: str | None = option(None, "The prefix of the shards' sockets. Unset: a private one.", LAUNCHER)

    # Limits
    max_input_tokens: int | None = option(None, "The longest prompt. Unset: one less than the total.",
        SHARDS_AND_ROUTERS)
    max_input_length: int | None = option(None, "The old name of `--max-input-tokens`.", SHARDS)
    max_total_tokens: int | None = option(None, "Prompt plus output. Unset: what model and memory allow.",
        SHARDS_AND_ROUTERS, count(2), same_on_all_nodes=True)
    max_batch_total_tokens: int | None = option(None, "The KV cache's tokens. Unset: fitted to memory.",
        SHARDS, same_on_all_nodes=True)
    max_batch_prefill_tokens: int | None = option(None, "Tokens in one step; longer prompts are cut up.",
        SHARDS, note=_CLAMPED, same_on_all_nodes=True)
    max_batch_size: int | None = option(None, "Requests that run at once.",
        SHARDS_AND_ROUTERS, note=_CLAMPED, same_on_all_nodes=True)
    max_concurrent_requests: int = option(128, "Requests in flight before the answer is 429.", ROUTERS)
    max_best_of: int = option(2, "The largest `best_of`.", ROUTERS)
    max_stop_sequences: int = option(4, "The most stop strings in a request.", ROUTERS, count(0))
    max_top_n_tokens: int | None = option(None,
        "The most top tokens at a position. By default: 5 on TGI's routes, and 20 on `/v1`.", ROUTERS, count(0))
    max_client_batch_size: int = option(4, "The most prompts in a request.", ROUTERS)
    payload_limit: int = option(2_000_000, "The largest HTTP body in bytes.", ROUTERS)
    max_image_fetch_size: int = option(20_000_000, "The largest image to fetch from a URL, in bytes.", ROUTERS)
    image_host: tuple[str, ...] = option((), "A private `host` or `host:port` to fetch images from. Repeatable.",
        ROUTERS, kinds.HOSTS)

    # The router
    router: str | None = option(None, "A TGI router to start in place of the built-in one, or `none`.",
        LAUNCHER, sift_variable=_read_router_variable)
    hostname: str = option("0.0.0.0", "The IP address to listen on. A name but `localhost` means all.", ROUTERS)
    port: int = option(3000, "The HTTP port.", ROUTERS, count(1, 65535), short="-p")
    # Routers get it as a variable, since every user of the host can read arguments.
    api_key: str | None = option(None, "The bearer token that clients must present.",
        Takers(_LAUNCHER, ROUTERS.flag), secret=True)
    cors_allow_origin: tuple[str, ...] = option((), "An origin that browsers may call from. Repeatable.",
        ROUTERS, kinds.ORIGINS)
    validation_workers: int = option(2, "Threads that tokenise requests of each size. The largest get half as many.",
        ROUTERS)
    disable_grammar_support: bool = option(False, "Reject requests that have a grammar.", ROUTERS)
    parse_control_tokens: bool = option(False, "Read control tokens that are typed in a chat, as TGI does.", ROUTERS)
    separate_reasoning: bool = option(False, "Give a model's thinking as `reasoning_content` by default.",
        ROUTERS)
    otlp_endpoint: str | None = option(None, "The collector that the router sends traces to.",
        ROUTERS, ignored_by=_SERVE)
    otlp_service_name: str = option("text-generation-inference.router", "The service's name in those traces.",
        ROUTERS, ignored_by=_SERVE, no_effect=NoEffect.NO_COLLECTOR)
    tokenizer_name: str = option("", "Where the router finds the tokenizer.",
        ROUTERS, no_effect=NoEffect.BUILT_IN_ROUTER, note="it reads the model's own")
    waiting_served_ratio: float | None = option(None, "For TGI's router.",
        TGI_ROUTER, kinds.NOT_NEGATIVE, **_NO_BATCHES)
    max_waiting_tokens: int | None = option(None, "For TGI's router.", TGI_ROUTER, count(0), **_NO_BATCHES)
    # Text, since Kubernetes sets PROMETHEUS_PORT to a URL if there is a service of that name.
    prometheus_port: str | None = option(None, "For TGI's router.",
        TGI_ROUTER, no_effect=NoEffect.BUILT_IN_ROUTER, note="it has `/metrics` on `--port`")
    usage_stats: Literal["on", "off", "no-stack"] | None = option(None, "For TGI's router. Unset: `off`.",
        TGI_ROUTER, no_effect=NoEffect.BUILT_IN_ROUTER, note="it sends none")
    enable_prefill_logprobs: bool = option(False, "",
        LAUNCHER, no_effect=NoEffect.ALWAYS, note="prompt logprobs are always available")
    ngrok: bool = option(False, "Refused: run the ngrok agent beside the server instead.", LAUNCHER)
    ngrok_authtoken: str | None = option(None, "", LAUNCHER, None, secret=True, **_NO_TUNNEL)
    ngrok_edge: str | None = option(None, "", LAUNCHER, None, **_NO_TUNNEL)

    # The launcher
    json_output: bool = option(False, "Log one JSON object per line.",
        Takers(_LAUNCHER | _SERVE | _DOWNLOAD | _EXPORT, _LAUNCHER))
    graceful_termination_timeout: int = option(90, "Seconds that requests get to finish after a signal.",
        LAUNCHER, count(0), short="-g")
    stall_timeout: float = option(120, "Seconds without progress before a shard counts as frozen; `0` for never.",
        LAUNCHER, kinds.NOT_NEGATIVE)
    max_restarts: int = option(5, "Restarts within ten minutes of service before the launcher exits.",
        LAUNCHER, count(0))
    # These two have no variables, since many containers set ENV and VERSION for other purposes.
    env: bool = option(False, "Log facts about this machine, then carry on.", Takers(_LAUNCHER), short="-e")
    version: bool = option(False, "Print the version and exit.", Takers(_LAUNCHER), short="-V")

    # Dropped by TGI
    enable_cuda_graphs: bool = option(False, "",
        LAUNCHER, no_effect=NoEffect.ALWAYS, note="graphs are on by default; see `--cuda-graphs`", hidden=True)
    disable_usage_stats: bool = option(False, "The same as `--usage-stats off`.", LAUNCHER, hidden=True)
    disable_crash_reports: bool = option(False, "The same as `--usage-stats off`.", LAUNCHER, hidden=True)
    ngrok_domain: str | None = option(None, "", LAUNCHER, None, **_NO_TUNNEL)
    ngrok_username: str | None = option(None, "", LAUNCHER, None, **_NO_TUNNEL)
    ngrok_password: str | None = option(None, "", LAUNCHER, None, secret=True, **_NO_TUNNEL)

    # Only for a launcher's children
    rank: int | None = option(None, "", Takers(variable=_SERVE), count(0))
    world_size: int | None = option(None, "", Takers(variable=_SERVE))
    uds_path: str = option("/tmp/text-generation-server", "The socket's path, before `-RANK`.", Takers(_SERVE))
    logger_level: str = option("INFO", "The least level to log.", Takers(_SERVE | _DOWNLOAD | _ROUTER), kinds.LOG_LEVEL)
    check_first: bool = option(False, "Fetch no weights that `check` would refuse here.",
        Takers(_DOWNLOAD), hidden=True)
    extension: str | None = option(None, ignored_by=_DOWNLOAD)
    auto_convert: bool = option(True, ignored_by=_DOWNLOAD)
    merge_lora: bool = option(False, "For an adapter, fetch its base model too.", Takers(_DOWNLOAD))
    master_shard_uds_path: str = option("/tmp/text-generation-server-0", "Rank 0's socket.", Takers(_ROUTER))
    model_sha: str | None = option(None, "The model's commit, for `/info`.", Takers(_ROUTER))
    compute_type: str | None = option(None, "For a response header.", Takers(variable=_ROUTER))
    docker_label: str | None = option(None, "For `/info`.", Takers(variable=_ROUTER))
# fmt: on


OPTIONS = options_of(Options)
