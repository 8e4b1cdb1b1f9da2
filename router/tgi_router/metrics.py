"""TGI's Prometheus metrics under TGI's names, and ours for first tokens, the KV cache and the kernels."""

import itertools
import operator
import re
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.jobs import Job
from tgi_router.shard import Model

# Multiplied step by step, so that the bounds round, and so print, as TGI's do.
_SECONDS = list(itertools.accumulate([1.5] * 35, operator.mul, initial=0.0001))[1:]
# The client library insists on this suffix for counters, and TGI's have none.
_COUNTER_SUFFIX = re.compile(rb"_total(?=[ {])")


class Metrics:
    def __init__(self, model: Model) -> None:
        disable_created_metrics()
        self._registry = CollectorRegistry()
        self._stats = pb.StatsResponse()
        self._kernels = model.kernels
        self.request_count = self._counter("request_count", "Requests received")
        self.request_success = self._counter("request_success", "Requests answered in full")
        self.request_failure = self._counter("request_failure", "Requests that failed", "err")
        self._duration = self._timer("request_duration", "Seconds from a request's arrival to its last token")
        self._validation = self._timer("request_validation_duration", "Seconds spent reading and tokenising")
        self._queue = self._timer("request_queue_duration", "Seconds until the shard had the request")
        self._inference = self._timer("request_inference_duration", "Seconds in the shard")
        self._per_token = self._timer("request_mean_time_per_token_duration", "Seconds in the shard, per token")
        self._first_token = self._timer("request_time_to_first_token_duration", "Seconds from arrival to first token")
        inputs, totals = _steps(model.max_input_tokens), _steps(model.max_total_tokens)
        self._input_length = self._histogram("request_input_length", "Prompt tokens", inputs)
        self._max_new_tokens = self._histogram("request_max_new_tokens", "Output tokens allowed", totals)
        self._generated = self._histogram("request_generated_tokens", "Output tokens", totals)

        self.batch_next_size = self._histogram("batch_next_size", "Sequences in a Prefill call", range(1, 1025))
        self.batch_concat = self._counter("batch_concat", "Merges of batches", "reason").labels("chunking")
        self.batch_filter_duration = self._timer("batch_filter_duration", "Seconds spent cancelling", "method")
        self._calls = self._counter("batch_inference_count", "Calls to the shard", "method")
        self._call_failures = self._counter("batch_inference_failure", "Calls that failed", "method")
        successes = self._counter("batch_inference_success", "Calls that succeeded", "method")
        timers = (
            self._timer("batch_inference_duration", "Seconds in a call to the shard", "method"),
            self._timer("batch_forward_duration", "Seconds that a call waited for the model", "method"),
            self._timer("batch_decode_duration", "Seconds that a call spent in the shard besides", "method"),
        )
        # Looked up once, since Decode counts for every token.
        self._by_method = {
            method: (self._calls.labels(method), successes.labels(method), [timer.labels(method) for timer in timers])
            for method in ("prefill", "decode")
        }
        for method in self._by_method:
            self.batch_filter_duration.labels(method)
        self._queue_size = Gauge("tgi_queue_size", "Sequences waiting to run", registry=self._registry)
        self._reserved = Gauge("tgi_batch_current_max_tokens", "Tokens that may be held", registry=self._registry)
        self._registry.register(self)

    def count_call(self, method: str, seconds: float, response: pb.PrefillResponse | pb.DecodeResponse) -> None:
        calls, successes, (whole, forward, rest) = self._by_method[method]
        calls.inc()
        successes.inc()
        whole.observe(seconds)
        forward.observe(response.forward_ns / 1e9)
        rest.observe(response.decode_ns / 1e9)

    def count_call_failure(self, method: str) -> None:
        self._calls.labels(method).inc()
        self._call_failures.labels(method).inc()

    def count_job(self, job: Job, arrived_at: float) -> None:
        for sequence in job.sequences:
            inference = sequence.ended_at - sequence.sent_at
            self._duration.observe(sequence.ended_at - arrived_at)
            self._validation.observe(job.queued_at - arrived_at)
            self._queue.observe(sequence.sent_at - job.queued_at)
            self._inference.observe(inference)
            self._per_token.observe(inference / sequence.result.generated_tokens)
            self._first_token.observe(sequence.first_token_at - arrived_at)
            self._input_length.observe(sequence.prompt_length)
            self._max_new_tokens.observe(sequence.request.stopping_parameters.max_new_tokens)
            self._generated.observe(sequence.result.generated_tokens)

    def render(self, stats: pb.StatsResponse | None, waiting: int, reserved_tokens: int) -> bytes:
        """Without `stats`, the shard's figures stay as they last were."""
        self._stats = stats or self._stats
        self._queue_size.set(waiting + self._stats.waiting)
        self._reserved.set(reserved_tokens)
        return _COUNTER_SUFFIX.sub(b"", generate_latest(self._registry))

    def collect(self) -> Iterable[Metric]:
        stats = self._stats
        yield GaugeMetricFamily("tgi_batch_current_size", "Sequences running", stats.running)
        yield GaugeMetricFamily("tgi_batch_total_tokens", "Capacity of the KV cache", stats.slots)
        yield GaugeMetricFamily("tgi_kv_cache_used_tokens", "KV slots of running sequences", stats.slots_in_use)
        yield GaugeMetricFamily("tgi_kv_cache_cached_tokens", "KV slots kept for reuse", stats.slots_cached)
        yield GaugeMetricFamily(
            "tgi_kv_cache_usage", "Share of KV slots in use", stats.slots_in_use / (stats.slots or 1)
        )
        yield CounterMetricFamily("tgi_prefix_cache_query_tokens", "Prompt tokens admitted", stats.prompt_tokens)
        yield CounterMetricFamily("tgi_prefix_cache_hit_tokens", "Prompt tokens reused", stats.prefix_hit_tokens)
        in_use = GaugeMetricFamily("tgi_kernels_info", "The kernels in use", labels=["kernels"])
        in_use.add_metric([self._kernels.name], 1)
        fallbacks = GaugeMetricFamily("tgi_kernel_fallback", "A kernel that failed", labels=["kernel", "replacement"])
        for labels in self._kernels.fallbacks.items():
            fallbacks.add_metric(labels, 1)
        yield from (in_use, fallbacks)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tgi_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, bounds: Iterable[float], *labels: str) -> Histogram:
        return Histogram(f"tgi_{name}", meaning, labels, registry=self._registry, buckets=list(bounds))

    def _timer(self, name: str, meaning: str, *labels: str) -> Histogram:
        return self._histogram(name, meaning, _SECONDS, *labels)


def _steps(limit: int) -> list[float]:
    return [limit / 100 * step for step in range(1, 101)]
