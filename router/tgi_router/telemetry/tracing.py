"""OTLP traces. Spans are made when a request ends, from the times that it recorded, so tokens pay nothing."""

import time
from collections.abc import Mapping

from tgi_router.backend.jobs import Job
from tgi_router.settings import StartError

_EXPORT_SECONDS = 3


class Tracing:
    def __init__(self, endpoint: str, service_name: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise StartError("--otlp-endpoint needs OpenTelemetry: install Lightshard with its `otlp` extra.") from None
        exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=_EXPORT_SECONDS)
        self._provider = TracerProvider(resource=Resource.create({"service.name": service_name}))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tgi_router")

    def record(
        self,
        path: str,
        request_id: str,
        headers: Mapping[str, str],
        arrived_at: float,
        job: Job | None,
        failure: str | None,
    ) -> None:
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        epoch = time.time_ns() - time.monotonic_ns()

        def stamp(moment: float) -> int:
            return epoch + int(moment * 1e9)

        caller = TraceContextTextMapPropagator().extract(dict(headers))
        attributes = {"http.request.method": "POST", "http.route": path, "http.request.id": request_id}
        span = self._tracer.start_span(f"POST {path}", caller, SpanKind.SERVER, attributes, None, stamp(arrived_at))
        if failure:
            span.set_status(StatusCode.ERROR)
            span.set_attribute("error.type", failure)
        if job:
            parent = set_span_in_context(span)
            self._tracer.start_span("validate", parent, start_time=stamp(arrived_at)).end(stamp(job.queued_at))
            for sequence in job.sequences:
                if sequence.end:
                    child = self._tracer.start_span("generate", parent, start_time=stamp(sequence.started_at))
                    child.set_attribute("gen_ai.usage.input_tokens", sequence.prompt_length)
                    child.set_attribute("gen_ai.usage.output_tokens", sequence.end.generated_tokens)
                    child.add_event("first token", timestamp=stamp(sequence.first_token_at))
                    child.end(stamp(sequence.ended_at))
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
