import pytest
import torch

from tests.backends.ops import latents


@latents.each_latent
@pytest.mark.parametrize("interleaved", [False, True])
def test_store(make_ops, heads, kv_format, interleaved):
    latents.check_store(make_ops(torch.float32), heads, kv_format, interleaved)


@latents.each_latent
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("sequences", [[(1, 131)], [(1, 1), (1, 64), (45, 45), (9, 140)]], ids=["one", "mixed"])
def test_attend(make_ops, heads, kv_format, dtype, sequences):
    latents.check_attention(make_ops(dtype), heads, kv_format, sequences)


@pytest.mark.parametrize("tokens", [1, 50])
def test_linear_by_head(make_ops, tokens):
    latents.check_linear_by_head(make_ops(torch.float32), tokens)
