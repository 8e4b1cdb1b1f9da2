"""Memory: a rank's peak while it loads, and the KV slots that Activation Beacon saves."""

import json
import math
import shutil
import tempfile
from pathlib import Path

import torch
from loguru import logger
from safetensors.torch import save_file

from benchmarks.load import run_workload
from benchmarks.rounds import table
from benchmarks.servers import lightshard, peak_resident_bytes
from benchmarks.workloads import WARM_UP, Prompts
from tgi_backends.engine.admission import sequence_for_request
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.requests import Request
from tgi_backends.engine.scheduler import Budget, Scheduler
from tgi_backends.models import TpPartModel
from tgi_backends.options.sampling import SamplingParams

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
_HIDDEN, _MLP, _HEADS, _VOCABULARY, _LAYERS = 5120, 13696, 40, 64000, 4
_SHARDS = 2
_LAYER_SHAPES: dict[str, tuple[int, ...]] = {
    "input_layernorm": (_HIDDEN,),
    "post_attention_layernorm": (_HIDDEN,),
    "self_attn.W_pack": (3 * _HIDDEN, _HIDDEN),
    "self_attn.o_proj": (_HIDDEN, _HIDDEN),
    "mlp.gate_proj": (_MLP, _HIDDEN),
    "mlp.up_proj": (_MLP, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _MLP),
}
_END_SHAPES: dict[str, tuple[int, ...]] = {
    "model.embed_tokens": (_VOCABULARY, _HIDDEN),
    "lm_head": (_VOCABULARY, _HIDDEN),
    "model.norm": (_HIDDEN,),
}


def write_wide_baichuan(folder: Path, suffix: str, layers: int = _LAYERS) -> int:
    """Baichuan-13B's widths with random weights, a file for each layer. Returns their bytes."""
    shutil.copytree(FIXTURES / "baichuan-13b", folder, ignore=shutil.ignore_patterns("pytorch_model*"))
    config = json.loads((folder / "config.json").read_text())
    config.update(hidden_size=_HIDDEN, intermediate_size=_MLP, num_attention_heads=_HEADS)
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": _VOCABULARY, "num_hidden_layers": layers}))
    noise = (0.02 * torch.randn(_VOCABULARY, _MLP // 64)).half()  # tiled, since drawing every weight takes a minute

    def draw(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return {
            f"{name}.weight": noise[: shape[0]].repeat(1, -(-shape[1] // noise.shape[1]))[:, : shape[1]].contiguous()
            if len(shape) == 2
            else torch.ones(shape, dtype=torch.float16)
            for name, shape in shapes.items()
        }

    layer = draw(_LAYER_SHAPES)
    parts = [{f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()} for index in range(layers)]
    parts.append(draw(_END_SHAPES))
    stem, save = ("pytorch_model", torch.save) if suffix == ".bin" else ("model", save_file)
    for number, tensors in enumerate(parts, 1):
        save(tensors, folder / f"{stem}-{number:05}-of-{len(parts):05}{suffix}")
    return sum(tensor.nbytes for tensors in parts for tensor in tensors.values())


def layers_that_fit(free_bytes: int) -> int:
    layer, ends = (2 * sum(map(math.prod, shapes.values())) for shapes in (_LAYER_SHAPES, _END_SHAPES))
    return (free_bytes - ends) // layer


def rank_peaks(model: Path) -> list[int]:
    """Each rank's peak resident memory after loading and one request."""
    with lightshard(model, "--num-shard", str(_SHARDS), "--max-batch-total-tokens", "4096") as server:
        run_workload(server.url, WARM_UP, Prompts(model).of(WARM_UP))
        ranks = [process for process in server.processes() if "serve" in process.cmdline()]
        return [peak_resident_bytes(rank.pid) for rank in sorted(ranks, key=lambda rank: rank.environ()["RANK"])]


def loading() -> str:
    idle = rank_peaks(FIXTURES / "baichuan-13b")
    rows = []
    for suffix in (".safetensors", ".bin"):
        with tempfile.TemporaryDirectory() as scratch:
            share = write_wide_baichuan(Path(scratch) / "model", suffix) // _SHARDS
            for rank, peak in enumerate(rank_peaks(Path(scratch) / "model")):
                ratio = f"{(peak - idle[rank]) / share:.2f}x"
                rows.append([f"`{suffix}`", rank, share >> 20, idle[rank] >> 20, peak >> 20, ratio])
    return table(["File", "Rank", "Share, MiB", "Idle process", "Peak", "(Peak - idle) / share"], rows)


def beacon() -> str:
    """Runs prompts through the scheduler and the model step by step, and reads the pool's count."""
    model = TpPartModel({"weight_dir": FIXTURES / "beacon-llama", "max_seq_length": 2048})
    capacity, positions, rows = model.runner.capacity, model.config.max_positions, []
    for length in (positions // 8, *(positions * times for times in (1, 2, 4, 10))):
        pool = SlotPool(capacity.slots, shares_prefixes=False)
        scheduler = Scheduler(pool, Budget(capacity.step_tokens, 1, 1), Pacer(model.spec, 1, [1]))
        sequence = sequence_for_request(
            model,
            Request(0, tuple(range(3, 13)) * (length // 10) + (3,) * (length % 10), SamplingParams(max_new_tokens=1)),
        )
        scheduler.add(sequence)
        peak = 0
        while not sequence.in_flight:
            model.runner.run(scheduler.schedule()[0])
            peak = max(peak, pool.size - pool.available)
        rows.append(
            [length, f"{length / positions:g}x", model.config.beacon and model.config.beacon.ratio(length), peak]
        )
    return table(["Prompt tokens", "Of the base model's positions", "Ratio", "Most slots in use"], rows)


if __name__ == "__main__":
    logger.remove()
    print(f"{loading()}\n{beacon()}")
