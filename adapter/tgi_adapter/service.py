"""The shard protocol's methods, once for `generate.v1`, `v2` and `v3`.

Newer packages only add fields, so every message is read and written as v3's. The exceptions are v1's `Generation`
and one field of its Warmup. TGI's routers use Prefill and Decode. The built-in one uses Generate (see stream.py), and
the benchmark Follow, which is a stream of Decode answers. Releases such as v0.8.2 are TGI's.
"""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from loguru import logger

from tgi_adapter.adapters import adapter_of_tgi_request
from tgi_adapter.batches import Batch, Batches, Entry
from tgi_adapter.inbound import read_prompt, read_request
from tgi_adapter.outbound import failed_start, write_generation, write_generation_v1, write_vision
from tgi_adapter.stream import STREAMING_INTERVAL, GenerateCall
from tgi_adapter.timings import Timings
from tgi_adapter.warmup import BLOCK_SIZE, RouterTraits, answer_warmup
from tgi_backends.checkpoints.adapter_dir import AdapterNotFound
from tgi_backends.common.errors import LoadError
from tgi_backends.engine.requests import EngineStopped, Finish, Output, RequestError, Token
from tgi_proto import PROBE_ID
from tgi_proto.errors import headline
from tgi_proto.v1 import generate_pb2 as v1
from tgi_proto.v3 import generate_pb2 as pb

if TYPE_CHECKING:
    from tgi_backends.engine.engine import Engine

# TGI's router admits no request while a call is open, so Decode must not wait long.
_DECODE_WAIT = 0.04
_FOLLOW_SECONDS = 0.25  # after which a Follow call ends, so that its caller can merge batches and cancel
# TGI's router reads answers of at most 4 MiB; the rest is for the batch's ids.
_ANSWER_BYTES = 4 * 2**20 - 2**16


class ShardError(RuntimeError):
    """A call fails through no fault of its sender."""


class ShardService:
    """Methods are named as on the wire, and take the request and the package's version."""

    def __init__(self, engine: "Engine", url: str) -> None:
        self._engine = engine
        self._url = url
        self._batches = Batches(engine)
        self._engine_ids = itertools.count()
        self._call_numbers = itertools.count(1)
        self._router = RouterTraits.recall(engine.info.capacity)
        self._drained_at = 0.0  # when output was last taken from the engine
        self._instance = secrets.randbits(64)  # by which a router notices a restart
        self._timings = Timings(engine)
        self._lists_steps = False  # the router understands the `steps` of an answer
        self._adapter_keys: set[str] = set()  # of those that LoadAdapter has loaded
        self._adapter_names: pb.AdapterNames | None = None

    def ServiceDiscovery(self, request: pb.ServiceDiscoveryRequest, version: int) -> pb.ServiceDiscoveryResponse:
        return pb.ServiceDiscoveryResponse(urls=[self._url])

    def Health(self, request: pb.HealthRequest, version: int) -> pb.HealthResponse:
        self._engine.require_running()
        return pb.HealthResponse()

    def Info(self, request: pb.InfoRequest, version: int) -> pb.InfoResponse:
        info = self._engine.info
        return pb.InfoResponse(
            dtype=info.dtype,
            device_type=info.device_type,
            speculate=info.speculate,
            support_chunking=True,
            attention_impl="paged",
            block_size=BLOCK_SIZE,
            task=info.task,
            vocab_size=info.vocab_size,
            kernels=info.kernels,
            kernel_fallbacks=dict(info.kernel_fallbacks),
            adapter_ids=info.adapter_ids,
            instance=self._instance,
            loads_adapters=info.loads_adapters,
            adapter_names=self._adapter_names,
            vision=write_vision(info.vision) if info.vision else None,
        )

    def Stats(self, request: pb.StatsRequest, version: int) -> pb.StatsResponse:
        response = pb.StatsResponse(**self._engine.stats()._asdict(), instance=self._instance)
        if self._lists_steps:
            self._timings.list_steps(response)
        return response

    def Embed(self, request: pb.EmbedRequest, version: int) -> pb.EmbedResponse:
        vectors = self._engine.embed([list(tokens.ids) for tokens in request.inputs])
        return pb.EmbedResponse(embeddings=[pb.Embedding(values=vector.tolist()) for vector in vectors])

    def ExpandImages(self, request: pb.ExpandImagesRequest, version: int) -> pb.ExpandImagesResponse:
        return pb.ExpandImagesResponse(replacements=self._engine.expand_images(request.files[:]))

    def LoadAdapter(self, request: pb.LoadAdapterRequest, version: int) -> pb.LoadAdapterResponse:
        try:
            reading = self._engine.adapters.load(request.key, request.path, request.digest)
        except LoadError as error:
            problem = str(error).encode(errors="replace").decode()  # it may quote a file's name that is not UTF-8
            return pb.LoadAdapterResponse(problem=problem, not_found=isinstance(error, AdapterNotFound))
        self._adapter_keys.add(request.key)
        return pb.LoadAdapterResponse(path=reading.path, digest=reading.digest)

    def UnloadAdapter(self, request: pb.UnloadAdapterRequest, version: int) -> pb.UnloadAdapterResponse:
        self._engine.adapters.unload(request.key)
        self._adapter_keys.discard(request.key)
        return pb.UnloadAdapterResponse()

    def NameAdapters(self, request: pb.AdapterNames, version: int) -> pb.NameAdaptersResponse:
        self._adapter_names = request
        return pb.NameAdaptersResponse()

    def Warmup(self, request: pb.WarmupRequest, version: int) -> pb.WarmupResponse:
        samples = request.batch.requests
        if version == 1:
            request.ClearField("max_input_tokens")  # v0.9.0 to v0.9.3 send their capacity under this number
        info = self._engine.info
        response = answer_warmup(request, info.capacity, info.max_seq_length, info.speculate)
        says_special_tokens = not samples or samples[0].add_special_tokens
        self._router = RouterTraits(response.max_supported_total_tokens, True, says_special_tokens)
        self._router.keep()
        return response

    def ClearCache(self, request: pb.ClearCacheRequest, version: int) -> pb.ClearCacheResponse:
        if request.HasField("id"):
            self._batches.clear(request.id)
        else:  # a router is starting
            self._batches.clear(None)
            named = self._adapter_names.adapters if self._adapter_names else ()
            for key in self._adapter_keys - {one.source.key for one in named}:
                self.UnloadAdapter(pb.UnloadAdapterRequest(key=key), version)
            self._router.warmed_up = False
            self._router.keep()
        return pb.ClearCacheResponse()

    def FilterBatch(self, request: pb.FilterBatchRequest, version: int) -> pb.FilterBatchResponse:
        response = pb.FilterBatchResponse()
        batch = self._batches.keep(request.batch_id, set(request.request_ids))
        self._describe(response.batch, request.batch_id, batch, version)
        return response

    def Prefill(self, request: pb.PrefillRequest, version: int) -> Any:
        response = v1.PrefillResponse() if version == 1 else pb.PrefillResponse()
        entries = [self._admit(wire, version) for wire in request.batch.requests]
        if request.batch.id == PROBE_ID:
            # TGI's health check. It may overlap any other call, and no Decode follows, so it runs to its end here.
            probe = {entry.engine_id: entry for entry in entries}
            while probe:
                self._drain(response, probe, _DECODE_WAIT, version)
            return response
        self._lists_steps = any(entry.extended for entry in entries)
        running = [request.cached_batch.id] if request.HasField("cached_batch") else []
        batch = self._batches.merge(request.batch.id, running, entries)
        return self._answer(response, request.batch.id, batch, 0.0, version)

    def Decode(self, request: pb.DecodeRequest, version: int) -> Any:
        response = v1.DecodeResponse() if version == 1 else pb.DecodeResponse()
        return self._answer(response, *self._merge(request.batches, response, version), _DECODE_WAIT, version)

    def Follow(self, request: pb.FollowRequest, version: int) -> Iterator[pb.DecodeResponse]:
        started = time.monotonic()
        response, known = pb.DecodeResponse(), pb.CachedBatch()
        batch_id, batch = self._merge(request.batches, response, version)
        self._describe(known, batch_id, batch, version)
        pace = _DECODE_WAIT if request.only_ends else STREAMING_INTERVAL
        while True:
            response.ClearField("batch")
            gather = 0.0 if self._batches.count > 1 else max(self._drained_at + pace - time.monotonic(), 0)
            left = self._answer(response, batch_id, batch, _DECODE_WAIT, version, gather).batch
            # Another batch gets no more tokens until the router has merged it with this one.
            if not batch or self._batches.count > 1 or time.monotonic() > started + _FOLLOW_SECONDS:
                yield response
                return
            # The batch's description changes exactly when a request has had its first or its last token.
            if response.generations and (not request.only_ends or left != known):
                yield response
                response, known = pb.DecodeResponse(), left

    def Generate(self, commands: Iterator[pb.Commands], version: int) -> Iterator[pb.Outputs]:
        self._lists_steps = True
        return GenerateCall(self._engine, self._timings, next(self._call_numbers)).run(commands)

    def _merge(self, batches: Sequence[pb.CachedBatch], response: Any, version: int) -> tuple[int, Batch]:
        ids = [batch.id for batch in batches]
        if not ids:
            raise RequestError("Decode needs at least one batch.")
        started = time.perf_counter_ns()
        batch = self._batches.merge(ids[0], ids)
        if len(ids) > 1 and version > 1:
            response.concat_ns = time.perf_counter_ns() - started
        return ids[0], batch

    def _admit(self, wire: pb.Request, version: int) -> Entry:
        entry = Entry(wire.id, next(self._engine_ids), wire.stopping_parameters.max_new_tokens, bool(wire.input_ids))
        try:
            self._start(entry, wire, version)
        except Exception as error:
            entry.held = Output(finish=failed_start(wire.id, error))
        return entry

    def _start(self, entry: Entry, wire: pb.Request, version: int) -> None:
        prompt, images = read_prompt(wire, self._engine, version == 3 and self._router.says_special_tokens)
        # v0.8.2 has neither Warmup nor `prefill_logprobs`, and always expects the prompt's tokens.
        prompt_logprobs = wire.prefill_logprobs or (version == 1 and not self._router.warmed_up)
        adapter_id, info = wire.adapter_id or None, self._engine.info
        if adapter_id and not entry.extended:
            is_chat = self._router.says_special_tokens and not wire.add_special_tokens
            adapter_id = adapter_of_tgi_request(adapter_id, is_chat, info.adapter_ids, info.model_path)
        request = read_request(wire, entry.engine_id, prompt, images, prompt_logprobs, adapter_id)
        entry.reserved = min(len(prompt) + entry.max_new_tokens, self._engine.info.max_seq_length)
        entry.next_step = len(prompt)
        self._engine.add(request)

    def _answer(
        self, response: Any, batch_id: int, batch: Batch, timeout: float, version: int, gather: float = 0.0
    ) -> Any:
        started = time.perf_counter_ns()
        try:
            self._drain(response, batch, timeout, version, gather)
        except (RequestError, ShardError, EngineStopped):
            self._batches.clear(batch_id)
            raise
        if batch:
            self._describe(response.batch, batch_id, batch, version)
        else:
            self._batches.clear(batch_id)
        if version > 1:
            if self._lists_steps:
                self._timings.list_steps(response)
            else:
                self._timings.write_last_step(response, isinstance(response, pb.PrefillResponse))
            response.total_ns = time.perf_counter_ns() - started
        return response

    def _drain(self, response: Any, batch: Batch, timeout: float, version: int, gather: float = 0.0) -> None:
        """Move what is ready into `response`, and take finished requests out of `batch`."""
        ready = self._batches.collect(batch, timeout, 1 if version == 1 else None, gather)
        if ready:
            self._drained_at = time.monotonic()
        self._engine.require_running()
        if len(ready) == len(batch):
            _fail_if_all_are_bad(ready)
        room = _ANSWER_BYTES
        for entry, output in ready:
            if output.finish and not entry.extended:
                self._finish_for_tgi(entry, output, output.finish, version)
            generation = response.generations.add(request_id=entry.wire_id)
            if version == 1:
                write_generation_v1(generation, output)
            else:
                write_generation(generation, output, entry.extended)
            size = generation.ByteSize()
            if size > room and room < _ANSWER_BYTES:  # it goes into the next answer
                del response.generations[-1]
                entry.held = output
                continue
            if size > room and not entry.extended:
                logger.warning("Request {}: its prompt's details exceed what the router can read", entry.wire_id)
                generation.ClearField("prefill_tokens")
            room -= size + 8  # with its tag and length
            entry.next_step = 1
            if output.finish:
                batch.pop(entry.engine_id, None)

    def _finish_for_tgi(self, entry: Entry, output: Output, finish: Finish, version: int) -> None:
        """Report an error, or an end at the model's longest sequence, as EOS.

        TGI has no error for one request, and submits a request again if it ends by length before `max_new_tokens`.
        """
        if finish.reason == "error":
            logger.warning("Request {} was ended early: {}", entry.wire_id, headline(finish.text))
            if version > 1 or not output.tokens:
                output.tokens.append(Token(self._engine.tokenizer.eos_id or 0, 0.0, "", True))
            output.finish = Finish("eos_token", "", finish.generated_tokens + 1)
        elif version == 3 and finish.reason == "length" and finish.generated_tokens < entry.max_new_tokens:
            output.finish = finish._replace(reason="eos_token")

    def _describe(self, message: Any, batch_id: int, batch: Batch, version: int) -> None:
        entries = list(batch.values())
        message.id = batch_id
        message.size = len(entries)
        message.request_ids.extend([entry.wire_id for entry in entries])
        message.max_tokens = min(sum([entry.reserved for entry in entries]), self._router.capacity)
        if version == 3:
            message.current_tokens = sum([entry.next_step for entry in entries])


def _fail_if_all_are_bad(ready: list[tuple[Entry, Output]]) -> None:
    """A failed call is the only way for a message to reach a client of TGI's router, but it ends the whole batch."""
    errors = []
    for entry, output in ready:
        if entry.extended or not output.finish or output.finish.reason != "error":
            return
        errors.append(output.finish)
    if errors:
        # Each client of the batch gets this message, so it must not quote another's request.
        alike = len({error.text for error in errors}) == 1
        message = errors[0].text if alike else "Every request of the batch is invalid; the shard's log says why."
        for (entry, _), error in zip(ready, errors, strict=True):
            logger.warning("Request {} failed: {}", entry.wire_id, headline(error.text))
        raise RequestError(message) if errors[0].invalid else ShardError(message)
