"""The `Generate` call, on which the built-in router adds and cancels requests and reads all of their output."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import grpc

from tgi_adapter.inbound import read_prompt, read_request
from tgi_adapter.outbound import failed_start, write_outputs
from tgi_adapter.timings import Timings
from tgi_backends.specs.vision import ImageFile
from tgi_proto.v3 import generate_pb2 as pb

if TYPE_CHECKING:
    from tgi_backends.engine.engine import Engine

# A message costs about the same for one token as for several, so tokens that come faster than this go out together.
STREAMING_INTERVAL = 0.015
_QUIET_INTERVAL = 0.25  # the same, while every client waits for a whole answer
_LONGEST_WAIT = 1.0  # for output, before looking whether the call has ended


class GenerateCall:
    """One thread obeys the router's commands, while the call's own thread sends the output."""

    def __init__(self, engine: "Engine", timings: Timings, number: int) -> None:
        """`number` is this call's alone, and above 0."""
        self._engine = engine
        self._timings = timings
        self._first_id = number << 64  # added to a router's ids, since a restarted router counts from 0 again
        self._open: dict[int, bool] = {}  # by engine id: whether its client streams
        self._commanded = threading.Event()
        self._ended = False

    def run(self, commands: Iterable[pb.Commands]) -> Iterator[pb.Outputs]:
        """gRPC holds each `yield` while the router does not read. Output piles up, and the engine pauses."""
        threading.Thread(target=self._obey, args=(commands,), name="commands", daemon=True).start()
        sent_at = 0.0  # when all requests' output last went out
        while not self._ended:
            if not self._open:
                self._commanded.wait()
                self._commanded.clear()
                continue
            interval = STREAMING_INTERVAL if any(self._open.values()) else _QUIET_INTERVAL
            if (left := sent_at + interval - time.monotonic()) > 0:
                # Alone, or in steady traffic every step would cost the router a write for each stream.
                taken = self._engine.take_urgent(self._open, left)
            elif taken := self._engine.take(self._open, _LONGEST_WAIT):
                sent_at = time.monotonic()
            self._engine.require_running()
            if not taken:
                continue
            for engine_id, output in taken.items():
                if output.finish:
                    self._open.pop(engine_id, None)
            message = write_outputs([engine_id - self._first_id for engine_id in taken], taken.values())
            self._timings.list_steps(message)
            yield message

    def _obey(self, commands: Iterable[pb.Commands]) -> None:
        try:
            with contextlib.suppress(grpc.RpcError):  # the router has gone
                for message in commands:
                    for wire_id in message.cancel:
                        self._cancel(self._first_id + wire_id)
                    self._add_all(message.add)
                    self._commanded.set()
        finally:
            for engine_id in list(self._open):
                self._cancel(engine_id)
            self._ended = True
            self._commanded.set()

    def _add_all(self, wires: Iterable[pb.Request]) -> None:
        images: Sequence[bytes | ImageFile] = ()
        for wire in wires:
            engine_id = self._first_id + wire.id
            self._open[engine_id] = wire.streamed
            try:
                prompt, own = read_prompt(wire, self._engine, says_special_tokens=True)
                images = images if wire.repeats_images else own
                if images:  # once for all of a prompt's choices, since other requests wait behind them
                    images = self._engine.check_images(images)
                adapter_id = wire.adapter_key or wire.adapter_id or None
                self._engine.add(read_request(wire, engine_id, prompt, images, wire.prefill_logprobs, adapter_id))
            except Exception as error:
                self._engine.refuse(engine_id, failed_start(wire.id, error))

    def _cancel(self, engine_id: int) -> None:
        if self._open.pop(engine_id, None) is not None:
            self._engine.cancel(engine_id)
