"""Clients that each ask about a new picture over HTTP, beside transformers' batched `generate` with no server."""

import argparse
import time
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.load import Run
from benchmarks.pictures import picture, with_longest_edge
from benchmarks.rounds import alternate, table
from benchmarks.servers import Server, lightshard
from benchmarks.workloads import Workload
from tgi_backends.hub.locate import locate_model
from tgi_backends.ops.cpu import default_threads

_QUESTION = {"type": "text", "text": "Describe this picture."}
_PEER_DTYPES = ("bfloat16", "float32")


def _served(server: Server, pictures: Iterator[bytes], workload: Workload) -> Run:
    def ask(file: bytes) -> dict[str, int]:
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(file).decode()}"}}
        body = {"messages": [{"role": "user", "content": [image, _QUESTION]}], "max_tokens": workload.new_tokens}
        response = client.post("/v1/chat/completions", json=body | {"temperature": 0, "ignore_eos": True})
        return response.raise_for_status().json()["usage"]

    files = list(islice(pictures, workload.clients))
    with (
        httpx.Client(base_url=server.url, trust_env=False, timeout=3600) as client,
        ThreadPoolExecutor(len(files)) as pool,
    ):
        started = time.perf_counter()
        usages = list(pool.map(ask, files))
        seconds = time.perf_counter() - started
    prompt_tokens, generated = (sum(one[key] for one in usages) for key in ("prompt_tokens", "completion_tokens"))
    return Run(workload, seconds, prompt_tokens, generated)


def _batched(model: Any, processor: Any, pictures: Iterator[bytes], workload: Workload) -> Run:
    files, tokens = list(islice(pictures, workload.clients)), workload.new_tokens
    started = time.perf_counter()
    chats = [[{"role": "user", "content": [{"type": "image", "image": _open(file)}, _QUESTION]}] for file in files]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chats, **options).to(model.dtype)
    output = model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    prompt_tokens = inputs["input_ids"].numel()
    return Run(workload, time.perf_counter() - started, prompt_tokens, output.numel() - prompt_tokens)


def _open(file: bytes) -> Image.Image:
    return Image.open(BytesIO(file))


def compare(model: Path, workload: Workload, dtypes: list[str], rounds: int) -> str:
    torch.set_num_threads(default_threads())
    pictures = (picture(seed, (640, 480)) for seed in count())  # none comes twice, so no cache helps
    processor = AutoProcessor.from_pretrained(model)
    peers = [AutoModelForImageTextToText.from_pretrained(model, dtype=dtype) for dtype in dtypes]
    with lightshard(model) as server:
        contenders = [
            partial(_served, server, pictures),
            *(partial(_batched, one, processor, pictures) for one in peers),
        ]
        for contender in contenders:
            contender(Workload("warm-up", clients=1, requests=1, own_prompt=0, new_tokens=2))
        ours, *theirs = alternate([partial(contender, workload) for contender in contenders], rounds)
    rows = [
        [name, run.prompt_tokens, run.generated_tokens, f"{run.seconds:.1f}", f"{ours.rate / run.rate:.2f}x"]
        for name, run in zip(["Lightshard", *(f"transformers, {one}" for one in dtypes)], [ours, *theirs], strict=True)
    ]
    return table(["", "Prompt tokens", "New tokens", "Seconds", "Lightshard's throughput"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--longest-edge", type=int, help="scale pictures to this size, for an Idefics 3 model")
    parser.add_argument("--peer-dtype", action="append", choices=_PEER_DTYPES)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = locate_model(arguments.model, report=print)
    workload = Workload("pictures", arguments.clients, arguments.clients, 0, new_tokens=arguments.new_tokens)
    with TemporaryDirectory() as folder:
        if arguments.longest_edge:
            model = with_longest_edge(model, Path(folder), arguments.longest_edge)
        print(compare(model, workload, arguments.peer_dtype or list(_PEER_DTYPES), arguments.rounds))


if __name__ == "__main__":
    main()
