"""Finding the model and the adapters that the options name, on disk or on the hub, and checking them."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger

from tgi_adapter.adapters import parse_adapters
from tgi_backends.checkpoints.layout import speculator_kind
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path
from tgi_backends.options.command_line import limit_conflicts
from tgi_backends.options.kvargs import Kvargs, kvargs_of
from tgi_backends.options.schema import Options

if TYPE_CHECKING:
    from tgi_backends.hub.locate import Found
    from tgi_backends.planning.check import Report


def check_found(found: "Found", options: Options) -> "Report":
    """Whether a model and its tokenizer will load and fit, and leave room for the longest prompt."""
    from tgi_backends.planning.check import check_model
    from tgi_backends.text.draft import require_same_tokens
    from tgi_backends.text.tokenizer import load_tokenizer

    report = check_model(Kvargs.parse(located_kvargs(found.path, options)), found.headers)
    if report.config:  # or else a bad config or GGUF file would be reported twice
        try:
            load_tokenizer(found.path)
            if (draft := report.kvargs.draft_model) and not report.problems and not speculator_kind(Path(draft)):
                require_same_tokens(report.kvargs.weight_dir, draft)
        except LoadError as error:
            report.problems.append(str(error))
    prompt, limits = options.max_input_tokens, report.limits
    if conflicts := limit_conflicts(options):
        report.problems += conflicts
    elif prompt and limits and prompt >= limits.max_seq_length:
        report.problems.append(
            f"--max-input-tokens {prompt} leaves no room for output in sequences of {limits.max_seq_length} tokens: "
            f"set it to {limits.max_seq_length - 1} or less."
        )
    return report


def located_kvargs(path: Path, options: Options) -> dict[str, Any]:
    """The kvargs of the model in `path`, with a local folder for each adapter."""
    from tgi_backends.checkpoints.transformers_backend import needs_transformers

    kvargs = kvargs_of(options) | {"weight_dir": str(path), "lora_adapters": locate_adapters(options)}
    kvargs["draft_model"] = locate_draft_model(options)
    shards = options.num_shard or 1
    if not needs_transformers(path):
        if options.trust_remote_code and not options.rank:
            logger.info("--trust-remote-code has no effect: this model's family is built in")
    elif shards > 1 and options.nnodes == 1:
        if not options.rank:
            logger.warning("This model runs through transformers, on one shard instead of {}", shards)
        kvargs["world_size"] = 1
    return kvargs


def locate_adapters(options: Options) -> dict[str, str]:
    """Each adapter's folder, by its id."""
    # Our launcher fixes them at its start, since a branch in the cache may move before a rank restarts.
    if pinned := os.environ.get("LIGHTSHARD_ADAPTER_FOLDERS"):
        return dict(json.loads(pinned))
    folders = {}
    for name, path, revision in parse_adapters(options.lora_adapters or ""):
        source = replace(options, model_id=name, revision=revision, weights_cache_override=None)
        try:
            folders[name] = str(as_path(path) if path else find(source, with_base=False, adapter=True).complete())
        except LoadError as error:
            advice = str(error).replace("--model-id", "--lora-adapters").replace("--revision", "the part after @")
            raise LoadError(advice) from None
    return folders


def locate_draft_model(options: Options) -> str | None:
    if not options.draft_model:
        return None
    _prepare_hub_variables()
    from tgi_backends.hub.draft import locate_draft

    return str(locate_draft(options.draft_model, options.huggingface_hub_cache, lambda line: logger.info("{}", line)))


def find(options: Options, with_base: bool = True, **wanted: bool) -> "Found":
    _prepare_hub_variables()
    from tgi_backends.hub.locate import find_model

    return find_model(
        options.model_id,
        options.revision,
        cache_dir=options.huggingface_hub_cache,
        weights_override=options.weights_cache_override,
        with_base=with_base,
        report=lambda line: logger.info("{}", line),
        **wanted,
    )


def _prepare_hub_variables() -> None:
    """huggingface_hub reads its variables once, when imported, and takes an empty one for a value."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        os.environ[name] = os.environ[name].strip()
        if not os.environ[name]:
            del os.environ[name]
    # TGI's launcher and image ask for a downloader that is not installed with us.
    os.environ.pop("HF_HUB_ENABLE_HF_TRANSFER", None)
