"""A sequence's tokens in TGI's shapes."""

from typing import cast

from tgi_router.api.tgi.schemas import Ending, FinishReason, SequenceDetails, StreamResponse, Token
from tgi_router.backend import jobs
from tgi_router.backend.jobs import Sequence, read_tokens
from tgi_router.http.responses import event


def write_details(sequence: Sequence) -> SequenceDetails:
    prompt = sequence.job.sequences[0].prompt_scores.prefill_tokens  # of `best_of` copies, only the first scores it
    details: SequenceDetails = {
        **_write_ending(sequence),
        "prefill": [{"id": token, "text": text, "logprob": logprob} for token, logprob, text, _ in read_tokens(prompt)],
        "tokens": _write_tokens(sequence.tokens),
    }
    if sequence.request.top_n_tokens:
        details["top_tokens"] = [_write_tokens(read_tokens(top)) for top in sequence.top_tokens]
    return details


def write_events(sequence: Sequence, prefix: str, details: bool) -> bytes:
    """One for each token that has come since the last call. The last has the whole text, after `prefix`."""
    tokens, top_tokens = sequence.take()
    events: list[StreamResponse] = []
    for index, token in enumerate(_write_tokens(tokens), sequence.generated_tokens - len(tokens) + 1):
        events.append({"index": index, "token": token, "generated_text": None, "details": None})
    for one, top in zip(events, top_tokens, strict=False) if top_tokens else ():
        one["top_tokens"] = _write_tokens(read_tokens(top))
    if events and sequence.end:
        events[-1]["generated_text"] = prefix + sequence.end.text
        if details:
            events[-1]["details"] = {**_write_ending(sequence), "input_length": sequence.prompt_length}
    return b"".join(map(event, events))


def _write_tokens(tokens: list[jobs.Token]) -> list[Token]:
    return [{"id": id_, "text": text, "logprob": logprob, "special": special} for id_, logprob, text, special in tokens]


def _write_ending(sequence: Sequence) -> Ending:
    seed = sequence.result.seed if sequence.result.HasField("seed") else None
    reason = cast(FinishReason, sequence.finish_reason)
    return {"finish_reason": reason, "generated_tokens": sequence.generated_tokens, "seed": seed}
