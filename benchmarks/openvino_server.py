"""OpenVINO GenAI as a peer: just enough of a greedy, streaming `/v1/completions` for `benchmarks.load`.

Run it with a Python that has `openvino-genai`. To cost the peer next to nothing it has one thread, which serves
between steps, and it looks each token's text up in a table.
"""

import argparse
import json
import os
import select
import socket
from dataclasses import dataclass
from http.client import parse_headers
from itertools import count
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # it reports its own import otherwise

import openvino_genai as genai

_OK = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"


@dataclass
class Stream:
    connection: socket.socket
    handle: Any
    prompt_tokens: int
    completion_tokens: int = 0


class Server:
    def __init__(self, model: str, cache_gb: int, step_tokens: int, properties: dict[str, str]) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.cache_size, scheduler.max_num_batched_tokens = cache_gb, step_tokens
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self._tokenizer = self._pipeline.get_tokenizer()
        self._events = {
            token: _event({"choices": [{"text": text.decode(errors="replace")}]})
            for text, token in self._tokenizer.get_vocab().items()
        }
        self._ids = count()
        self._streams: list[Stream] = []

    def serve(self, listener: socket.socket) -> None:
        while True:
            while select.select([listener], [], [], 0 if self._streams else None)[0]:
                self._admit(listener.accept()[0])
            self._pipeline.step()
            self._streams = [stream for stream in self._streams if self._send(stream)]

    def _admit(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as request:
            request.readline()
            body = request.read(int(parse_headers(request).get("Content-Length", 0)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_OK)
        if not body:  # the health check
            connection.close()
            return
        fields = json.loads(body)
        config = genai.GenerationConfig(max_new_tokens=fields["max_tokens"], ignore_eos=True)
        tokens = self._tokenizer.encode(fields["prompt"]).input_ids
        handle = self._pipeline.add_request(next(self._ids), tokens, config)
        self._streams.append(Stream(connection, handle, tokens.size))

    def _send(self, stream: Stream) -> bool:
        """Send what is new, and say whether the stream goes on."""
        while stream.handle.can_read():
            for output in stream.handle.read().values():
                stream.completion_tokens += len(output.generated_ids)
                stream.connection.sendall(b"".join(self._events[token] for token in output.generated_ids))
        if stream.handle.get_status() == genai.GenerationStatus.RUNNING:
            return True
        usage = {"prompt_tokens": stream.prompt_tokens, "completion_tokens": stream.completion_tokens}
        with stream.connection:
            stream.connection.sendall(_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return False


def _event(fields: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, or a folder in OpenVINO's format")
    parser.add_argument("properties", nargs="*", help="for the CPU plugin, such as KV_CACHE_PRECISION=f16")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--cache-gb", type=int, default=1, help="the KV cache; 0 lets it grow")
    parser.add_argument("--step-tokens", type=int, default=genai.SchedulerConfig().max_num_batched_tokens)
    arguments = parser.parse_args()
    properties = dict(text.split("=", 1) for text in arguments.properties)
    server = Server(arguments.model, arguments.cache_gb, arguments.step_tokens, properties)
    server.serve(socket.create_server(("127.0.0.1", arguments.port)))


if __name__ == "__main__":
    main()
