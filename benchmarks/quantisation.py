"""What each way of quantising at load costs and gains, beside the 16-bit weights and any GGUF files of the model.

Speed is one request's over HTTP. The KL divergence is from transformers in float32, on the text of the licence.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
from tgi_backends.common.errors import LoadError
from tgi_backends.hub.locate import locate_model
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.schemes import AT_LOAD
from tgi_backends.planning.check import check_model
from tgi_backends.text.tokenizer import load_tokenizer

_FLAGS = ("eetq", "bitsandbytes-nf4", "fp8")  # every other name gives what one of these does
_SINGLE = replace(WORKLOADS["single"], requests=1)
_TEXT = Path(__file__).parents[1] / "LICENSE"
_SERVING_HEADER = ["Server's peak, MiB", "Start-up, s", "Speed (tokens/s, and at 16 bits)"]


class Variant(NamedTuple):
    name: str
    model: Path
    flag: str | None = None


@torch.inference_mode()
def reference_logprobs(model: Path, tokens: Tensor) -> tuple[Tensor, int]:
    """Also gives the number of weights."""
    torch.set_num_threads(len(psutil.Process().cpu_affinity()))
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return reference(tokens[None]).logits[0].log_softmax(-1), reference.num_parameters()


def our_logprobs(model: Path, flag: str | None, tokens: Tensor) -> Tensor:
    count, first = len(tokens), torch.tensor([0])
    kvargs = {"weight_dir": model, "quantize": flag, "max_total_token_num": count, "return_all_prompt_logprobs": True}
    logits = TpPartModel(kvargs).forward(1, count, count, tokens, first, first, torch.tensor([count]))
    return logits.log_softmax(-1).cpu()


def measure_serving(variants: list[Variant], rounds: int) -> list[list[str]]:
    """Each of the others runs beside the first."""
    prompts = Prompts(variants[0].model)

    def run(server: Server) -> Run:
        return run_workload(server.url, _SINGLE, prompts.of(_SINGLE))

    def after_warm_up(server: Server) -> list[str]:
        run_workload(server.url, WARM_UP, prompts.of(WARM_UP))
        return [str(server.peak_bytes() >> 20), f"{server.start_seconds:.1f}"]

    with lightshard(variants[0].model) as plain:
        rows = [[*after_warm_up(plain), ""]]
        for _, model, flag in variants[1:]:
            with lightshard(model, *(("--quantize", flag) if flag else ())) as server:
                cells = after_warm_up(server)
                ours, baseline = (one.rate for one in alternate([partial(run, server), partial(run, plain)], rounds))
            rows.append([*cells, f"**{ours / baseline:.2f}x** ({ours:.1f} and {baseline:.1f})"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--quantize", action="append", type=str.lower, choices=AT_LOAD, help="by default one of each kind")
    add("--gguf", action="append", default=[], help="a file of the same model to compare with, such as its Q4_K_M")
    add("--rounds", type=int, default=3, help="0 measures only size and divergence")
    add("--tokens", type=int, default=512, help="over how many the divergence is averaged")
    arguments = parser.parse_args()
    logger.remove()
    model = locate_model(arguments.model, report=print)
    variants = [
        Variant("As stored", model),
        *(Variant(f"`--quantize {flag}`", model, flag) for flag in arguments.quantize or _FLAGS),
        *(Variant(Path(gguf).name, locate_model(gguf, report=print)) for gguf in arguments.gguf),
    ]
    serving = measure_serving(variants, arguments.rounds) if arguments.rounds > 0 else [[] for _ in variants]
    tokens = torch.tensor(load_tokenizer(model).encode(" ".join(_TEXT.read_text().split()))[: arguments.tokens])
    (reference, weights), rows = reference_logprobs(model, tokens), []
    for (name, path, flag), cells in zip(variants, serving, strict=True):
        divergence = mean_divergence(reference, our_logprobs(path, flag, tokens))
        (rank,) = check_model(Kvargs(str(path), max_seq_length=None, quantize=flag)).ranks
        rows.append([name, rank.weights >> 20, f"{8 * rank.weights / weights:.2f}", f"{divergence:.2e}", *cells])
    print(table(["Weights", "MiB", "Bits a weight", "KL", *(_SERVING_HEADER if serving[0] else ())], rows))


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        raise SystemExit(str(error)) from None
