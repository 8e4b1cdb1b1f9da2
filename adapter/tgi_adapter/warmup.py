"""The limits that a router is told. Its warm-up batch is only read: the engine has warmed itself up."""

import json
import os
from dataclasses import asdict, dataclass

from loguru import logger

from tgi_backends.common.channel import tell_launcher
from tgi_backends.engine.requests import RequestError
from tgi_proto.v3 import generate_pb2 as pb

BLOCK_SIZE = 16
_UINT32_MAX = 2**32 - 1


@dataclass
class RouterTraits:
    """What a router's start-up reveals. TGI's never repeats it, so our launcher hands this to restarted shards."""

    capacity: int  # as the router was told
    warmed_up: bool = True  # v0.8.2 never calls Warmup
    says_special_tokens: bool = True  # it sets `add_special_tokens`, which routers up to v2.2.0 lack

    @classmethod
    def recall(cls, capacity: int) -> "RouterTraits":
        """What the shard before this one learned. Without that, the router is taken to be a recent release."""
        return cls(**{"capacity": capacity} | json.loads(os.environ.get("LIGHTSHARD_ROUTER_TRAITS") or "{}"))

    def keep(self) -> None:
        tell_launcher(router_traits=asdict(self))


def answer_warmup(request: pb.WarmupRequest, capacity: int, longest: int, speculate: int) -> pb.WarmupResponse:
    """A limit that was sent is echoed exactly, or TGI's router panics."""
    max_total = request.max_total_tokens or longest
    max_input = request.max_input_tokens or max_total - 1
    if max_input >= max_total:
        raise RequestError(
            f"--max-input-tokens {max_input} leaves no room for output in sequences of {max_total} tokens: "
            "lower it, or raise --max-total-tokens."
        )
    if max_total > longest:
        logger.warning(
            "The router allows {} tokens a request, but these shards hold {}, so longer ones end early. "
            "Give the shards and the router the same MAX_TOTAL_TOKENS.",
            max_total,
            longest,
        )
    if request.batch.requests:
        # TGI's router refuses a capacity below its prefill budget, and its block rounding would leave a full-length
        # request queued for ever. Overstating is safe, since the engine does its own admission.
        capacity = max(capacity, request.max_prefill_tokens, max_total + speculate + 2 * BLOCK_SIZE)
    return pb.WarmupResponse(
        max_supported_total_tokens=min(capacity, _UINT32_MAX), max_input_tokens=max_input, max_total_tokens=max_total
    )
