"""Has the shard embed prompts."""

from functools import partial

import numpy as np

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.calls import LimitedCalls
from tgi_router.backend.outages import Outages
from tgi_router.backend.shard import Stub
from tgi_router.http.errors import InvalidInput

_MOST_CALLS = 128  # half of the shard's threads, so that /health always finds one
# A call cannot be withdrawn, so this bounds the work that a departed client leaves, and lets others take turns.
_INPUTS_PER_CALL = 64


class Embedder:
    def __init__(self, stub: Stub, outages: Outages) -> None:
        self._stub = stub
        self._calls = LimitedCalls(outages, _MOST_CALLS)

    async def embed(self, inputs: list[pb.TokenIds], dimensions: int | None, normalize: bool) -> np.ndarray:
        """A row for each input, cut to its first `dimensions` values."""
        if dimensions == 0:
            raise InvalidInput("`dimensions` must be strictly positive")
        rows = []
        for start in range(0, len(inputs), _INPUTS_PER_CALL):
            request = pb.EmbedRequest(inputs=inputs[start : start + _INPUTS_PER_CALL])
            response = await self._calls.make(partial(self._stub.Embed, request))
            rows += [np.array(embedding.values, "<f4") for embedding in response.embeddings]
            if (dimensions or 0) > len(rows[0]):
                raise InvalidInput(f"`dimensions` must be <= {len(rows[0])}. Given: {dimensions}")
        vectors = np.stack([row[:dimensions] for row in rows])
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors
