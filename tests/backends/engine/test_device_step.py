"""The padded, overlapped step that a CUDA graph replays must never wait for the device or mix it with the host.

The meta device stands in for a card: it has no values, so any read fails, and it refuses host tensors as a card does.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.engines import request
from tests.support.fixtures import FIXTURES, cases
from tgi_backends.engine import sampler
from tgi_backends.engine.generation import Generation
from tgi_backends.engine.intake import sequence_for_request
from tgi_backends.engine.loop import StepLoop
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.models import TpPartModel, loading
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.text.tokenizer import load_tokenizer

CARD = torch.device("meta")
COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class StandInOps(ReferenceOps):
    """The reference reads lengths in these two ops. The Triton tests hold the real ones to the same rule."""

    replays = 0

    def attend(self, qkv, step, cache, heads, slopes, window, out):
        out.copy_(qkv[:, : out.shape[1]] * step.slot_table[step.table_rows, step.cache_lengths].sum())

    def mix_experts(self, x, router_logits, experts, top_k, normalise, out):
        out.copy_(x * router_logits.sum())

    def capture(self, forward):
        def replay():
            self.replays += 1
            forward()

        return replay


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim()}
        assert len(devices) <= 1 or operator in COPIES, f"{operator} mixes devices"
        return operator(*args, **(kwargs or {}))


class Ones:
    """In place of `Download`, the one way in which results may reach the host."""

    def __init__(self, tensors):
        self._tensors = tensors

    def wait(self):
        return [torch.ones(tensor.shape, dtype=tensor.dtype).tolist() for tensor in self._tensors]


@pytest.fixture
def serve(monkeypatch):
    def give_up(_, error):
        raise error

    monkeypatch.setattr(sampler, "Download", Ones)
    monkeypatch.setattr(StepLoop, "_recover", give_up)

    def serve(name, ops):
        monkeypatch.setattr(loading, "select_ops", lambda *_: ops)
        kvargs = {"weight_dir": FIXTURES / name, "max_seq_length": None, "device": "cpu"}
        model = TpPartModel({**kvargs, "cuda_graphs": [4], "overlap": True})
        tokenizer, mailbox = load_tokenizer(FIXTURES / name), Mailbox()
        loop = StepLoop(model, tokenizer.eos_ids, mailbox)
        prompt = max((case["input_ids"] for case in cases(name)), key=len)[:40]
        requests = [
            request(prompt, 3, prompt_logprobs=True, top_n=2),
            request(prompt, 4, temperature=0.7, top_p=0.9, repetition_penalty=1.2, logit_bias={3: 1.0}),
            request(prompt, 2, watermark=True, min_new_tokens=1),
        ]
        for one in requests:
            mailbox.open(one.id)
            loop.add(Generation(one, sequence_for_request(model, one), tokenizer))
        with OneDevice():
            while loop.step():
                pass
        return [len(output.tokens) for output in mailbox.take([one.id for one in requests], 0, None).values()]

    return serve


@pytest.mark.parametrize("name", ["llama3-tied", "baichuan-13b", "qwen2-moe", "beacon-llama"])
def test_a_step_reads_nothing_back_and_keeps_to_its_device(serve, name):
    ops = StandInOps(CARD, torch.float16)
    assert serve(name, ops) == [3, 4, 2]
    assert ops.replays == 1 + 1 + 3  # two in the warm-up, then every step that only decodes


@pytest.mark.parametrize(
    "mistake",
    [lambda out: out.mul_(float(out.sum())), lambda out: out.mul_(torch.ones(out.shape))],
    ids=["read", "mix"],
)
def test_either_mistake_is_caught(serve, mistake):
    class Faulty(StandInOps):
        def gated_linear(self, x, matrix, out):
            if x.shape[0] > 4:  # not in the warm-up
                mistake(out)

    with pytest.raises((AssertionError, RuntimeError), match=r"mixes devices|meta"):
        serve("llama3-tied", Faulty(CARD, torch.float16))
