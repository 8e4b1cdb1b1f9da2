"""A running server: its OpenAPI document, real answers, metrics, and the variables that it was started with."""

import json
import re
import tempfile

import grpc
import httpx

from tests.support.server import Server
from tests.surface import protocols
from tests.surface.commands import LAUNCHER, MODEL, mentions
from tests.surface.observe import json_fields

ORIGIN = "http://localhost:1234"
# Their values show in the answers.
SETTINGS = {
    "API_KEY": "secret",
    "COMPUTE_TYPE": "some-cpu",
    "CORS_ALLOW_ORIGIN": ORIGIN,
    "DOCKER_LABEL": "some-label",
    "DTYPE": "float32",
    "KERNELS": "reference",
    "MAX_BEST_OF": "3",
    "MAX_CLIENT_BATCH_SIZE": "5",
    "MAX_CONCURRENT_REQUESTS": "17",
    "MAX_INPUT_TOKENS": "700",
    "MAX_STOP_SEQUENCES": "6",
    "MAX_TOTAL_TOKENS": "800",
    "VALIDATION_WORKERS": "1",
}
# These have no effect on this server, and its log says so.
IDLE_SETTINGS = {
    **{f"NGROK_{name}": "unused" for name in ("AUTHTOKEN", "DOMAIN", "EDGE", "PASSWORD", "USERNAME")},
    "CUDA_GRAPHS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "OTLP_SERVICE_NAME": "some-service",
    "PROMETHEUS_PORT": "9000",
    "TOKENIZER_NAME": "some-tokenizer",
}

DETAILS = {"max_new_tokens": 2, "details": True, "top_n_tokens": 1, "do_sample": True, "seed": 1, "ignore_eos": True}
GENERATE = {"inputs": "Hello", "parameters": DETAILS}
SHORT = {"model": "any", "max_tokens": 2, "temperature": 0, "ignore_eos": True}
CHAT = SHORT | {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 1}
COMPLETION = SHORT | {"prompt": "Hello", "logprobs": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "f", "parameters": NO_ARGUMENTS}}
CALL = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 90, "ignore_eos": False}
REQUESTS = [
    ("POST /", "whole", GENERATE),
    ("POST /", "stream", GENERATE | {"stream": True}),
    ("POST /generate", "whole", GENERATE | {"parameters": DETAILS | {"best_of": 2, "seed": None}}),
    ("POST /generate", "prompt details", GENERATE | {"parameters": DETAILS | {"decoder_input_details": True}}),
    ("POST /generate", "invalid", GENERATE | {"parameters": {"temperature": -1}}),
    ("POST /generate_stream", "stream", GENERATE),
    ("POST /tokenize", "whole", {"inputs": "Hello"}),
    ("POST /chat_tokenize", "whole", CHAT),
    ("POST /v1/chat/completions", "whole", CHAT),
    ("POST /v1/chat/completions", "stream", CHAT | STREAM),
    ("POST /v1/chat/completions", "tool call", CHAT | CALL | {"logprobs": False, "top_logprobs": None}),
    ("POST /v1/chat/completions", "invalid", CHAT | {"temperature": -1}),
    ("POST /v1/completions", "whole", COMPLETION),
    ("POST /v1/completions", "stream", COMPLETION | STREAM),
    ("POST /invocations", "whole", GENERATE),
    ("POST /vertex", "whole", {"instances": [GENERATE]}),
    *((f"GET {path}", "whole", None) for path in ("/info", "/v1/models", "/v1/models/any", "/docs", "/metrics")),
    *((f"{method} {path}", "whole", None) for method in ("GET", "HEAD") for path in ("/", "/health", "/ping")),
]
TRANSPORT_HEADERS = ("connection", "content-length", "date", "server", "transfer-encoding", "vary")
FIXED_HEADERS = ("access-control-allow-origin", "cache-control", "x-accel-buffering", "x-compute-type")


def facts(tree):
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(MODEL, env=SETTINGS | IDLE_SETTINGS | {"SHARD_UDS_PATH": f"{folder}/shard"}) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        yield f"answer POST /generate (no key) status {client.post('/generate', json=GENERATE).status_code}"
        client.headers.update({"Authorization": f"Bearer {SETTINGS['API_KEY']}", "Origin": ORIGIN})
        for route, case, body in REQUESTS:
            response = client.request(*route.split(), json=body)
            yield from (f"answer {route} ({case}) {fact}" for fact in answer_facts(response))
        for key, value in client.get("/info").json().items():
            if key != "version":
                yield f"answer GET /info .{key} = {json.dumps(value)}"
        yield from (f"metric {fact}" for fact in metric_facts(client.get("/metrics").text))
        yield from (f"openapi {fact}" for fact in openapi_facts(client.get("/api-doc/openapi.json").json()))
        yield from shard_facts(f"unix://{folder}/shard-0")
        yield from (f"{LAUNCHER} reads {name}" for name in IDLE_SETTINGS if mentions(server.log, name))


def answer_facts(response):
    yield f"status {response.status_code}"
    media = response.headers.get("content-type", "").partition(";")[0]
    for name, value in response.headers.items():
        if name == "content-type":
            yield f"header {name}: {media}"
        elif name not in TRANSPORT_HEADERS:
            yield f"header {name}: {value}" if name in FIXED_HEADERS else f"header {name}"
    if media == "application/json":
        yield from json_fields(response.json())
    elif media == "text/event-stream":
        for data in re.findall(r"^data: ?(.*)", response.text, re.MULTILINE):
            yield from [data] if data == "[DONE]" else json_fields(json.loads(data))


def metric_facts(text):
    yield from (f"{name}: {kind}" for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", text, re.MULTILINE):
        yield name
        yield from (f"{name}{{{label}}}" for label in re.findall(r'\b(?!le=)\w+="[^"]*"', labels))


def shard_facts(address):
    with grpc.insecure_channel(address) as channel:
        for version in protocols.VERSIONS:
            messages, stubs = protocols.modules(version)
            info = stubs.TextGenerationServiceStub(channel).Info(messages.InfoRequest(), timeout=120)
            for name in ("dtype", "device_type", "kernels"):
                if hasattr(info, name):
                    yield f"shard {version} Info.{name} = {getattr(info, name)}"


def openapi_facts(document):
    """Fields go by their path from the route, so that the schemas' own names may change."""

    def fields(schema, path, within=()):
        if not isinstance(schema, dict):
            return
        if (reference := schema.get("$ref")) and reference not in within:
            yield from fields(document["components"]["schemas"][reference.split("/")[-1]], path, (*within, reference))
        for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
            yield from fields(option, path, within)
        for name, field in schema.get("properties", {}).items():
            yield from fields(field, f"{path}.{name}", within)
        yield from fields(schema.get("items"), f"{path}[]", within)
        yield from fields(schema.get("additionalProperties"), f"{path}.*", within)
        if "type" in schema or not schema.keys() - {"title", "description", "default"}:
            yield f"{path}: {schema.get('type', 'any')}"
        for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
            yield f"{path}: {json.dumps(value)}"
        if schema.get("default") is not None:
            yield f"{path} defaults to {json.dumps(schema['default'])}"

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from fields(content.get("schema"), f"{route} request ")
            for status, response in operation["responses"].items():
                yield f"{route} status {status}"
                for media, content in response.get("content", {}).items():
                    kind = "error" if status != "200" else "event" if media == "text/event-stream" else "response"
                    yield from fields(content.get("schema"), f"{route} {kind} ")
