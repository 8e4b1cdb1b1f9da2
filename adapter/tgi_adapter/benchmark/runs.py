"""Timed batches. The shard's other clients are left alone, though they slow these down."""

import random
import time
from pathlib import Path
from typing import NamedTuple

import grpc

from tgi_proto.v3 import generate_pb2 as pb
from tgi_proto.v3.generate_pb2_grpc import TextGenerationServiceStub


class BenchmarkError(Exception):
    """The message names the cause and the remedy."""


class Run(NamedTuple):
    prompt_tokens: int  # of each request
    new_tokens: int
    prefill_seconds: float
    decode_seconds: float


class Shard:
    def __init__(self, channel: grpc.Channel, socket: Path, template: pb.Request) -> None:
        self._stub = TextGenerationServiceStub(channel)
        self._template = template
        self._batch_id = random.randrange(2**62, 2**63)  # a router counts its own from 0
        try:
            self._vocabulary = range(self._stub.Info(pb.InfoRequest(), timeout=10).vocab_size)
        except grpc.RpcError:
            raise BenchmarkError(
                f"No shard answers at {socket}. Run this as the server's user, and leave out -m "
                "(--master-shard-uds-path) to have the server's socket found."
            ) from None
        if not self._vocabulary:
            raise BenchmarkError(f"{socket} is not a Lightshard shard. Check --master-shard-uds-path.")

    def run(self, batch_size: int, prompt_tokens: int, new_tokens: int) -> Run:
        """The engine decodes some prompts while it reads others, so the two phases are sent apart.

        Random prompts miss the prefix cache the first time. The second time they hit it, and all decode together.
        """
        prompts = [random.choices(self._vocabulary, k=prompt_tokens) for _ in range(batch_size)]
        prefill, _ = self._generate(prompts, 1)
        total, firsts = self._generate(prompts, 1 + new_tokens)
        if batch_size > 1 and any(first.cached_tokens < prompt_tokens - 1 for first in firsts):
            raise BenchmarkError(
                f"Decode cannot be timed apart from prefill at batch size {batch_size}, since the prompts did not stay "
                "in the prefix cache. Serve with PREFIX_CACHING on, or lower --batch-size or --sequence-length."
            )
        starts = [first.queue_seconds + first.prefill_seconds for first in firsts]
        return Run(prompt_tokens, new_tokens, prefill, decode_seconds(starts, total, new_tokens))

    def _generate(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, list[pb.FirstToken]]:
        """The seconds until all have their last token, and the shard's account of each one's first."""
        batch = pb.Batch(id=self._batch_id, size=len(prompts))
        stopping = pb.StoppingCriteriaParameters(max_new_tokens=new_tokens, ignore_eos_token=True)
        for number, prompt in enumerate(prompts):
            batch.requests.add(id=number, input_ids=prompt, stopping_parameters=stopping).MergeFrom(self._template)
        started = time.perf_counter()
        try:
            answers = [self._stub.Prefill(pb.PrefillRequest(batch=batch))]
            while answers[-1].HasField("batch"):
                answers += self._stub.Follow(pb.FollowRequest(batches=[answers[-1].batch], only_ends=True))
            seconds = time.perf_counter() - started
        finally:
            self._stub.ClearCache(pb.ClearCacheRequest(id=self._batch_id))
        generations = [generation for answer in answers for generation in answer.generations]
        for generation in generations:
            if generation.HasField("error"):
                raise BenchmarkError(f"The shard refused a request: {generation.error.message}")
        if sum(len(generation.tokens.ids) for generation in generations) < len(prompts) * new_tokens:
            raise BenchmarkError("The server ended the sequences early. Lower --sequence-length or --decode-length.")
        return seconds, [generation.first_token for generation in generations if generation.HasField("first_token")]


def decode_seconds(starts: list[float], end: float, steps: int) -> float:
    """The time in which a batch decoded, from when each sequence had its first token.

    It runs from the last start if they are at most a step apart. A batch that is more than the engine runs at once
    takes turns, so there it runs from the first start, less the share of the others' first tokens.
    """
    return max(end - max(starts), (end - min(starts)) * steps / (steps + 1))
