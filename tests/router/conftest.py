"""A few long-lived servers, each started when a test first needs it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import httpx
import openai
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.router.helpers import KEY
from tests.support.fixtures import FIXTURES, SMOLLM
from tests.support.server import Server

# Shows everything that it is given, and explains tools in Qwen's way.
TEMPLATE = (
    "{% if tools %}[tools {{ tools | tojson }} in <tool_call>]{% endif %}"
    "{# Messages may have tool_calls. #}"
    "{% if greeting %}{{ greeting }}{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'narrator' %}{{ raise_exception('no {narrators}') }}{% endif %}{{ message | tojson }}"
    "{% endfor %}"
)


@contextmanager
def serving(model, *args, key=None, env=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with (
        Server(model, "--dtype", "float32", *args, env=env) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False) as http,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=key or "unused", max_retries=0) as client,
    ):
        yield SimpleNamespace(url=server.url, http=http, openai=client, server=server)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="package")
def tiny():
    """`llama3-tied`, with default flags but for its lengths."""
    with serving(FIXTURES / "llama3-tied", "--max-input-tokens", 1500, "--max-total-tokens", 2048) as server:
        yield server


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """`baichuan-13b`, with a key, low limits, tracing and a template of its own."""
    model = FIXTURES / "baichuan-13b"
    config = tmp_path_factory.mktemp("template") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads((model / config.name).read_text()) | {"chat_template": TEMPLATE}))
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    flags = f"--api-key {KEY} --payload-limit 10000 --cors-allow-origin https://app.example --max-best-of 1"
    flags += f" --otlp-endpoint http://127.0.0.1:{port} --max-concurrent-requests 4"
    env = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with serving(model, *flags.split(), "--tokenizer-config-path", config, key=KEY, env=env) as server:
        server.spans = lambda: collector.spans
        yield server
    listener.stop(0)


@pytest.fixture(scope="package")
def embedder():
    with serving(FIXTURES / "mistral-embedding", "--max-input-tokens", 300, "--max-total-tokens", 301) as server:
        yield server


@pytest.fixture(scope="package")
def smollm():
    with serving(SMOLLM, "--max-total-tokens", 1024, "--max-batch-total-tokens", 4096) as server:
        yield server
