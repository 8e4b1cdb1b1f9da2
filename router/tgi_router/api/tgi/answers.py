"""A sequence's tokens in TGI's shapes."""

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.tgi.schemas import Ending, FinishReason, SequenceDetails, StreamResponse, Token
from tgi_router.backend.jobs import Sequence
from tgi_router.pipeline.events import event

_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_EOS_TOKEN: "eos_token",
    pb.FINISH_REASON_STOP_SEQUENCE: "stop_sequence",
}


def write_details(sequence: Sequence) -> SequenceDetails:
    prompt = sequence.job.sequences[0].generations[0].prefill_tokens  # of `best_of` copies, only the first scores it
    details: SequenceDetails = {
        **_write_ending(sequence.result),
        "prefill": [
            {"id": token, "text": text, "logprob": logprob}
            for token, text, logprob in zip(prompt.ids, prompt.texts, prompt.logprobs, strict=True)
        ],
        "tokens": [token for generation in sequence.generations for token in _write_tokens(generation.tokens)],
    }
    if sequence.request.top_n_tokens:
        details["top_tokens"] = [_write_tokens(top) for part in sequence.generations for top in part.top_tokens]
    return details


class TokenEvents:
    def __init__(self, sequence: Sequence, prefix: str, details: bool) -> None:
        self._sequence = sequence
        self._prefix = prefix
        self._details = details
        self._wants_top = sequence.request.top_n_tokens > 0
        self._index = 0

    def write(self) -> bytes:
        sequence = self._sequence
        events: list[StreamResponse] = []
        for generation in sequence.take():
            for position, token in enumerate(_write_tokens(generation.tokens)):
                self._index += 1
                events.append({"index": self._index, "token": token, "generated_text": None, "details": None})
                if self._wants_top:
                    events[-1]["top_tokens"] = _write_tokens(generation.top_tokens[position])
        if events and sequence.end:
            events[-1]["generated_text"] = self._prefix + sequence.end.text
            if self._details:
                events[-1]["details"] = {**_write_ending(sequence.end), "input_length": sequence.prompt_length}
        return b"".join(map(event, events))


def _write_tokens(tokens: pb.Tokens) -> list[Token]:
    return [
        {"id": token, "text": text, "logprob": logprob, "special": special}
        for token, text, logprob, special in zip(
            tokens.ids, tokens.texts, tokens.logprobs, tokens.is_special, strict=True
        )
    ]


def _write_ending(end: pb.GeneratedText) -> Ending:
    seed = end.seed if end.HasField("seed") else None
    return {"finish_reason": _REASONS[end.finish_reason], "generated_tokens": end.generated_tokens, "seed": seed}
