"""Load a model through transformers, and find the fastest way to run it that gives its own results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger
from transformers.modeling_utils import load_state_dict

from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.checkpoints.layout import present_weight_files
from tgi_backends.checkpoints.transformers_backend import explained, transformers_classes
from tgi_backends.checkpoints.verification import TRAINING_HEAD, Findings
from tgi_backends.common.errors import LoadError
from tgi_backends.layers.parallel import Group
from tgi_backends.models.transformers_backend.merging import merge_adapter
from tgi_backends.models.transformers_backend.network import TransformersNetwork
from tgi_backends.models.transformers_backend.plugged import PluggedNetwork
from tgi_backends.models.transformers_backend.probes import check_network, make_probes
from tgi_backends.models.transformers_backend.separate import SeparateNetwork
from tgi_backends.ops.interface import Ops
from tgi_backends.options.kvargs import Kvargs

# Masks and angles that old releases saved with the weights.
_BUFFERS = (".bias", ".masked_bias", ".inv_freq", ".causal_mask", ".position_ids", ".embed_positions")


def load_network(
    checkpoint: Checkpoint, kvargs: Kvargs, ops: Ops[Any, Any], group: Group, output_rows: int
) -> TransformersNetwork:
    if threads := getattr(ops, "threads", None):
        torch.set_num_threads(threads)  # here it is torch that does most of the work
    with explained(checkpoint.origin), torch.no_grad():
        model = _load_model(checkpoint, kvargs, ops)
        probes = make_probes(model, checkpoint.spec.vocab_size, ops.device)
        for way, network in _candidates(model, checkpoint.spec, ops, group, max(output_rows, 2)):
            try:
                if isinstance(network, PluggedNetwork):
                    network.plug_in()
                check_network(network, probes)
            except Exception as error:
                failure = error
                logger.debug("The model cannot run {}: {!r}", way, error)
                continue
            logger.warning("{} So it takes the slower path through transformers, {}", checkpoint.no_family, way)
            return network
        raise failure


def _load_model(checkpoint: Checkpoint, kvargs: Kvargs, ops: Ops[Any, Any]) -> Any:
    config, model_class = transformers_classes(checkpoint.settings, kvargs.trust_remote_code)
    transformers.logging.disable_progress_bar()
    # Given the folder, transformers would insist on its own file names and on an index, which TGI never downloads.
    state = {
        name: tensor
        for path in present_weight_files(Path(checkpoint.origin))
        for name, tensor in load_state_dict(str(path), weights_only=True).items()
        if not TRAINING_HEAD.match(name)
    }
    model, report = model_class.from_pretrained(
        None,
        state_dict=state,
        config=config,
        generation_config=transformers.GenerationConfig(),
        dtype=ops.dtype,
        attn_implementation=_required_attention(config),
        ignore_mismatched_sizes=True,  # to be named below
        output_loading_info=True,
    )
    surplus = sorted(name for name in report["unexpected_keys"] if not _is_buffer(checkpoint, name))
    misshapen = [f"{name} is {list(has)} instead of {list(needs)}" for name, has, needs in report["mismatched_keys"]]
    if problems := Findings(sorted(report["missing_keys"]), surplus, misshapen, []).problems(checkpoint.origin):
        raise LoadError(" ".join(problems))
    if checkpoint.own_adapter:
        merge_adapter(model, checkpoint.own_adapter)
    return model.to(ops.device).eval()


def _required_attention(config: Any) -> str | None:
    """Transformers' default attention leaves a soft cap out."""
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


def _is_buffer(checkpoint: Checkpoint, name: str) -> bool:
    stored = checkpoint.tensors.get(name)
    is_true_bias = name.endswith(".bias") and stored is not None and len(stored.shape) == 1
    return name.endswith(_BUFFERS) and not is_true_bias


def _candidates(model: Any, *arguments: Any) -> Iterator[tuple[str, TransformersNetwork]]:
    yield "in batches on our attention and KV cache", PluggedNetwork(model, *arguments)
    model.set_attn_implementation(model.get_correct_attn_implementation(_required_attention(model.config)))
    yield "one request at a time on its own cache", SeparateNetwork(model, *arguments)
    uncached = SeparateNetwork(model, *arguments)
    uncached.keeps_caches = False
    yield "one request at a time and with no cache", uncached
