"""`/embed`, as in Text Embeddings Inference, and `/v1/embeddings`."""

import base64
from typing import Any, Literal

import numpy as np
from pydantic import Field

from tgi_router.api.dialects import OPENAI, TGI
from tgi_router.http.bodies import Body, Count, Prompts
from tgi_router.inputs.prompts import encode_for_embedding
from tgi_router.inputs.validation import require
from tgi_router.pipeline.routes import Route, Vectors
from tgi_router.service import Service
from tgi_router.slices import serialised


class EmbedRequest(Body):
    inputs: Prompts
    normalize: bool | None = True
    truncate: bool | None = False
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = "Right"
    dimensions: Count | None = None
    prompt_name: str | None = Field(default=None, description="Refused: put the prompt in `inputs`")


class EmbeddingsRequest(Body):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: Count | None = None


def embed(service: Service, body: EmbedRequest) -> Vectors:
    """One vector for each input."""
    require(body.prompt_name is None, "`prompt_name` is not supported: put the prompt in `inputs`")
    truncate = (body.truncation_direction or "right").lower() if body.truncate else None
    inputs = encode_for_embedding(service, body.inputs, truncate)
    return Vectors(inputs, body.dimensions, body.normalize is not False, lambda rows: list(map(serialised, rows)))


def openai_embeddings(service: Service, body: EmbeddingsRequest) -> Vectors:
    """One unit vector for each input."""

    def write(vectors: np.ndarray) -> dict[str, Any]:
        rows = (base64.b64encode(row).decode() for row in vectors) if body.encoding_format == "base64" else vectors
        data = [serialised({"object": "embedding", "index": index, "embedding": row}) for index, row in enumerate(rows)]
        usage = {"prompt_tokens": work.prompt_tokens, "total_tokens": work.prompt_tokens}
        return {"object": "list", "data": data, "model": service.settings.model_id, "usage": usage}

    work = Vectors(encode_for_embedding(service, body.input), body.dimensions, True, write)
    return work


EMBED = Route(TGI, EmbedRequest, embed)
EMBEDDINGS = Route(OPENAI, EmbeddingsRequest, openai_embeddings)
