"""Checks a request against the model, and makes the sequence that will serve it."""

from bisect import bisect_right
from collections.abc import Hashable
from collections.abc import Sequence as Tokens

from tgi_backends.engine.requests import Request, RequestError
from tgi_backends.engine.sequence import Sequence
from tgi_backends.models.layout import EncodedImage, Layout, lay_out
from tgi_backends.models.tppart import TpPartModel
from tgi_backends.specs.cache import peak_cache_length


def sequence_for_request(model: TpPartModel, request: Request, images: Tokens[EncodedImage] = ()) -> Sequence:
    if model.spec.task != "generate":
        raise RequestError("This model computes embeddings and cannot generate text. Use /embed or /v1/embeddings.")
    adapter = find_adapter(model, request.adapter_id)
    params = request.sampling
    if params.max_new_tokens and params.max_new_tokens <= len(request.generated_ids):
        raise RequestError("`max_new_tokens` must be more than the tokens generated so far.")
    _check_ids(model, list(params.logit_bias or ()), "`logit_bias`")
    _check_ids(model, params.stop_token_ids, "`stop_token_ids`")
    _check_ids(model, request.generated_ids, "The output so far")
    sequence = _sequence(model, request.id, request.prompt_ids, model.limits.max_seq_length, adapter)
    if layout := lay_out(model.spec, request.prompt_ids, images):
        _apply_layout(sequence, layout, model.limits.slots)
    sequence.tokens += request.generated_ids
    _check_room(sequence)
    if params.max_new_tokens:
        sequence.max_length = min(sequence.max_length, sequence.prompt_length + params.max_new_tokens)
    sequence.scores_prompt, sequence.priority = params.prompt_logprobs, request.priority
    return sequence


def sequence_for_embedding(model: TpPartModel, key: Hashable, tokens: Tokens[int]) -> Sequence:
    if model.spec.task != "embed":
        raise RequestError("This model generates text and cannot compute embeddings. Serve an embedding model.")
    # The embedding counts as one generated token, but needs no position, hence the one extra.
    sequence = _sequence(model, key, tokens, model.limits.max_seq_length + 1, find_adapter(model, None))
    _check_room(sequence)
    sequence.max_length = len(tokens) + 1
    return sequence


def find_adapter(model: TpPartModel, adapter_id: str | None) -> tuple[int, int]:
    """Its number, and what tells it from earlier adapters that had that number."""
    if not adapter_id:
        return 0, 0
    if adapter_id in model.adapter_ids:
        return model.adapter_ids.index(adapter_id) + 1, 0
    if model.loaded_adapters and (loaded := model.loaded_adapters.by_id.get(adapter_id)):
        return loaded.number, loaded.serial
    choices = f"choose from {', '.join(model.adapter_ids)}" if model.adapter_ids else "load it with --lora-adapters"
    raise RequestError(f"No adapter named {adapter_id[:100]!r} is loaded. Leave it out or {choices}.")


def _sequence(
    model: TpPartModel, key: Hashable, prompt: Tokens[int], max_length: int, adapter: tuple[int, int]
) -> Sequence:
    if not prompt:
        raise RequestError("The prompt has no tokens. Send some text.")
    _check_ids(model, prompt, "The prompt", model.spec.input_only_tokens)
    rate = model.spec.cache_policy.rate(len(prompt))
    # The last token needs no slot. Mild compression may fill the pool before the longest sequence is reached.
    max_length = bisect_right(range(max_length), model.limits.slots, key=lambda length: peak_cache_length(length, rate))
    stretched = len(prompt) > model.spec.stable_length
    scope = (adapter, len(prompt) if stretched else 0)
    return Sequence(key, list(prompt), len(prompt), max_length, rate, scope, adapter[0])


def _apply_layout(sequence: Sequence, layout: Layout, slots: int) -> None:
    """Images' memory and a decoder's start token take slots, but do not count against the longest sequence."""
    if len(layout.tokens) > slots:
        raise RequestError(
            f"The input takes {len(layout.tokens)} tokens of KV cache, which has {slots}. "
            "Send less, or raise --max-batch-total-tokens."
        )
    _check_room(sequence)
    sequence.max_length = min(sequence.max_length + len(layout.tokens) - sequence.prompt_length, slots + 1)
    sequence.layout, sequence.tokens, sequence.prompt_length = layout, layout.tokens[:], len(layout.tokens)


def _check_room(sequence: Sequence) -> None:
    if len(sequence.tokens) >= sequence.max_length:
        raise RequestError(
            f"The input has {len(sequence.tokens)} tokens, and at most {sequence.max_length - 1} fit. "
            "Shorten it or set `truncate`."
        )


def _check_ids(model: TpPartModel, ids: Tokens[int], where: str, more: int = 0) -> None:
    size = model.vocab_size + more
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < size:
            raise RequestError(f"{where} has the token id {token}. This model's are 0 to {size - 1}.")
