"""Sharded engines in a few lasting processes, since starting a process costs far more than a tiny model does."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch.distributed as dist

from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.server import free_port
from tgi_backends.engine.rank import load_rank

_SHARED = {"data_type": "float32", "max_total_token_num": 1024, "max_seq_length": None, "device": "cpu"}


def answers(model, prompts, count, adapter_id=None, **kvargs):
    """Each prompt's greedy tokens and their logprobs, from one rank in this process."""
    with running_engine(model, **(_SHARED | kvargs)) as engine:
        outputs = generate(engine, *(request(prompt, count, adapter_id=adapter_id) for prompt in prompts))
    return [(ids(output), logprobs(output)) for output in outputs]


def _run_rank(model, prompts, count, adapter_id, kvargs):
    cores = os.sched_getaffinity(0)
    try:
        if kvargs["tp_rank"] == 0:
            return answers(model, prompts, count, adapter_id, **kvargs)
        return load_rank({"weight_dir": str(model), **_SHARED, **kvargs}).follow()
    finally:
        os.sched_setaffinity(0, cores)
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def rank_processes(most):
    """Gives a function like `answers` that also takes a `world_size`."""
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(most)]

    def sharded_answers(model, prompts, count, world_size, adapter_id=None, **kvargs):
        kvargs |= {"world_size": world_size, "master_addr": "127.0.0.1", "master_port": free_port()}
        ranks = [
            process.submit(_run_rank, model, prompts, count, adapter_id, kvargs | {"tp_rank": rank})
            for rank, process in enumerate(processes[:world_size])
        ]
        first, *_ = (rank.result(timeout=240) for rank in ranks)
        return first

    try:
        yield sharded_answers
    finally:
        for child in multiprocessing.active_children():  # a rank may still wait for one that failed
            child.kill()
        for process in processes:
            process.shutdown()
