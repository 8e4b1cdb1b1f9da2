"""GGUF files, against the gguf package's reader and dequantiser."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.backends.checkpoints.folders import load, refusal
from tests.backends.checkpoints.gguf_files import FIXTURE, random_blocks, read_fixture, write_gguf
from tgi_backends.checkpoints.sources.stored import BLOCKS, GGUF_BLOCKS, REPACKED_BLOCKS
from tgi_backends.ops.reference import dequantise
from tgi_backends.planning.shares import share_of


@pytest.fixture(scope="module")
def contents():
    return read_fixture()


def dequantised(checkpoint, role, rank=0, world_size=1):
    part = checkpoint.slice(role, share_of(checkpoint, rank, world_size))
    # Odd steps, so that reads begin and end inside heads.
    data = np.concatenate([part.read(start, min(start + 37, part.rows)) for start in range(0, part.rows, 37)])
    with np.errstate(all="ignore"):
        return dequantise(torch.from_numpy(data), part.dtype).numpy()[:, part.used_columns]


def test_block_sizes_are_those_of_the_format():
    assert {name: gguf.GGML_QUANT_SIZES[Type[name]] for name in GGUF_BLOCKS} == GGUF_BLOCKS


def test_the_config_comes_from_the_file(contents):
    metadata, tensors = contents
    config = load(FIXTURE.parent).config
    assert (config.family, config.tied_head, config.vocab_size) == ("llama", True, 640)
    assert (config.layers, config.kv_heads) == (
        metadata["llama.block_count"],
        metadata["llama.attention.head_count_kv"],
    )
    assert config.rope.theta == metadata["llama.rope.freq_base"]
    assert config.rope.divisors == tuple(tensors["rope_freqs.weight"][0])


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_query_rows_come_back_in_hugging_faces_order(world_size, contents):
    checkpoint = load(FIXTURE)
    stored = gguf.dequantize(*contents[1]["blk.1.attn_q.weight"])
    expected = stored.reshape(checkpoint.config.heads, -1, 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
    parts = [dequantised(checkpoint, "layers.1.q", rank, world_size) for rank in range(world_size)]
    assert np.array_equal(np.concatenate(parts), expected)


@pytest.mark.parametrize("kind", [name for name, (block, _) in BLOCKS.items() if block > 1])
def test_columns_are_cut_at_blocks_or_keep_those_that_cover_them(kind, contents, tmp_path):
    metadata, tensors = contents[0], dict(contents[1])
    names = {"layers.0.o": "blk.0.attn_output.weight", "layers.0.down": "blk.0.ffn_down.weight"}
    for name in names.values():
        shape = gguf.quant_shape_to_byte_shape(gguf.dequantize(*tensors[name]).shape, Type[kind])
        tensors[name] = np.random.default_rng(0).integers(0, 256, shape, np.uint8), Type[kind]
    checkpoint = load(write_gguf(tmp_path / "model.gguf", metadata, tensors))
    for world_size in (2, 3):
        for role, name in names.items():
            parts = [dequantised(checkpoint, role, rank, world_size) for rank in range(world_size)]
            with np.errstate(all="ignore"):
                assert np.array_equal(np.concatenate(parts, axis=1), gguf.dequantize(*tensors[name]), equal_nan=True)
    down = checkpoint.slice("layers.0.down", share_of(checkpoint, 1, 2))
    assert down.used_columns == range(down.columns)


@pytest.mark.parametrize("kind", REPACKED_BLOCKS)
def test_repacking_is_exact_but_for_q2_k(kind, contents, tmp_path):
    name = "blk.0.ffn_down.weight"
    blocks, _ = stored = random_blocks(gguf.dequantize(*contents[1][name]).shape, kind)
    blocks[0] = 0
    expected = gguf.dequantize(*stored)
    path = write_gguf(tmp_path / "model.gguf", contents[0], contents[1] | {name: stored})
    checkpoint = load(path)
    for world_size in (1, 3):
        found = np.hstack([dequantised(checkpoint, "layers.0.down", rank, world_size) for rank in range(world_size)])
        if kind == "Q2_K":
            errors, largest = (abs(part).reshape(-1, 256).max(axis=1) for part in (found - expected, expected))
            assert (errors <= largest / 50).all()
        else:
            assert np.array_equal(found, expected)
    assert "already quantised" in refusal(load, path, quantize="eetq")


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_qwen_files_have_their_own_tensors_and_unpermuted_rows(architecture, contents, tmp_path):
    metadata = {key.replace("llama.", f"{architecture}."): value for key, value in contents[0].items()}
    config, tensors = load(FIXTURE).config, dict(contents[1])
    for layer in range(config.layers):
        sizes = {f"{name}.bias": len(tensors[f"blk.{layer}.attn_{name}.weight"][0]) for name in "qkv"}
        if architecture == "qwen3":
            sizes = dict.fromkeys(("q_norm.weight", "k_norm.weight"), config.head_dim)
        tensors |= {f"blk.{layer}.attn_{name}": (np.arange(size, dtype="f"), Type.F32) for name, size in sizes.items()}
    metadata |= {"general.architecture": architecture, f"{architecture}.attention.key_length": config.head_dim}
    checkpoint = load(write_gguf(tmp_path / "model.gguf", metadata, tensors))
    assert np.array_equal(dequantised(checkpoint, "layers.0.k"), gguf.dequantize(*tensors["blk.0.attn_k.weight"]))
    vector = dequantised(checkpoint, "layers.0.q.bias" if architecture == "qwen2" else "layers.0.q_norm").ravel()
    assert np.array_equal(vector, np.arange(len(vector)))


def test_split_parts_are_one_model(contents, tmp_path):
    metadata, tensors = contents
    tensors = tensors | {"output.weight": (tensors["token_embd.weight"][0][::-1].copy(), Type.Q8_0)}
    write_gguf(tmp_path / "model.gguf", metadata, tensors, split_max_tensors=len(tensors) - 1, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for path in (tmp_path, parts[0], parts[2]):
        assert np.array_equal(dequantised(load(path), "head"), gguf.dequantize(*tensors["output.weight"]))
    parts[1].unlink()
    assert parts[1].name in refusal(load, tmp_path)
    assert "one of 3 parts" in refusal(load, parts[0].rename(tmp_path / "renamed.gguf"))


def test_yarn_is_read_from_the_metadata(contents, tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
    metadata = contents[0] | {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    rope = load(write_gguf(tmp_path / "model.gguf", metadata, contents[1])).config.rope
    assert (rope.scaling, rope.factor, rope.original_positions) == ("yarn", 4, 512)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba"),
        ("llama.block_count", None),
        ("llama.context_length", None),
        ("llama.pooling_type", 1),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "longrope"),
    ],
)
def test_what_is_not_supported_is_refused_by_key(key, value, contents, tmp_path):
    assert key in refusal(load, write_gguf(tmp_path / "model.gguf", contents[0] | {key: value}, contents[1]))


def test_an_unsupported_block_type_is_named(contents, tmp_path):
    tensors = contents[1] | {"blk.0.ffn_down.weight": (np.zeros((256, 132), np.uint8), Type.IQ2_XXS)}
    assert "blk.0.ffn_down.weight is IQ2_XXS" in refusal(
        load, write_gguf(tmp_path / "model.gguf", contents[0], tensors)
    )


@pytest.mark.parametrize("keep", [6, 30, 5000, -100])
def test_a_file_that_is_cut_short_is_named(keep, tmp_path):
    (tmp_path / "model.gguf").write_bytes(FIXTURE.read_bytes()[:keep])
    assert "model.gguf is cut short" in refusal(load, tmp_path)
