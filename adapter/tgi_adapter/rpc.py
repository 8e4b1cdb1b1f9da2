"""The gRPC server that puts the service on a Unix socket, as TGI's `generate.v1`, `v2` and `v3`."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from loguru import logger

from tgi_adapter.service import ShardError, ShardService
from tgi_adapter.sockets import owner_only
from tgi_backends.engine.requests import EngineStopped, RequestError
from tgi_proto.v1 import generate_pb2 as v1
from tgi_proto.v2 import generate_pb2 as v2
from tgi_proto.v3 import generate_pb2 as v3

if TYPE_CHECKING:
    from tgi_backends.engine.engine import Engine

# Threads start only on demand. Each open call holds one, so waiting embeddings must not use them all up.
_MAX_CALLS = 256
_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))


def start_server(engine: "Engine", path: Path) -> grpc.Server:
    url = f"unix://{path}"
    service = ShardService(engine, url)
    server = grpc.server(ThreadPoolExecutor(_MAX_CALLS, "grpc"), options=_OPTIONS)
    for version, stubs in enumerate((v1, v2, v3), start=1):
        descriptor = stubs.DESCRIPTOR.services_by_name["TextGenerationService"]
        handlers = {method.name: _handler(service, method, version) for method in descriptor.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(descriptor.full_name, handlers)])
    with owner_only():
        server.add_insecure_port(url)
    server.start()
    return server


def _handler(service: ShardService, method: MethodDescriptor, version: int) -> grpc.RpcMethodHandler:
    answer = getattr(service, method.name)
    read = getattr(v3, method.input_type.name).FromString

    def once(request: Any, context: grpc.ServicerContext) -> bytes:
        with _errors_as_status(method.name, context):
            return answer(request, version).SerializeToString()
        return b""

    def repeatedly(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        with _errors_as_status(method.name, context):
            for response in answer(request, version):
                yield response.SerializeToString()

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(repeatedly, request_deserializer=read)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(repeatedly, request_deserializer=read)
    return grpc.unary_unary_rpc_method_handler(once, request_deserializer=read)


@contextmanager
def _errors_as_status(name: str, context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
        return
    except RequestError as error:
        code, message = grpc.StatusCode.INVALID_ARGUMENT, str(error)
    except EngineStopped as error:  # as if the process had gone, which it is about to
        code, message = grpc.StatusCode.UNAVAILABLE, str(error)
    except ShardError as error:
        code, message = grpc.StatusCode.INTERNAL, str(error)
    except Exception as error:
        logger.exception("{} failed", name)
        code, message = grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"
    context.set_code(code)
    context.set_details(message[:1000])  # it travels in a header, and may quote a long grammar
