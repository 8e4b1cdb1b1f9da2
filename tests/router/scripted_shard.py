"""A shard whose requests produce what a test tells them to, when it tells them to."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tgi_proto.v3 import generate_pb2 as pb
from tgi_proto.v3 import generate_pb2_grpc as rpc


class ScriptedShard(rpc.TextGenerationServiceServicer):
    """Unlike the real one, its Decode waits for as long as nothing happens to the requests that it names."""

    def __init__(self, path):
        self.admitted = []
        self.ends_at_once = False
        self.last_requests = []
        self.batches = {}
        self.broken = False
        self.kernels = {"kernels": "triton"}
        self.instance = 1
        self.stats = {}
        self._script = {}
        self._changed = threading.Condition()
        self._server = grpc.server(ThreadPoolExecutor(16))
        rpc.add_TextGenerationServiceServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix:{path}")
        self._server.start()

    def tell(self, request_id, what, text="x", first_token=None, steps=None):
        """`what` is "token", "end", "error", "invalid", "vanish", "crash" or "restart"."""
        with self._changed:
            self._script[request_id] = what, text, first_token, steps
            self._changed.notify_all()

    def close(self):
        for request_id in self.admitted:
            self.tell(request_id, "end")
        self._server.stop(0)

    def Info(self, request, context):
        return pb.InfoResponse(
            task="generate", vocab_size=576, device_type="cpu", instance=self.instance, **self.kernels
        )

    def Warmup(self, request, context):
        return pb.WarmupResponse(max_input_tokens=99, max_total_tokens=100)

    def Health(self, request, context):
        if self.broken:
            context.abort(grpc.StatusCode.INTERNAL, "broken")
        return pb.HealthResponse()

    def Stats(self, request, context):
        return pb.StatsResponse(instance=self.instance, **self.stats)

    def ClearCache(self, request, context):
        self.batches.pop(request.id, None)
        return pb.ClearCacheResponse()

    def FilterBatch(self, request, context):
        return pb.FilterBatchResponse(batch=self._keep(request.batch_id, request.request_ids))

    def Prefill(self, request, context):
        ids = [one.id for one in request.batch.requests]
        self.admitted += ids
        self.last_requests = request.batch.requests
        for key in ids if self.ends_at_once else ():
            self.tell(key, "end")
        return pb.PrefillResponse(batch=self._keep(request.batch.id, ids))

    def Decode(self, request, context):
        ids = [key for batch in request.batches for key in self.batches[batch.id]]
        with self._changed:
            self._changed.wait_for(lambda: self._script.keys() & ids)
            steps = {key: self._script.pop(key) for key in ids if key in self._script}
        response = pb.DecodeResponse()
        for key, (what, text, first_token, timed) in steps.items():
            response.steps.MergeFrom(pb.Steps(**timed or {}))
            if what == "crash":
                context.abort(grpc.StatusCode.INTERNAL, text)
            if what == "restart":
                self.instance += 1
                context.abort(grpc.StatusCode.UNAVAILABLE, text)
            if what != "token":
                ids.remove(key)
            if what in ("error", "invalid"):
                response.generations.add(request_id=key, error=pb.RequestError(message=text, invalid=what == "invalid"))
            elif what != "vanish":
                tokens = pb.Tokens(ids=[1], logprobs=[0], texts=[text], is_special=[False])
                end = pb.GeneratedText(text=text, generated_tokens=len(text)) if what == "end" else None
                response.generations.add(request_id=key, tokens=tokens, generated_text=end, first_token=first_token)
        for batch in request.batches:
            del self.batches[batch.id]
        if ids:
            response.batch.CopyFrom(self._keep(request.batches[0].id, ids))
        return response

    def Follow(self, request, context):
        yield self.Decode(request, context)

    def _keep(self, batch_id, ids):
        self.batches[batch_id] = list(ids)
        return pb.CachedBatch(id=batch_id, request_ids=ids, size=len(ids))
