"""Mean KL divergence from float32 on a GGUF file's dequantised weights: ours beside llama.cpp's.

The reference is transformers. All three see the tokens that `llama-perplexity` made of the text.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
from loguru import logger
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.rounds import table
from tgi_backends.models import TpPartModel

_CONTEXT, _CHUNKS = 512, 2
_SCORED = slice(_CONTEXT // 2, _CONTEXT - 1)  # the rows whose logits llama-perplexity saves
# It clips logprobs far below the best, so rarer tokens than this are left out for both.
_RAREST = -12.0


def peer_logprobs(program: Path, gguf: Path, text: Path) -> tuple[Tensor, Tensor]:
    """The token ids `[chunks, context]` and the logprobs `[scored rows, vocabulary]` that llama.cpp computes."""
    with tempfile.NamedTemporaryFile() as saved:
        options = ["-c", str(_CONTEXT), "--chunks", str(_CHUNKS), "--kl-divergence-base", saved.name]
        result = subprocess.run([program, "-m", gguf, "-f", text, *options], capture_output=True, check=False)
        data = Path(saved.name).read_bytes()
    if result.returncode or len(data) < 4 * _CONTEXT:
        raise SystemExit(f"{program} saved no logits:\n{result.stderr[-1000:].decode(errors='replace')}")
    context, vocab_size, chunks = map(int, np.frombuffer(data, np.int32, 3, offset=8))
    tokens = np.frombuffer(data, np.int32, chunks * context, offset=20).reshape(chunks, context)
    row = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes)
    logprobs = rows["steps"][:, :vocab_size] * rows["scale"][:, None] + rows["lowest"][:, None]
    return torch.tensor(tokens).long(), torch.tensor(logprobs)


def our_logprobs(gguf: Path, tokens: Tensor) -> tuple[Tensor, int]:
    """Also gives how much loading added to the resident memory of this process."""
    before = psutil.Process().memory_info().rss
    kvargs = {"weight_dir": gguf, "max_total_token_num": tokens.numel(), "return_all_prompt_logprobs": True}
    model = TpPartModel(kvargs, frees_windows=True)  # with the KV cache that a server has
    resident = psutil.Process().memory_info().rss - before
    chunks, lengths = len(tokens), torch.full([len(tokens)], _CONTEXT)
    logits = model.forward(
        chunks, tokens.numel(), _CONTEXT, tokens.flatten(), torch.arange(chunks), lengths.cumsum(0) - _CONTEXT, lengths
    )
    return _scored_logprobs(logits.view(chunks, _CONTEXT, -1)), resident


@torch.inference_mode()
def reference_logprobs(gguf: Path, tokens: Tensor) -> Tensor:
    torch.set_num_threads(len(psutil.Process().cpu_affinity()))
    model = AutoModelForCausalLM.from_pretrained(gguf.parent, gguf_file=gguf.name, dtype=torch.float32)
    return _scored_logprobs(model(tokens).logits)


def mean_divergence(reference: Tensor, other: Tensor) -> float:
    """Sums p log(p / q) - p + q, whose terms are all positive, so that leaving some out favours nobody."""
    difference = (other - reference).double()
    terms = reference.exp() * (difference.expm1() - difference)
    return float(terms.where(reference > _RAREST, 0).sum(-1).mean())


def _scored_logprobs(logits: Tensor) -> Tensor:
    return logits[:, _SCORED].flatten(0, 1).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-perplexity", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, action="append", required=True)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    arguments = parser.parse_args()
    logger.remove()
    rows = []
    for gguf in arguments.gguf:
        tokens, peer = peer_logprobs(arguments.llama_perplexity, gguf, arguments.text)
        ours, resident = our_logprobs(gguf, tokens)
        reference = reference_logprobs(gguf, tokens)
        our_kl, peer_kl = mean_divergence(reference, ours), mean_divergence(reference, peer)
        in_memory = f"{resident / gguf.stat().st_size:.2f}x"
        rows.append([gguf.stem, f"{our_kl:.2e}", f"{peer_kl:.2e}", f"{our_kl / peer_kl:.2f}x", in_memory])
    print(table(["File", "Our KL", "llama.cpp's", "Ratio", "Resident after loading / file"], rows))


if __name__ == "__main__":
    main()
