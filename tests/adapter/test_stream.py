"""The Generate call, over real gRPC and the engine's real mailbox, with output that the test dictates."""

import queue
import tempfile
import time
from types import SimpleNamespace

import grpc
import pytest

from tests.adapter.test_service import ScriptedEngine, token
from tests.router.helpers import eventually
from tgi_adapter.rpc import start_server
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.engine.requests import Finish, Output, Prefill, StepTime
from tgi_proto.v3 import generate_pb2 as pb
from tgi_proto.v3.generate_pb2_grpc import TextGenerationServiceStub
from tgi_router.backend.shard import CHANNEL_OPTIONS


class PostingEngine(ScriptedEngine):
    def __init__(self):
        super().__init__()
        self.mailbox, self.gathers = Mailbox(), []

    def add(self, request):
        self.mailbox.open(request.id)
        super().add(request)

    def refuse(self, engine_id, finish):
        self.mailbox.post({engine_id: Output(finish=finish)})

    def take(self, ids, timeout):
        self.gathers.append(0)
        return self.mailbox.take(ids, timeout)

    def take_urgent(self, ids, timeout):
        self.gathers.append(timeout)
        return self.mailbox.take_urgent(ids, timeout)

    def post(self, *outputs):
        """One step's output, for the requests in the order of their arrival."""
        return self.mailbox.post({request.id: output for request, output in zip(self.added, outputs, strict=False)})


@pytest.fixture
def engine():
    return PostingEngine()


@pytest.fixture
def connect(engine):
    """Opens a call. Its `send` returns once the engine has the requests that it can take."""
    with tempfile.TemporaryDirectory() as folder:
        server = start_server(engine, f"{folder}/shard")
        channel = grpc.insecure_channel(f"unix:{folder}/shard", CHANNEL_OPTIONS)
        queues = []

        def open_call():
            queues.append(commands := queue.SimpleQueue())
            outputs = TextGenerationServiceStub(channel).Generate(iter(commands.get, None), timeout=60)

            def send(*add, cancel=()):
                count = len(engine.added) + sum(one.input_ids != list(b"bad") for one in add)
                commands.put(pb.Commands(add=add, cancel=cancel))
                eventually(lambda: len(engine.added) == count)

            return SimpleNamespace(send=send, outputs=outputs, close=lambda: commands.put(None))

        yield open_call
        for commands in queues:
            commands.put(None)
        channel.close()
        server.stop(None).wait()


def request(number, prompt=b"a", **fields):
    return pb.Request(id=number, input_ids=prompt, stopping_parameters={"max_new_tokens": 9}, **fields)


def test_one_message_packs_a_step_and_only_its_rarer_parts_are_details(engine, connect):
    call = connect()
    call.send(request(7), request(2**64 - 1), request(0), request(3, generated_ids=[4, 5]))
    assert engine.added[3].generated_ids == (4, 5)
    engine.steps = [StepTime(2, 0.25, 1, 3)]
    engine.post(
        Output([token(65), token(66)]),
        Output([token(67)], prompt_tokens=[token(97)], prefill=Prefill(7, 2, 3)),
        Output([token(68)._replace(top=(token(68), token(69)))]),
        Output([token(70)], finish=Finish("eos_token", "F", 3, seed=5)),
    )
    message = next(call.outputs)
    assert (message.request_ids, message.token_counts) == ([7, 2**64 - 1, 0, 3], [2, 1, 1, 1])
    assert message.tokens == pb.Tokens(ids=b"ABCDF", logprobs=[-0.5] * 5, texts=list("ABCDF"), is_special=[False] * 5)
    first, ranked, last = message.details
    assert (first.first_token.queue_seconds, first.first_token.cached_tokens, first.prefill_tokens.ids) == (7, 3, [97])
    assert (ranked.request_id, [top.ids for top in ranked.top_tokens]) == (0, [[68, 69]])
    assert last.generated_text == pb.GeneratedText(text="F", generated_tokens=3, finish_reason=1, seed=5)
    assert (message.steps.forward_seconds, message.steps.decoded) == ([2], [3])


def test_a_bad_request_is_refused_alone_while_others_are_silent(engine, connect):
    call = connect()
    call.send(request(0))
    eventually(lambda: engine.gathers)
    call.send(request(1, b"bad"))
    (refused,) = next(call.outputs).details
    assert (refused.request_id, refused.error.message, refused.error.invalid) == (1, "the prompt is {bad}", True)
    engine.post(Output([token()]))
    assert next(call.outputs).request_ids == [0]


@pytest.mark.parametrize("ending", ["closed", "cancelled"])
def test_calls_keep_their_ids_apart_and_an_ended_call_cancels_its_own_requests(engine, connect, ending):
    one, other = connect(), connect()
    one.send(request(0), request(1))
    other.send(request(0))
    first, second, others = (each.id for each in engine.added)
    one.send(cancel=[1, 99])
    eventually(lambda: engine.cancelled == [second])
    one.close() if ending == "closed" else one.outputs.cancel()
    eventually(lambda: engine.cancelled == [second, first])
    engine.mailbox.post({others: Output([token()])})
    assert next(other.outputs).request_ids == [0]


@pytest.mark.parametrize(("streamed", "interval"), [(True, 0.015), (False, 0.25)])
def test_tokens_gather_for_longer_if_no_client_streams(engine, connect, monkeypatch, streamed, interval):
    monkeypatch.setattr("tgi_adapter.stream.time", SimpleNamespace(monotonic=lambda: 100.0))
    call = connect()
    call.send(request(0), request(1, streamed=streamed))
    engine.post(Output([token()]))
    next(call.outputs)
    eventually(lambda: engine.gathers[-1])
    assert (engine.gathers[0], engine.gathers[-1]) == (0, pytest.approx(interval))


def test_first_and_last_tokens_go_at_once_and_leave_the_others_to_gather(engine, connect, monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr("tgi_adapter.stream.time", SimpleNamespace(monotonic=lambda: clock.now))
    call = connect()
    call.send(request(0, streamed=True), request(1, streamed=True))
    engine.post(Output([token(1)]))
    assert next(call.outputs).tokens.ids == [1]
    engine.post(Output([token(2)]), Output([token(11)]))
    assert next(call.outputs).tokens.ids == [11]
    engine.post(Output([token(3)]), Output([token(12)], finish=Finish("length", "", 2)))
    assert next(call.outputs).tokens.ids == [12]
    clock.now += 0.016
    assert next(call.outputs).tokens.ids == [2, 3]


def test_a_router_that_stops_reading_pauses_the_engine_and_loses_nothing(engine, connect):
    call, posted = connect(), 0
    call.send(request(0, streamed=True))
    key = engine.added[0].id
    while not (engine.mailbox.is_full(key) and (time.sleep(0.5) or engine.mailbox.is_full(key))):
        engine.post(Output([token()._replace(id=posted + index) for index in range(256)]))
        posted += 256
        assert posted < 50_000, "gRPC buffers without limit"
        time.sleep(0.002)
    received = []
    while len(received) < posted:
        received += next(call.outputs).tokens.ids
    assert received == list(range(posted))


def test_a_dead_engine_ends_the_call_as_a_lost_shard_would(engine, connect):
    call = connect()
    call.send(request(0))
    engine.failure = RuntimeError("rank 1 has gone")
    engine.post(Output(finish=Finish("error", "The engine has stopped", 0)))
    with pytest.raises(grpc.RpcError, match="rank 1 has gone") as caught:
        next(call.outputs)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
