"""TGI's Prometheus metrics under TGI's names, and ours for first tokens, the engine and restarts."""

import itertools
import operator
import re
import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.jobs import Job, Sequence
from tgi_router.backend.shard import Model

# Multiplied step by step, so that the bounds round, and so print, as TGI's do.
_SECONDS = list(itertools.accumulate([1.5] * 35, operator.mul, initial=0.0001))[1:]
# The client library insists on this suffix for counters, and TGI's have none.
_COUNTER_SUFFIX = re.compile(rb"_total(?=[ {])")
# What each instance of the shard counts from 0, by its field in StatsResponse.
_SHARD_COUNTERS = {
    "prompt_tokens": ("prefix_cache_query_tokens", "Prompt tokens admitted"),
    "prefix_hit_tokens": ("prefix_cache_hit_tokens", "Prompt tokens reused"),
    "preemptions": ("preemptions", "Times that a running sequence gave up its KV slots"),
    "draft_tokens": ("draft_tokens", "Tokens drafted by speculation"),
    "accepted_draft_tokens": ("accepted_draft_tokens", "Drafted tokens that the model confirmed"),
}


class Metrics:
    def __init__(self, model: Model) -> None:
        disable_created_metrics()
        self._registry = CollectorRegistry()
        self._stats = pb.StatsResponse()
        self._model = model
        self._shard_counters = {field: self._counter(*words) for field, words in _SHARD_COUNTERS.items()}
        self._started_at = time.time()
        self.request_count = self._counter("request_count", "Requests received")
        self._success = self._counter("request_success", "Requests answered in full")
        self._failure = self._counter("request_failure", "Requests that failed", "err")
        self._duration = self._timer("request_duration", "Seconds from a request's arrival to its last token")
        self._validation = self._timer("request_validation_duration", "Seconds spent reading and tokenising")
        self._queue = self._timer("request_queue_duration", "Seconds from validation to the first step")
        self._inference = self._timer("request_inference_duration", "Seconds from the first step to the last token")
        self._per_token = self._timer("request_mean_time_per_token_duration", "Inference seconds, per token")
        self._first_token = self._timer("request_time_to_first_token_duration", "Seconds from arrival to first token")
        inputs, totals = _hundredths(model.max_input_tokens), _hundredths(model.max_total_tokens)
        self._input_length = self._histogram("request_input_length", "Prompt tokens", inputs)
        self._max_new_tokens = self._histogram("request_max_new_tokens", "Output tokens allowed", totals)
        self._generated = self._histogram("request_generated_tokens", "Output tokens", totals)

        # TGI's names speak of its batches. Sequences that are sent to the shard together stand for a new batch.
        self._sent = self._histogram("batch_next_size", "Sequences sent to the shard together", range(1, 1025))
        self._joins = self._counter("batch_concat", "Times that they joined others", "reason").labels("chunking")
        self._joining = self._timer("batch_concat_duration", "Seconds spent on that", "method").labels("decode")
        handing_on = self._timer("batch_filter_duration", "Seconds spent handing tokens on", "method")
        handing_on.labels("prefill")  # dashboards expect the series, though all tokens count under "decode"
        self._handing_on = handing_on.labels("decode")
        self._calls = self._counter("batch_inference_count", "Steps of the model", "method")
        self._call_failures = self._counter("batch_inference_failure", "Calls to the shard that failed", "method")
        successes = self._counter("batch_inference_success", "Steps that succeeded", "method")
        whole = self._timer("batch_inference_duration", "Seconds in a prompt's prefill, or a decode step", "method")
        forward = self._timer("batch_forward_duration", "Seconds that a step spent in the model", "method")
        delivery = self._timer("batch_decode_duration", "Seconds that a step spent making text of tokens", "method")
        # Looked up once, since they count for every step.
        self._by_method = {
            method: (
                self._calls.labels(method),
                successes.labels(method),
                forward.labels(method),
                delivery.labels(method),
            )
            for method in ("prefill", "decode")
        }
        self._prefill, self._decode = whole.labels("prefill"), whole.labels("decode")
        self._queue_size = Gauge("tgi_queue_size", "Sequences waiting to run", registry=self._registry)
        self._reserved = Gauge("tgi_batch_current_max_tokens", "Tokens that may be held", registry=self._registry)
        self._registry.register(self)

    def count_arrival(self, job: Job) -> None:
        for sequence in job.sequences:
            self._input_length.observe(sequence.prompt_length)
            self._max_new_tokens.observe(sequence.request.stopping_parameters.max_new_tokens)

    def count_sent(self, sequences: int, joins_others: bool, seconds: float) -> None:
        self._sent.observe(sequences)
        if joins_others:
            self._joins.inc()
            self._joining.observe(seconds)

    def count_first_token(self, sequence: Sequence) -> None:
        """TGI's dashboard takes queue time plus this for the time to first token, so it spans the whole prompt."""
        self._prefill.observe(sequence.first_token_at - sequence.started_at)

    def count_outputs(self, steps: pb.Steps, seconds: float) -> None:
        """Handing on the tokens of those steps took `seconds`."""
        self._handing_on.observe(seconds)
        self._count_steps(steps)

    def count_lost_call(self) -> None:
        self._calls.labels("decode").inc()
        self._call_failures.labels("decode").inc()

    def count_ending(self, job: Job | None, failure: str | None, arrived_at: float) -> None:
        (self._failure.labels(failure) if failure else self._success).inc()
        if failure or not job:
            return
        for sequence in job.sequences:
            inference = sequence.ended_at - sequence.started_at
            self._duration.observe(sequence.ended_at - arrived_at)
            self._validation.observe(job.queued_at - arrived_at)
            self._queue.observe(sequence.started_at - job.queued_at)
            self._inference.observe(inference)
            self._per_token.observe(inference / sequence.generated_tokens)
            self._first_token.observe(sequence.first_token_at - arrived_at)
            self._generated.observe(sequence.generated_tokens)

    def count_stats(self, stats: pb.StatsResponse) -> None:
        """Add the growth of the shard's counters to ours, which therefore survive its restarts."""
        self._model.notice_instance(stats.instance)
        before = self._stats if stats.instance == self._stats.instance else pb.StatsResponse()
        for field, counter in self._shard_counters.items():
            highest = max(getattr(stats, field), getattr(before, field))  # scrapes may overtake each other
            counter.inc(highest - getattr(before, field))
            setattr(stats, field, highest)
        self._count_steps(stats.steps)
        self._stats = stats

    def empty_shard(self) -> None:
        """The shard has gone, and its sequences wait in the router."""
        self._stats.waiting = self._stats.running = self._stats.slots_in_use = self._stats.slots_cached = 0

    def render(self, waiting: int, reserved_tokens: int) -> bytes:
        self._queue_size.set(waiting + self._stats.waiting)
        self._reserved.set(reserved_tokens)
        return _COUNTER_SUFFIX.sub(b"", generate_latest(self._registry))

    def collect(self) -> Iterable[Metric]:
        """Called by the registry for each scrape."""
        stats = self._stats
        yield GaugeMetricFamily("tgi_batch_current_size", "Sequences running", stats.running)
        yield GaugeMetricFamily("tgi_batch_total_tokens", "Capacity of the KV cache", stats.slots)
        yield GaugeMetricFamily("tgi_kv_cache_used_tokens", "KV slots of running sequences", stats.slots_in_use)
        yield GaugeMetricFamily("tgi_kv_cache_cached_tokens", "KV slots kept for reuse", stats.slots_cached)
        yield GaugeMetricFamily(
            "tgi_kv_cache_usage", "Share of KV slots in use", stats.slots_in_use / (stats.slots or 1)
        )
        yield CounterMetricFamily("tgi_shard_restarts", "Times that new shards took over", self._model.restarts)
        yield GaugeMetricFamily("tgi_router_start_time_seconds", "When the router started", self._started_at)
        in_use = GaugeMetricFamily("tgi_kernels_info", "The kernels in use", labels=["kernels"])
        in_use.add_metric([self._model.kernels], 1)
        fallbacks = GaugeMetricFamily("tgi_kernel_fallback", "A kernel that failed", labels=["kernel", "replacement"])
        for labels in self._model.kernel_fallbacks.items():
            fallbacks.add_metric(labels, 1)
        yield from (in_use, fallbacks)

    def _count_steps(self, steps: pb.Steps) -> None:
        """A step that reads prompts and decodes counts as both, since streams wait for all of it."""
        for forward, delivery, prompts, decoded in zip(
            steps.forward_seconds, steps.delivery_seconds, steps.prompts, steps.decoded, strict=True
        ):
            if prompts:
                self._count_step("prefill", forward, delivery)
            if decoded:
                self._count_step("decode", forward, delivery)
                self._decode.observe(forward + delivery)

    def _count_step(self, method: str, forward_seconds: float, delivery_seconds: float) -> None:
        calls, successes, forward, delivery = self._by_method[method]
        calls.inc()
        successes.inc()
        forward.observe(forward_seconds)
        delivery.observe(delivery_seconds)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tgi_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, bounds: Iterable[float], *labels: str) -> Histogram:
        return Histogram(f"tgi_{name}", meaning, labels, registry=self._registry, buckets=list(bounds))

    def _timer(self, name: str, meaning: str, *labels: str) -> Histogram:
        return self._histogram(name, meaning, _SECONDS, *labels)


def _hundredths(limit: int) -> list[float]:
    return [limit / 100 * step for step in range(1, 101)]
