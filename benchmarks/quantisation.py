"""What each way of quantising at load costs and gains, beside the 16-bit weights.

Speed is one request's over HTTP. The KL divergence is from transformers in float32, on the text of the licence.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
from loguru import logger
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.accuracy import mean_divergence
from benchmarks.load import Run, run_workload
from benchmarks.rounds import alternate, table
from benchmarks.servers import Server, lightshard
from benchmarks.serving import DEFAULT_MODEL
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts
from tgi_backends.hub.locate import locate_model
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model
from tgi_backends.text.tokenizer import load_tokenizer

_FLAGS = ("eetq", "bitsandbytes-nf4", "fp8")  # every other name gives what one of these does
_SINGLE = replace(WORKLOADS["single"], requests=1)
_TEXT = Path(__file__).parents[1] / "LICENSE"


@torch.inference_mode()
def reference_logprobs(model: Path, tokens: Tensor) -> Tensor:
    torch.set_num_threads(len(psutil.Process().cpu_affinity()))
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(tokens[None]).logits[0].log_softmax(-1)


def our_logprobs(model: Path, flag: str | None, tokens: Tensor) -> Tensor:
    count, first = len(tokens), torch.tensor([0])
    kvargs = {"weight_dir": model, "quantize": flag, "max_total_token_num": count, "return_all_prompt_logprobs": True}
    logits = TpPartModel(kvargs).forward(1, count, count, tokens, first, first, torch.tensor([count]))
    return logits.log_softmax(-1).cpu()


def measure_serving(model: Path, rounds: int) -> dict[str | None, list[str]]:
    prompts = Prompts(model)
    cells: dict[str | None, list[str]] = {}

    def run(server: Server) -> Run:
        return run_workload(server.url, _SINGLE, prompts.of(_SINGLE))

    def after_warm_up(server: Server) -> list[str]:
        run_workload(server.url, WARM_UP, prompts.of(WARM_UP))
        return [str(server.peak_bytes() >> 20), f"{server.start_seconds:.1f}"]

    with lightshard(model) as plain:
        cells[None] = [*after_warm_up(plain), ""]
        for flag in _FLAGS:
            with lightshard(model, "--quantize", flag) as server:
                cells[flag] = after_warm_up(server)
                ours, baseline = (one.rate for one in alternate([partial(run, server), partial(run, plain)], rounds))
            cells[flag].append(f"**{ours / baseline:.2f}x** ({ours:.1f} and {baseline:.1f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=512, help="over how many the divergence is averaged")
    arguments = parser.parse_args()
    logger.remove()
    model = locate_model(arguments.model, report=print)
    serving = measure_serving(model, arguments.rounds)
    tokens = torch.tensor(load_tokenizer(model).encode(" ".join(_TEXT.read_text().split()))[: arguments.tokens])
    reference, rows = reference_logprobs(model, tokens), []
    for flag, cells in serving.items():
        (rank,) = check_model(Kvargs(str(model), max_seq_length=None, quantize=flag)).ranks
        divergence = mean_divergence(reference, our_logprobs(model, flag, tokens))
        rows.append([f"`{flag}`" if flag else "none", rank.weights >> 20, *cells, f"{divergence:.2e}"])
    print(table(["`--quantize`", "Weights, MiB", "Server's peak, MiB", "Start-up, s", "Tokens a second", "KL"], rows))


if __name__ == "__main__":
    main()
