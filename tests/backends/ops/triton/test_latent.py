import pytest
import torch

from tests.backends.ops import latents


@latents.each_latent
@pytest.mark.parametrize("interleaved", [False, True])
def test_store(make_ops, heads, kv_format, interleaved):
    latents.check_store(make_ops(torch.float16), heads, kv_format, interleaved)


@latents.each_latent
def test_attend(make_ops, heads, kv_format):
    """A sequence that is split along its keys, and a prompt's later chunk."""
    latents.check_attention(make_ops(torch.float16), heads, kv_format, [(1, 150), (12, 50)])


def test_attend_without_tensor_cores(make_ops):
    latents.check_attention(make_ops(torch.float32), latents.PUBLISHED, None, [(1, 20), (3, 3)])


def test_linear_by_head(ops):
    latents.check_linear_by_head(ops, 5)
