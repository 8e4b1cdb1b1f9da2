"""Every flag of TGI's launcher, past and present, and ours. Each also reads its name in capitals as a variable."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

_UINT32_MAX = 2**32 - 1


def _flag(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, **limits)


def _count(text: str, least: int = 1, most: int = _UINT32_MAX) -> Any:
    return typer.Option(help=text, min=least, max=most, metavar="N")


def _old(text: str) -> Any:
    return typer.Option(help=text, hidden=True)


@dataclass(frozen=True)
class Flags:
    """Serve a language model with TGI's HTTP API."""

    # The model
    model_id: Annotated[str | None, _flag("A folder, a GGUF file or a hub repository. Required.")] = None
    revision: Annotated[str | None, _flag("The hub repository's branch, tag or commit.")] = None
    huggingface_hub_cache: Annotated[str | None, _flag("The folder that downloads are kept in.")] = None
    weights_cache_override: Annotated[str | None, _flag("A folder that already holds the model's files.")] = None
    tokenizer_config_path: Annotated[str | None, _flag("Another `tokenizer_config.json`, for its template.")] = None
    trust_remote_code: Annotated[bool, _flag("Run the code of a model that has no family here.")] = False
    quantize: Annotated[str | None, _flag("Quantise while loading, such as `eetq` or `bitsandbytes-nf4`.")] = None
    lora_adapters: Annotated[str | None, _flag("`id`, `id@revision` or `id=folder`, separated by commas.")] = None

    # The shards
    num_shard: Annotated[
        int | None, _count("Tensor-parallel processes. Unset: one per visible GPU, or 1.", 1, 1024)
    ] = None
    sharded: Annotated[bool | None, _flag("`false` means one shard; `true` insists on several.")] = None
    dtype: Annotated[str | None, _flag("`float16`, `bfloat16` or `float32`. Unset: as stored.")] = None
    mode: Annotated[str | None, _flag("LightLLM's modes, separated by commas. May be empty.")] = None
    kernels: Annotated[str | None, _flag("`auto`, `reference`, `cpu` or `triton`.")] = None
    disable_custom_kernels: Annotated[bool, _flag("The same as `--kernels reference`.")] = False
    kv_cache_dtype: Annotated[str | None, _flag("`fp8_e4m3fn` or `fp8_e5m2`, for a smaller cache.")] = None
    speculate: Annotated[int | None, _count("Tokens to guess ahead in each step, from n-grams.", 0)] = None
    cuda_graphs: Annotated[str | None, _flag("Batch sizes to capture, separated by commas; `0` for none.")] = None
    cuda_memory_fraction: Annotated[float | None, _flag("The share of each GPU's memory to use. Unset: 0.95.")] = None
    rope_scaling: Annotated[str | None, _flag("`linear` or `dynamic`, in place of the model's scaling.")] = None
    rope_factor: Annotated[float | None, _flag("The factor of `--rope-scaling`. Alone, it means `linear`.")] = None
    watermark_gamma: Annotated[float | None, _flag("The share of tokens that the watermark favours.")] = None
    watermark_delta: Annotated[float | None, _flag("What the watermark adds to their logits.")] = None
    shard_uds_path: Annotated[str | None, _flag("The prefix of the shards' sockets. Unset: a private one.")] = None
    master_addr: Annotated[str, _flag("Where the shards meet: an address of node 0.")] = "localhost"
    master_port: Annotated[
        int | None, _flag("The port that they meet on. Unset: a free one, or 29500 with `--nnodes`.", min=1, max=65535)
    ] = None
    nnodes: Annotated[int, _count("Hosts that share the `--num-shard` shards equally.", 1, 1024)] = 1
    node_rank: Annotated[int, _count("This host's number, from 0. Node 0 runs the router.", 0)] = 0

    # Limits
    max_input_tokens: Annotated[int | None, _count("The longest prompt. Unset: one less than the total.")] = None
    max_input_length: Annotated[int | None, _count("The old name of `--max-input-tokens`.")] = None
    max_total_tokens: Annotated[int | None, _count("Prompt plus output. Unset: what model and memory allow.", 2)] = None
    max_batch_total_tokens: Annotated[int | None, _count("The KV cache's tokens. Unset: fitted to memory.")] = None
    max_batch_prefill_tokens: Annotated[int | None, _count("Tokens in one step; longer prompts are cut up.")] = None
    max_batch_size: Annotated[int | None, _count("Requests that run at once.")] = None
    max_concurrent_requests: Annotated[int, _count("Requests in flight before the answer is 429.")] = 128
    max_best_of: Annotated[int, _count("The largest `best_of`.")] = 2
    max_stop_sequences: Annotated[int, _count("The most stop strings in a request.", 0)] = 4
    max_top_n_tokens: Annotated[int | None, _count("The largest `top_n_tokens`. Unset: 5.", 0)] = None
    max_client_batch_size: Annotated[int | None, _count("The most prompts in a request. Unset: 4.")] = None
    payload_limit: Annotated[int | None, _count("The largest HTTP body in bytes. Unset: 2000000.")] = None

    # The router
    router: Annotated[str | None, _flag("A TGI router to start in place of the built-in one, or `none`.")] = None
    hostname: Annotated[str, _flag("The IP address to listen on. A name but `localhost` means all.")] = "0.0.0.0"
    port: Annotated[int, _flag("The HTTP port.", "--port", "-p", min=1, max=65535)] = 3000
    api_key: Annotated[str | None, _flag("The bearer token that clients must present.")] = field(
        default=None, repr=False
    )
    cors_allow_origin: Annotated[list[str] | None, _flag("An origin that browsers may call from. Repeatable.")] = None
    validation_workers: Annotated[
        int, _count("Threads that tokenise requests of each size. The largest get half as many.")
    ] = 2
    disable_grammar_support: Annotated[bool, _flag("Reject requests that have a grammar.")] = False
    parse_control_tokens: Annotated[bool, _flag("Read control tokens that are typed in a chat, as TGI does.")] = False
    otlp_endpoint: Annotated[str | None, _flag("The collector that the router sends traces to.")] = None
    otlp_service_name: Annotated[str | None, _flag("The service's name in those traces.")] = None
    waiting_served_ratio: Annotated[float | None, _flag("For TGI's router; ours admits at every step.", min=0)] = None
    max_waiting_tokens: Annotated[int | None, _count("For TGI's router; ours admits at every step.", 0)] = None
    tokenizer_name: Annotated[str | None, _flag("For TGI's router; ours reads the model's tokenizer.")] = None
    # Text, since Kubernetes sets PROMETHEUS_PORT to a URL if there is a service of that name.
    prometheus_port: Annotated[str | None, _flag("For TGI's router; ours has `/metrics` on `--port`.")] = None
    usage_stats: Annotated[str | None, _flag("For TGI's router, where unset means `off`; ours sends none.")] = None
    enable_prefill_logprobs: Annotated[bool, _flag("No effect: prompt logprobs are always available.")] = False
    ngrok: Annotated[bool, _flag("Refused: run the ngrok agent beside the server instead.")] = False
    ngrok_authtoken: Annotated[str | None, _old("No effect without `--ngrok`.")] = field(default=None, repr=False)
    ngrok_edge: Annotated[str | None, _old("No effect without `--ngrok`.")] = None

    # The launcher
    json_output: Annotated[bool, _flag("Log one JSON object per line.")] = False
    graceful_termination_timeout: Annotated[
        int, _flag("Seconds that requests get to finish after a signal.", "--graceful-termination-timeout", "-g", min=0)
    ] = 90
    stall_timeout: Annotated[
        float, _flag("Seconds without progress before a shard counts as frozen; `0` for never.", min=0)
    ] = 120
    max_restarts: Annotated[int, _count("Restarts within ten minutes of service before the launcher exits.", 0)] = 5
    env: Annotated[bool, _flag("Log facts about this machine, then carry on.", "--env", "-e")] = False
    version: Annotated[bool, _flag("Print the version and exit.", "--version", "-V")] = False

    # Dropped by TGI
    enable_cuda_graphs: Annotated[bool, _old("No effect: see `--cuda-graphs`.")] = False
    disable_usage_stats: Annotated[bool, _old("The same as `--usage-stats off`.")] = False
    disable_crash_reports: Annotated[bool, _old("The same as `--usage-stats off`.")] = False
    ngrok_domain: Annotated[str | None, _old("No effect without `--ngrok`.")] = None
    ngrok_username: Annotated[str | None, _old("No effect without `--ngrok`.")] = None
    ngrok_password: Annotated[str | None, _old("No effect without `--ngrok`.")] = field(default=None, repr=False)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
