"""The router's life: bind, load the tokenizer, wait for the shard, serve, drain."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from functools import partial
from pathlib import Path

from tgi_backends.common.heap import trim_heap
from tgi_backends.hub import identity
from tgi_backends.options.schema import Options
from tgi_backends.text.chat import load_chat
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_router.app import create_app
from tgi_router.backend.shard import Stub, open_channel, warm_up
from tgi_router.http.connections import limit_connections
from tgi_router.http.server import bind, serve_http
from tgi_router.service import Service
from tgi_router.telemetry.request_log import RequestLog
from tgi_router.telemetry.tracing import Tracing


async def serve(settings: Options) -> None:
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(settings))
        tracing = Tracing(settings.otlp_endpoint, settings.otlp_service_name) if settings.otlp_endpoint else None
        if tracing:
            stack.callback(tracing.close)
        path = Path(settings.tokenizer_name)
        config_path = Path(settings.tokenizer_config_path) if settings.tokenizer_config_path else None
        tokenizer = load_tokenizer(path, config_path=config_path)
        read_chat = partial(
            load_chat, path, tokenizer, config_path=config_path, parse_control_tokens=settings.parse_control_tokens
        )
        chat = read_chat()  # now, so that a broken template is reported before the model has loaded
        identity.require_unchanged(identity.from_environment(os.environ))
        channel = await stack.enter_async_context(open_channel(settings))
        model = await warm_up(Stub(channel), settings)
        if model.vision:
            chat = read_chat(vision=model.vision)
            identity.require_unchanged(identity.from_environment(os.environ))
        service = Service(settings, model, channel, tokenizer, chat, tracing)
        # The launcher sends this signal when it stops restarting the shards.
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, service.outages.give_up)
        app = RequestLog(limit_connections(create_app(service)))  # outermost, so that every answer gets an id
        sys.setswitchinterval(0.001)  # a thread with a long prompt must hand the GIL back between others' tokens
        gc.freeze()  # or each full collection walks every imported module, and streams stutter
        trim_heap()  # of what reading the tokenizer has left
        await serve_http(app, listener, settings)
