"""Serve a random checkpoint of Baichuan-13B's whole shape, 26 GB, in int8 on two shards. Then delete it."""

import argparse
import shutil
import tempfile
from pathlib import Path

import psutil

from benchmarks.load import run_workload
from benchmarks.memory import layers_that_fit, write_wide_baichuan
from benchmarks.rounds import table
from benchmarks.servers import lightshard
from benchmarks.workloads import Prompts, Workload
from tgi_backends.planning.memory import readable_size

_SPARE_DISK = 2 << 30
_WARM_UP = Workload("warm-up", clients=1, requests=1, own_prompt=2, new_tokens=2)
_WORKLOADS = (
    Workload("one request", clients=1, requests=1, own_prompt=2, new_tokens=32),
    Workload("8 requests together", clients=8, requests=8, own_prompt=2, new_tokens=16),
    Workload("a prompt of 128 tokens", clients=1, requests=1, own_prompt=128, new_tokens=1),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=40, help="fewer are written if the disk is short")
    parser.add_argument("--mode", default="triton_int8weight")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        layers = min(arguments.layers, layers_that_fit(shutil.disk_usage(scratch).free - _SPARE_DISK))
        if layers < 1:
            raise SystemExit(f"{scratch} has no room for a layer. Set TMPDIR to a folder on a larger disk.")
        model = Path(scratch) / "model"
        rows = [
            ["Checkpoint", f"{layers} layers, {readable_size(write_wide_baichuan(model, '.safetensors', layers))}"],
            ["This machine's memory", readable_size(psutil.virtual_memory().total)],
        ]
        with lightshard(model, "--num-shard", "2", "--mode", arguments.mode) as server:
            prompts = Prompts(model)
            _, *runs = (run_workload(server.url, one, prompts.of(one)) for one in (_WARM_UP, *_WORKLOADS))
            rows.append(["Start-up", f"{server.start_seconds:.0f} s"])
            rows.append(["Peak memory of all processes", readable_size(server.peak_bytes())])
            rows += [[f"Tokens a second, {run.workload.name}", f"{run.rate:.2f}"] for run in runs]
    print(table([f"`--num-shard 2 --mode {arguments.mode}`", "Result"], rows))


if __name__ == "__main__":
    main()
