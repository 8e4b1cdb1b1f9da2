"""Time each C++ kernel beside PyTorch in float32, on the same threads and by default on SmolLM2-360M's shapes."""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.rounds import table
from tgi_backends.checkpoints.sources.stored import BLOCKS
from tgi_backends.ops.cpu import CpuOps, available_levels
from tgi_backends.ops.interface import Heads, SamplingTensors, Scores, Step, WeightRows
from tgi_backends.ops.reference import ReferenceOps

_ROUNDS = 5
# A model reads each weight once in a step, so the matrices of one timing must not fit in the processor's caches.
_WEIGHTS_PER_TIMING = 128 << 20
_FORMATS = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "Q8_0": None,
    "Q5_0": None,
    "Q4_K": None,
    "Q6_K": None,
}
_HEADS = Heads(query=15, kv=5, size=64, group=3)
_VOCABULARY = 49152


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    peer: Callable[[], object]
    repeats: int = 1


def matmuls(name: str, level: str, outputs: int, inputs: int) -> Iterator[Case]:
    dtype, (block_weights, block_bytes) = _FORMATS[name], BLOCKS[name]
    if inputs % block_weights:
        return
    ops, dense = CpuOps(dtype or torch.float16, level=level), torch.randn(outputs, inputs)
    # As float16 factors, these bytes are ordinary numbers.
    source = dense if dtype else torch.randint(16, 48, (outputs, inputs // block_weights * block_bytes)).byte()
    weight = WeightRows(outputs, inputs, lambda start, stop: source[start:stop], None if dtype else name)
    copies = max(_WEIGHTS_PER_TIMING // dense.numel(), 1)
    packed, plain = [ops.pack([weight]) for _ in range(copies)], [dense.clone() for _ in range(copies)]

    def case(rows: int, count: int) -> Case:
        x, out = torch.randn(rows, inputs), torch.empty(rows, outputs)

        def ours() -> None:
            for matrix in packed[:count]:
                ops.linear(x, matrix, out)

        def peer() -> None:
            for matrix in plain[:count]:
                torch.mm(x, matrix.T, out=out)

        return Case(f"{name} matmul, {rows} x {inputs} x {outputs}", ops.capture(ours), peer, count)

    yield from (case(1, copies), case(16, copies), case(512, max(copies // 16, 1)))


def attention(ops: CpuOps, sequences: int, rows: int, length: int) -> Case:
    heads, slots = _HEADS, torch.arange(sequences * length, dtype=torch.int32)
    cache, numbers = ops.allocate_cache(len(slots), heads), slots[: sequences + 1]
    cache.data.normal_()
    qkv = torch.randn(sequences * rows, (heads.query + 2 * heads.kv) * heads.size)
    out, lengths = torch.empty(len(qkv), heads.query * heads.size), torch.full([sequences], length, dtype=torch.int32)
    step = Step(slots, slots, numbers * rows, lengths, numbers, slots.view(sequences, -1), slots, 0, rows)
    queries = torch.randn(sequences, heads.query, rows, heads.size)
    keys, values = torch.randn(2, sequences, heads.kv, length, heads.size)
    return Case(
        f"attention, {sequences} x {rows} tokens over {length}",
        ops.capture(lambda: ops.attend(qkv, step, cache, heads, Scores(heads.size**-0.5), out)),
        lambda: functional.scaled_dot_product_attention(queries, keys, values, is_causal=rows > 1, enable_gqa=True),
    )


def sampling(ops: CpuOps, name: str, temperature: float, top_p: float) -> Case:
    rows, reference = 16, ReferenceOps(ops.device, torch.float32)
    original, logits = 3 * torch.randn(rows, _VOCABULARY), torch.empty(rows, _VOCABULARY)
    settings = torch.tensor([[temperature, 0, top_p, 1, 0]] * rows, dtype=torch.float32)
    how = SamplingTensors(settings, torch.arange(2 * rows, dtype=torch.int32).view(rows, 2), temperature > 0)
    token_ids, logprobs = torch.empty(rows, dtype=torch.int32), torch.empty(rows)
    order = torch.arange(rows, dtype=torch.int32)

    def forward(ops: CpuOps | ReferenceOps) -> None:
        ops.take_rows(original, order, logits)  # sampling overwrites them
        ops.sample(logits, how, token_ids, logprobs)

    return Case(
        f"{name} sampling, {rows} x {_VOCABULARY}", ops.capture(lambda: forward(ops)), lambda: forward(reference)
    )


def measure(case: Case) -> list[str]:
    """The best of a few alternating rounds."""
    best = [float("inf")] * 2
    for _ in range(_ROUNDS):
        for index, call in enumerate([case.ours, case.peer]):
            time.sleep(0.03)  # until the other side's threads have stopped spinning
            for _ in range(2):
                start = time.perf_counter()
                call()
                best[index] = min(best[index], (time.perf_counter() - start) / case.repeats)
    return [case.name, f"{best[0] * 1e6:.0f}", f"{best[1] * 1e6:.0f}", f"{best[1] / best[0]:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--level", choices=available_levels(), default=available_levels()[0])
    parser.add_argument("--format", choices=_FORMATS, action="append", help="of the weights; by default all")
    parser.add_argument("--matrix", type=int, nargs=2, default=(960, 2560), metavar=("OUTPUTS", "INPUTS"))
    arguments = parser.parse_args()
    ops = CpuOps(torch.float16, level=arguments.level)
    torch.set_num_threads(ops.threads)
    formats = arguments.format or _FORMATS
    rows = [measure(case) for name in formats for case in matmuls(name, arguments.level, *arguments.matrix)]
    rows += [measure(attention(ops, *shape)) for shape in [(16, 1, 160), (1, 1, 4096), (1, 1024, 1024)]]
    rows += [measure(sampling(ops, *how)) for how in [("greedy", 0, 1), ("sampled", 1, 1), ("top-p", 1, 0.9)]]
    print(f"{ops.name}, PyTorch {torch.__version__}\n")
    print(table(["Kernel", "Ours, µs", "PyTorch, µs", "Speed-up"], rows))


if __name__ == "__main__":
    main()
