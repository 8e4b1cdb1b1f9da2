"""The protocol's corners, over real gRPC, with an engine whose output the test dictates."""

import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from tests.adapter.client import Router
from tgi_adapter.rpc import start_server
from tgi_backends.engine.requests import (
    EngineStats,
    EngineStopped,
    Finish,
    Output,
    Prefill,
    RequestError,
    StepTime,
    Token,
)

BOS, EOS = 1, 2


class ScriptedEngine:
    """Text is encoded as its code points. The prompt "bad" is refused."""

    def __init__(self):
        self.info = SimpleNamespace(
            dtype="torch.float32",
            device_type="cpu",
            kernels="reference",
            kernel_fallbacks={},
            task="generate",
            vocab_size=256,
            capacity=1000,
            max_seq_length=1000,
            speculate=0,
            adapter_ids=(),
            loads_adapters=False,
            model_path="model",
            vision=None,
        )
        self.tokenizer = SimpleNamespace(eos_id=EOS, encode=self._encode)
        self.failure = None
        self.added, self.cancelled, self.ready, self.steps = [], [], {}, []

    def _encode(self, text, add_special_tokens=True, truncate=None):
        return [BOS] * add_special_tokens + [ord(character) for character in text][-(truncate or 0) :]

    def add(self, request):
        if request.prompt_ids[-3:] == tuple(b"bad"):
            raise RequestError("the prompt is {bad}")
        self.added.append(request)

    def require_running(self):
        if self.failure:
            raise EngineStopped(str(self.failure))

    def cancel(self, engine_id):
        self.cancelled.append(engine_id)

    def take(self, ids, timeout, max_tokens=None, gather=0.0):
        return {engine_id: self.ready.pop(engine_id) for engine_id in ids if engine_id in self.ready}

    def emit(self, index, tokens=(), finish=None, prompt_tokens=None):
        self.ready[self.added[index].id] = Output(list(tokens), prompt_tokens, finish)

    def embed(self, inputs):
        if not all(inputs):
            raise RequestError("an input is empty")
        return [np.array([len(ids), ids[0]], np.float32) for ids in inputs]

    def take_step_times(self):
        steps, self.steps = self.steps, []
        return steps

    def stats(self):
        return EngineStats(*range(1, 11))


@pytest.fixture
def engine():
    engine = ScriptedEngine()
    with tempfile.TemporaryDirectory() as folder:
        engine.socket = Path(folder, "shard-0")
        server = start_server(engine, engine.socket)
        yield engine
        server.stop(None).wait()


@pytest.fixture(params=[1, 2, 3], ids="v{}".format)
def router(request, engine):
    return Router(engine.socket, request.param)


@pytest.fixture
def v3(engine):
    return Router(engine.socket, 3)


def token(number=65):
    return Token(number, -0.5, chr(number), False)


def test_discovery_lists_one_socket_that_is_closed_to_other_users(engine, router):
    assert router.call("ServiceDiscovery").urls == [f"unix://{engine.socket}"]
    assert stat.S_IMODE(engine.socket.stat().st_mode) == 0o600


def test_info_keeps_the_router_out_of_the_cache(v3):
    info = v3.call("Info")
    assert (info.support_chunking, info.use_prefix_caching, info.block_size) == (True, False, 16)
    assert not info.requires_padding
    assert not info.HasField("window_size")


def test_warmup_runs_nothing_and_echoes_the_limits(engine, v3):
    answer = v3.start(max_input_tokens=100, max_total_tokens=200, max_prefill_tokens=150)
    assert (answer.max_input_tokens, answer.max_total_tokens, answer.max_supported_total_tokens) == (100, 200, 1000)
    assert engine.added == []


def test_warmup_fills_in_limits_and_leaves_room_for_the_routers_rounding(v3):
    answer = v3.start(max_prefill_tokens=100)
    assert (answer.max_input_tokens, answer.max_total_tokens, answer.max_supported_total_tokens) == (999, 1000, 1032)
    assert v3.start(max_prefill_tokens=4096).max_supported_total_tokens == 4096
    assert v3.call("Warmup").max_supported_total_tokens == 1000


def test_warmup_refuses_a_prompt_limit_that_leaves_no_output(v3):
    with pytest.raises(grpc.RpcError, match="--max-input-tokens 1000"):
        v3.start(max_input_tokens=1000)


def test_the_capacity_that_v0_9_0_sends_is_not_read_as_a_prompt_limit(engine):
    warmup = grpc.insecure_channel(f"unix://{engine.socket}").unary_unary("/generate.v1.TextGenerationService/Warmup")
    answer = warmup(b"\x10\x80\x7d")  # field 2 = 16000
    assert Router(engine.socket, 1).pb.WarmupResponse.FromString(answer).max_supported_total_tokens == 1000


def test_special_tokens_are_added_unless_a_router_that_can_say_so_declines(engine, v3):
    plain = v3.request(0, "a", 1, add_special_tokens=False)
    v3.start()
    v3.prefill(0, plain, v3.request(1, "\x01a", 1))
    v3.call("Warmup", batch={"requests": [plain]})  # as v2.1.0 to v2.2.0, which lack the field
    v3.prefill(1, plain, v3.request(1, "\x01a", 1, add_special_tokens=False))
    assert [request.prompt_ids for request in engine.added] == [(97,), (BOS, BOS, 97), (BOS, 97), (BOS, 97)]


def test_only_a_router_that_skips_warmup_gets_prompt_tokens_unasked(engine):
    router = Router(engine.socket, 1)
    router.call("ClearCache")
    router.prefill(0, router.request(0, "a", 1))
    router.start()
    router.prefill(0, router.request(0, "a", 1))
    assert [request.sampling.prompt_logprobs for request in engine.added] == [True, False]
    assert engine.added[0].id != engine.added[1].id


def test_a_request_stays_in_its_batch_until_its_last_token_is_delivered(engine, router):
    first = router.prefill(0, router.request(0, "abc", 10))
    second = router.prefill(1, router.request(1, "d", 20))
    assert (list(first.generations), first.batch.size, first.batch.max_tokens) == ([], 1, 14)
    engine.emit(0, [token()], Finish("stop_sequence", "A", 1, seed=2**64 - 1))
    answer = router.call("Decode", batches=[first.batch, second.batch])
    assert (answer.batch.id, answer.batch.request_ids, answer.batch.size, answer.batch.max_tokens) == (0, [1], 1, 22)
    assert (router.finish(0).finish_reason, router.finish(0).seed) == (router.pb.FINISH_REASON_STOP_SEQUENCE, 2**64 - 1)
    engine.emit(1, [token()], Finish("eos_token", "A", 1))
    assert not router.call("Decode", batches=[answer.batch]).HasField("batch")
    assert not router.finish(1).HasField("seed")


def test_a_chunked_prefill_merges_and_counts_pending_prompts(engine, v3):
    running = v3.prefill(0, v3.request(0, "abc", 5))
    engine.emit(0, [token()])
    chunked = v3.request(1, "x" * 50, 5, chunk_len=900, cache_len=900, slots=[0], adapter_id="gpt-4")
    answer = v3.prefill(1, chunked, cached_batch=running.batch)
    assert (answer.batch.size, answer.batch.current_tokens, v3.ids(0)) == (2, 1 + 51, [65])
    assert (len(engine.added[1].prompt_ids), engine.added[1].adapter_id) == (51, None)


def test_filtering_and_clearing_cancel_and_never_fail(engine, router):
    router.prefill(0, router.request(0, "a", 5), router.request(1, "b", 5))
    router.prefill(1, router.request(2, "c", 5))
    a, b, c = (request.id for request in engine.added)
    assert router.call("FilterBatch", batch_id=0, request_ids=[1, 9]).batch.request_ids == [1]
    assert router.call("FilterBatch", batch_id=7, request_ids=[2]).HasField("batch")
    router.call("ClearCache", id=7)
    router.call("ClearCache", id=0)
    assert engine.cancelled == [a, b]
    router.call("ClearCache")
    assert engine.cancelled == [a, b, c]


@pytest.mark.parametrize("late", [False, True], ids=["refused", "fails later"])
def test_a_bad_request_ends_alone_with_one_empty_token(engine, router, late):
    answer = router.prefill(0, router.request(0, "good", 5), router.request(1, "late" if late else "bad", 5))
    if late:
        engine.emit(1, finish=Finish("error", "no such grammar", 0, invalid=True))
        answer = router.call("Decode", batches=[answer.batch])
    finish = router.finish(1)
    assert (router.ids(1), finish.text, finish.generated_tokens) == ([EOS], "", 1)
    assert finish.finish_reason == router.pb.FINISH_REASON_EOS_TOKEN
    assert answer.batch.request_ids == [0]


def test_a_batch_of_only_bad_requests_fails_with_the_reason(router):
    with pytest.raises(grpc.RpcError) as caught:
        router.prefill(0, router.request(0, "bad", 5))
    assert caught.value.details() == "the prompt is {bad}"


def test_a_bad_newcomer_does_not_fail_the_batch_that_it_joins(v3):
    running = v3.prefill(0, v3.request(0, "good", 5))
    assert v3.prefill(1, v3.request(1, "bad", 5), cached_batch=running.batch).batch.request_ids == [0]


def test_a_sender_of_token_ids_gets_the_error_itself(v3):
    (generation,) = v3.prefill(0, v3.request(0, "ignored", 5, input_ids=b"bad")).generations
    assert (generation.error.message, generation.error.invalid) == ("the prompt is {bad}", True)


def test_running_out_of_positions_is_not_a_length_that_tgi_would_resubmit(engine, v3):
    answer = v3.prefill(0, v3.request(0, "a", 5), v3.request(1, "a", 1), v3.request(2, "", 5, input_ids=[5]))
    for index in range(3):
        engine.emit(index, [token()], Finish("length", "A", 1))
    v3.decode_to_end(answer)
    length, eos = v3.pb.FINISH_REASON_LENGTH, v3.pb.FINISH_REASON_EOS_TOKEN
    assert [v3.finish(number).finish_reason for number in range(3)] == [eos, length, length]


def test_large_requests_are_read_and_large_answers_are_spread_over_calls(engine, v3):
    answer = v3.prefill(0, *(v3.request(number, "a" * 2**20, 1) for number in range(6)))
    details = [Token(1, -1.0, "x" * 1000, False)] * 1500
    for index in range(5):
        engine.emit(index, [token()], Finish("length", "A", 1), details)
    engine.emit(5, [token()], Finish("length", "A", 1), details * 3)
    v3.decode_to_end(answer)
    assert [v3.ids(number) for number in range(6)] == [[65]] * 6
    assert [len(v3.generations[number][0].prefill_tokens.ids) for number in range(6)] == [1500] * 5 + [0]


def test_our_extensions_reach_the_engine(engine, v3):
    extra = {"min_p": 0.25, "logit_bias": {7: -2}, "count_penalty": 0.5, "presence_penalty": 1.5}
    grammar = {"grammar": "start: /a/", "grammar_type": v3.pb.GRAMMAR_TYPE_LARK}
    v3.prefill(0, v3.request(0, "", 5, extra | grammar, {"min_new_tokens": 3}, input_ids=[4, 5, 6], truncate=0))
    (request,) = engine.added
    assert {name: getattr(request.sampling, name) for name in extra} == extra
    assert (request.prompt_ids, request.sampling.min_new_tokens) == ((4, 5, 6), 3)
    assert request.sampling.grammar == ("lark", "start: /a/")


def test_only_a_sender_of_token_ids_gets_the_alternatives_to_prompt_tokens(engine, v3):
    answer = v3.prefill(0, v3.request(0, "a", 1), v3.request(1, "", 1, input_ids=[4, 5]))
    for index in range(2):
        engine.emit(index, [token()], Finish("length", "A", 1), [token(4), token(5)._replace(top=(token(6), token(5)))])
    v3.decode_to_end(answer)
    assert [[top.ids for top in v3.generations[each][0].prefill_top_tokens] for each in (0, 1)] == [[], [[], [6, 5]]]


def test_embed_and_stats(v3):
    answer = v3.call("Embed", inputs=[{"ids": [7, 8]}, {"ids": [9]}])
    assert [embedding.values for embedding in answer.embeddings] == [[2, 7], [1, 9]]
    with pytest.raises(grpc.RpcError) as caught:
        v3.call("Embed", inputs=[{}])
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    stats = v3.call("Stats")
    assert (stats.waiting, stats.slots_in_use, stats.prefix_hit_tokens) == (1, 3, 7)


@pytest.mark.parametrize("version", [2, 3])
def test_tgis_router_is_told_the_time_of_the_models_last_step(engine, version):
    router = Router(engine.socket, version)
    batch = router.prefill(0, router.request(0, "a", 5)).batch
    engine.steps = [StepTime(0.5, 0.25, 0, 1), StepTime(3, 1, 1, 0)]
    for _ in range(2):  # a call that meets no new step must not count as a quick one
        answer = router.call("Decode", batches=[batch])
        assert (answer.forward_ns, answer.decode_ns) == (500_000_000, 250_000_000)
    answer = router.prefill(1, router.request(1, "b", 5))
    assert (answer.forward_ns, answer.decode_ns) == (3_000_000_000, 1_000_000_000)


def test_our_router_is_told_of_each_step_once_and_of_the_way_to_a_first_token(engine, v3):
    request = v3.request(0, "", 5)
    request.input_ids.append(7)
    batch = v3.prefill(0, request).batch
    engine.ready[engine.added[0].id] = Output([token()], prefill=Prefill(queue_seconds=7, seconds=2, cached_tokens=3))
    engine.steps = [StepTime(2, 0.25, 1, 0), StepTime(0.5, 0.125, 0, 4)]
    answer = v3.call("Decode", batches=[batch])
    first, steps = answer.generations[0].first_token, answer.steps
    assert (first.queue_seconds, first.prefill_seconds, first.cached_tokens) == (7, 2, 3)
    assert (steps.forward_seconds, steps.delivery_seconds) == ([2, 0.5], [0.25, 0.125])
    assert (steps.prompts, steps.decoded) == ([1, 0], [0, 4])
    engine.steps = [StepTime(9, 0, 0, 1)]
    assert v3.call("Stats").steps.forward_seconds == [9]


def test_a_dead_engine_fails_health_and_decoding(engine, router):
    answer = router.prefill(0, router.request(0, "a", 5))
    router.call("Health")
    engine.failure = RuntimeError("rank 1 has gone")
    for method, fields in (("Health", {}), ("Decode", {"batches": [answer.batch]})):
        with pytest.raises(grpc.RpcError, match="rank 1 has gone"):
            router.call(method, **fields)


@pytest.mark.parametrize(("only_ends", "sizes"), [(False, [1, 1, 1, 1]), (True, [1, 3])])
def test_follow_streams_every_token_or_gathers_them(engine, v3, monkeypatch, only_ends, sizes):
    monkeypatch.setattr("tgi_adapter.service._FOLLOW_SECONDS", 60)
    batch = v3.prefill(0, v3.request(0, "ab", 4)).batch
    steps = [Output([token(65)]), None, Output([token(66)]), Output([token(67)])]
    steps.append(Output([token(68)], finish=Finish("length", "ABCD", 4)))
    engine.take = lambda ids, *_: {ids[0]: output} if (output := steps.pop(0)) else {}
    answers = [v3.receive(answer) for answer in v3.follow(batches=[batch], only_ends=only_ends)]
    assert [len(answer.generations) for answer in answers] == sizes
    assert (v3.ids(0), answers[-1].HasField("batch")) == ([65, 66, 67, 68], False)


def test_follow_paces_from_its_last_tokens_and_not_from_an_empty_wait(engine, v3, monkeypatch):
    clock, gathers = SimpleNamespace(now=100.0), []
    steps = [(0.001, Output([token()])), (0.04, None), (0.005, Output([token()], finish=Finish("length", "AA", 2)))]

    def take(ids, timeout, max_tokens, gather):
        gathers.append(gather)
        seconds, output = steps.pop(0)
        clock.now += seconds
        return {ids[0]: output} if output else {}

    batch = v3.prefill(0, v3.request(0, "ab", 2)).batch
    engine.take = take
    monkeypatch.setattr("tgi_adapter.service.time", SimpleNamespace(monotonic=lambda: clock.now, perf_counter_ns=int))
    list(v3.follow(batches=[batch]))
    assert gathers == pytest.approx([0, 0.015, 0])


def test_follow_gathers_nothing_while_another_batch_waits(engine, v3, monkeypatch):
    monkeypatch.setattr("tgi_adapter.service.STREAMING_INTERVAL", 600)
    batch = v3.prefill(0, v3.request(0, "a", 4)).batch
    engine.emit(0, [token()])
    v3.call("Decode", batches=[batch])
    v3.prefill(1, v3.request(1, "b", 4))
    gathers = []
    engine.take = lambda ids, timeout, max_tokens, gather: gathers.append(gather) or {}
    list(v3.follow(batches=[batch]))
    assert gathers == [0]


@pytest.mark.parametrize("cause", ["time", "arrival"])
def test_follow_ends_so_that_the_router_can_merge_and_cancel(engine, v3, monkeypatch, cause):
    monkeypatch.setattr("tgi_adapter.service._FOLLOW_SECONDS", 0 if cause == "time" else 600)
    batch = v3.prefill(0, v3.request(0, "a", 4)).batch
    engine.emit(0, [token()])
    answers = v3.follow(batches=[batch])
    first = next(answers)
    if cause == "arrival":
        v3.prefill(1, v3.request(1, "b", 4))
    assert [first, *answers][-1].batch.request_ids == [0]


def test_follow_ends_for_a_batch_that_arrived_just_before_it(engine, v3, monkeypatch):
    monkeypatch.setattr("tgi_adapter.service._FOLLOW_SECONDS", 600)
    batch = v3.prefill(0, v3.request(0, "a", 4)).batch
    v3.prefill(1, v3.request(1, "b", 4))
    steps = [Output([token(65)]), Output([token(66)], finish=Finish("length", "AB", 2))]
    engine.take = lambda ids, *_: {ids[0]: steps.pop(0)}
    assert [answer.batch.request_ids for answer in v3.follow(batches=[batch])] == [[0]]
