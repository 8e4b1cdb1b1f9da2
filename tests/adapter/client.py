"""A router's side of the shard protocol, through the stubs of one package."""

import importlib
from collections import defaultdict

import grpc


class Router:
    def __init__(self, socket, version):
        self.version = version
        self.pb = importlib.import_module(f"tgi_proto.v{version}.generate_pb2")
        stubs = importlib.import_module(f"tgi_proto.v{version}.generate_pb2_grpc")
        # With gRPC's default limit of 4 MiB on answers, as TGI's routers have.
        self._stub = stubs.TextGenerationServiceStub(grpc.insecure_channel(f"unix://{socket}"))
        self.generations = defaultdict(list)

    def call(self, method, **fields):
        return self.receive(getattr(self._stub, method)(getattr(self.pb, f"{method}Request")(**fields), timeout=60))

    def follow(self, **fields):
        return self._stub.Follow(self.pb.FollowRequest(**fields), timeout=60)

    def receive(self, response):
        for generation in getattr(response, "generations", ()):
            assert not self.finish(generation.request_id), "a generation after the last one panics the router"
            self.generations[generation.request_id].append(generation)
        return response

    def start(self, **warmup):
        """The opening calls of the package's newest release."""
        self.call("ClearCache")
        self.generations.clear()
        sample = self.request(0, "_test " * 8, 2, truncate=8)
        return self.call("Warmup", batch={"requests": [sample, sample]}, **warmup)

    def request(self, number, text, max_new_tokens, parameters=(), stopping=(), **fields):
        neutral = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}
        defaults = {"truncate": 1000} | ({"add_special_tokens": True} if self.version == 3 else {})
        return self.pb.Request(
            id=number,
            inputs=text,
            parameters=neutral | dict(parameters),
            stopping_parameters={"max_new_tokens": max_new_tokens, **dict(stopping)},
            **defaults | fields,
        )

    def prefill(self, batch_id, *requests, **fields):
        return self.call("Prefill", batch={"id": batch_id, "requests": requests, "size": len(requests)}, **fields)

    def decode_to_end(self, *responses):
        batches = [response.batch for response in responses if response.HasField("batch")]
        while batches:
            response = self.call("Decode", batches=batches)
            batches = [response.batch] if response.HasField("batch") else []
            assert not any(self.finish(number) for number in response.batch.request_ids)
            assert response.batch.size == len(response.batch.request_ids)

    def generate(self, *requests):
        self.decode_to_end(self.prefill(0, *requests))

    def ids(self, number):
        if self.version == 1:
            return [generation.token_id for generation in self.generations[number]]
        return [token for generation in self.generations[number] for token in generation.tokens.ids]

    def finish(self, number):
        last = self.generations[number][-1:]
        return last[0].generated_text if last and last[0].HasField("generated_text") else None
