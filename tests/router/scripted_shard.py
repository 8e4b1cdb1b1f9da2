"""A shard whose requests produce what a test tells them to, when it tells them to."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tgi_proto.v3 import generate_pb2 as pb
from tgi_proto.v3 import generate_pb2_grpc as rpc


class ScriptedShard(rpc.TextGenerationServiceServicer):
    def __init__(self, path):
        self.admitted = []
        self.ends_at_once = False
        self.last_requests = []
        self.running = {}  # by id, the script of its call
        self.broken = False
        self.kernels = {"kernels": "triton"}
        self.instance = 1
        self.stats = {}
        self._server = grpc.server(ThreadPoolExecutor(16), options=[("grpc.max_receive_message_length", -1)])
        rpc.add_TextGenerationServiceServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix:{path}")
        self._server.start()

    def tell(self, request_id, what, text="x", first_token=None, steps=None):
        """`what` is "token", "end", "error" or "invalid", or for the whole call "crash" or "restart"."""
        script = self.running[request_id] if what == "token" else self.running.pop(request_id)
        script.put((request_id, what, text, first_token or {}, steps))

    def close(self):
        self._server.stop(0)

    def Info(self, request, context):
        return pb.InfoResponse(
            task="generate",
            vocab_size=576,
            device_type="cpu",
            instance=self.instance,
            loads_adapters=True,
            **self.kernels,
        )

    def Warmup(self, request, context):
        return pb.WarmupResponse(max_input_tokens=99, max_total_tokens=100, max_supported_total_tokens=150)

    def Health(self, request, context):
        if self.broken:
            context.abort(grpc.StatusCode.INTERNAL, "broken")
        return pb.HealthResponse()

    def Stats(self, request, context):
        return pb.StatsResponse(instance=self.instance, **self.stats)

    def ClearCache(self, request, context):
        return pb.ClearCacheResponse()

    def LoadAdapter(self, request, context):
        return pb.LoadAdapterResponse(path=request.path)

    def UnloadAdapter(self, request, context):
        return pb.UnloadAdapterResponse()

    def NameAdapters(self, request, context):
        return pb.NameAdaptersResponse()

    def Generate(self, commands, context):
        script, begun = queue.SimpleQueue(), set()
        threading.Thread(target=self._obey, args=(commands, script), daemon=True).start()
        for key, what, text, first_token, steps in iter(script.get, None):
            if what in ("crash", "restart"):
                self.instance += what == "restart"
                context.abort(grpc.StatusCode.INTERNAL if what == "crash" else grpc.StatusCode.UNAVAILABLE, text)
            if what in ("error", "invalid"):
                error = pb.RequestError(message=text, invalid=what == "invalid")
                yield pb.Outputs(request_ids=[key], token_counts=[0], details=[{"request_id": key, "error": error}])
                continue
            tokens = pb.Tokens(ids=[1], logprobs=[0], texts=[text], is_special=[False])
            end = pb.GeneratedText(text=text, generated_tokens=len(text)) if what == "end" else None
            details = pb.Generation(
                request_id=key, generated_text=end, first_token=None if key in begun else first_token
            )
            begun.add(key)
            yield pb.Outputs(request_ids=[key], token_counts=[1], tokens=tokens, details=[details], steps=steps)

    def _obey(self, commands, script):
        with contextlib.suppress(grpc.RpcError):
            for message in commands:
                for key in message.cancel:
                    self.running.pop(key, None)
                ids = [one.id for one in message.add]
                self.running.update(dict.fromkeys(ids, script))
                self.last_requests = message.add or self.last_requests
                self.admitted += ids
                for key in ids if self.ends_at_once else ():
                    self.tell(key, "end")
        script.put(None)
