"""The processor time that the adapter and the router spend on a streamed token, around an engine with no model.

It counts both processes from the first connection to the last event, in the kernel too, less the engine's own thread.
"""

import argparse
import asyncio
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import orjson
import psutil
import uvloop

from benchmarks.rounds import table
from tgi_adapter.rpc import start_server
from tgi_backends.engine.engine import EngineInfo
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.engine.rank import quieten_garbage_collector
from tgi_backends.engine.requests import Finish, Output, Prefill, Request, StepTime, Token
from tgi_backends.engine.telemetry import StepTimes
from tgi_backends.text.tokenizer import load_tokenizer

_MODEL = Path(__file__).parents[1] / "tests" / "fixtures" / "llama3-tied"  # for its tokenizer and chat template
_WORDS = [" the", " of", ",", " river", "ing", " and", ".\n", ' "', " café", " was", " quietly"]
_PROMPT = "Tell me about rivers."
_CHAT = {"messages": [{"role": "user", "content": _PROMPT}], "stream": True}
_TOOL = {"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}
_START_SECONDS = 60
# For a number of tokens: the path, the body, and the events of the answer. A chat opens with one for the role.
_CASES: dict[str, Callable[[int], tuple[str, dict[str, Any], int]]] = {
    "chat": lambda n: ("/v1/chat/completions", _CHAT | {"max_tokens": n}, n + 1),
    "tools": lambda n: ("/v1/chat/completions", _CHAT | {"max_tokens": n, "tools": [_TOOL], "stop": "END"}, n + 1),
    "completions": lambda n: ("/v1/completions", {"prompt": _PROMPT, "max_tokens": n, "stream": True}, n),
    "generate_stream": lambda n: ("/generate_stream", {"inputs": _PROMPT, "parameters": {"max_new_tokens": n}}, n),
}


class StandInEngine:
    """Gives each request a token in every step, through the real mailbox."""

    def __init__(self) -> None:
        self.tokenizer = load_tokenizer(_MODEL)
        self.info = EngineInfo("float32", "cpu", "none", "generate", self.tokenizer.vocab_size, 1 << 24, 1 << 14, 0)
        self.step_seconds = 0.0
        self._mailbox, self._step_times = Mailbox(), StepTimes()
        self.take, self.take_urgent = self._mailbox.take, self._mailbox.take_urgent
        self.take_step_times = self._step_times.take
        self._running: dict[int, tuple[int, list[str]]] = {}  # the tokens that each wants, and the texts so far
        self._added = threading.Event()
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        self.clock = time.pthread_getcpuclockid(thread.ident or 0)

    def add(self, request: Request) -> None:
        self._mailbox.open(request.id)
        self._running[request.id] = request.sampling.max_new_tokens or 1, []
        self._added.set()

    def cancel(self, request_id: int) -> None:
        self._running.pop(request_id, None)
        self._mailbox.close(request_id)

    def require_running(self) -> None:
        pass

    def _run(self) -> None:
        rng = random.Random(0)
        tokens = [Token(rng.randrange(50_000), -rng.expovariate(1), rng.choice(_WORDS), False) for _ in range(1000)]
        while self._added.wait():
            self._added.clear()
            while self._running:
                due = time.monotonic() + self.step_seconds
                outputs = self._step(rng.choices(tokens, k=len(self._running)))
                self._step_times.add(StepTime(self.step_seconds, 0, 0, len(outputs)))
                self._mailbox.post(outputs)
                time.sleep(max(due - time.monotonic(), 0) if outputs else 0.01)

    def _step(self, tokens: list[Token]) -> dict[Any, Output]:
        outputs = {}
        for (request_id, (wanted, texts)), token in zip(list(self._running.items()), tokens, strict=False):
            if self._mailbox.is_full(request_id):
                continue
            outputs[request_id] = output = Output([token], prefill=None if texts else Prefill(0, 0, 0))
            texts.append(token.text)
            if len(texts) == wanted:
                output.finish = Finish("length", "".join(texts), wanted)
                self._running.pop(request_id, None)
        return outputs


@contextmanager
def _router(shard: Path, streams: int) -> Iterator[tuple[psutil.Process, int]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "tgi_router", "--tokenizer-name", _MODEL, "--master-shard-uds-path", shard]
    command += ["--hostname", "127.0.0.1", "--port", port, "--max-concurrent-requests", streams]
    log = shard.with_name("router.log")
    with log.open("wb") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while b"Connected" not in log.read_bytes():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The router did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield psutil.Process(process.pid), port
        finally:
            process.terminate()


def _stream_all(port: int, case: str, streams: int, tokens: int) -> int:
    """Read every stream to its end, and check that each token had its event. Returns the number of writes."""
    path, fields, events = _CASES[case](tokens)
    body = orjson.dumps(fields)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-type: application/json\r\n"

    async def stream() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"%bcontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body))
        answer = await reader.read()
        writer.close()
        if answer.count(b"data: {") != events:
            raise RuntimeError(f"{path} did not stream {tokens} tokens: {answer[-500:]!r}")
        return answer.count(b"\n\n\r\n")  # the ends of HTTP's chunks

    async def together() -> int:
        return sum(await asyncio.gather(*(stream() for _ in range(streams))))

    return uvloop.run(together())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")
    parser.add_argument("--step-ms", type=float, action="append", help="by default 20, like a GPU, and 0")
    parser.add_argument("--only", action="append", choices=_CASES)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with get_context("fork").Pool(1) as clients, tempfile.TemporaryDirectory() as folder:  # before any thread starts
        engine, streams, rows = StandInEngine(), arguments.streams, []
        quieten_garbage_collector()
        server = start_server(engine, Path(folder, "shard"))  # type: ignore[arg-type]
        with _router(Path(folder, "shard"), streams) as (router, port):

            def clocks() -> list[float]:
                times = router.cpu_times()
                return [time.process_time() - time.clock_gettime(engine.clock), times.user, times.system]

            def measure(case: str, tokens: int) -> list[float]:
                """The microseconds for a token on each clock, their sum, and the tokens in a write."""
                before = clocks()
                writes = clients.apply(_stream_all, (port, case, streams, tokens))
                spent = [1e6 * (end - start) / streams / tokens for start, end in zip(before, clocks(), strict=True)]
                return [*spent, sum(spent), streams * tokens / writes]

            for step_ms in arguments.step_ms or (20, 0):
                engine.step_seconds = step_ms / 1000
                for case in arguments.only or _CASES:
                    measure(case, 2)
                    rounds = [measure(case, arguments.tokens) for _ in range(arguments.rounds)]
                    medians = [f"{statistics.median(column):.1f}" for column in zip(*rounds, strict=True)]
                    rows.append([f"A step in {step_ms:g} ms" if step_ms else "Free-running", f"`{case}`", *medians])
        server.stop(None)
    header = ["Engine", "Case", "Adapter", "Router", "Its system calls", "µs a token", "Tokens in a write"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
