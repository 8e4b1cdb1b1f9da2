"""The headers in which TGI tells a request's size and times."""

import time

from tgi_router.backend.jobs import Job
from tgi_router.pipeline.routes import Written
from tgi_router.service import Service


def stream_headers(service: Service, characters: int) -> dict[str, str]:
    unbuffered = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
    return unbuffered | _compute_headers(service, characters)


def answer_headers(service: Service, characters: int, job: Job, written: Written, arrived_at: float) -> dict[str, str]:
    now, started_at = time.monotonic(), min(sequence.started_at for sequence in job.sequences)
    seconds = {
        "x-total-time": now - arrived_at,
        "x-validation-time": job.queued_at - arrived_at,
        "x-queue-time": started_at - job.queued_at,
        "x-inference-time": now - started_at,
        "x-time-per-token": (now - started_at) / max(written.generated_tokens, 1),
    }
    return _compute_headers(service, characters) | {
        **{name: str(int(value * 1000)) for name, value in seconds.items()},
        "x-compute-time": f"{now - arrived_at:.6f}",
        "x-prompt-tokens": str(written.prompt_tokens),
        "x-generated-tokens": str(written.generated_tokens),
    }


def _compute_headers(service: Service, characters: int) -> dict[str, str]:
    return {"x-compute-type": service.compute_type, "x-compute-characters": str(characters)}
