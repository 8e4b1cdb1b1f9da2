"""Safetensors, `.bin` and `weight_dict` give the same weights and the same errors."""

import json
import pickle
import random
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.checkpoints.folders import FIXTURES, copy_fixture, edit_json, load, refusal, values
from tgi_backends.common.errors import LoadError
from tgi_backends.planning.shares import share_of

DOWN = "model.layers.1.mlp.down_proj.weight"
EMBED = "model.embed_tokens.weight"
SOURCES = ("safetensors", "bin", "weight_dict")


@pytest.fixture
def state():
    return load_file(FIXTURES / "llama3-tied" / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    (folder / "model.safetensors").unlink()
    return folder


def store(source, state, folder):
    if source == "safetensors":
        save_file(state, folder / "model.safetensors")
    elif source != "weight_dict":
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=source == "bin")
    return {"weight_dict": state} if source == "weight_dict" else {}


@pytest.mark.parametrize("source", SOURCES)
def test_a_slice_is_that_part_of_the_tensor(source, state, folder):
    checkpoint = load(folder, **store(source, state, folder))
    assert checkpoint.config.stored_dtype == "bfloat16"
    assert torch.equal(values(checkpoint, "layers.1.down", 1, 2), state[DOWN][:, 128:])
    assert torch.equal(values(checkpoint, "norm", 1, 2).ravel(), state["model.norm.weight"])
    part = checkpoint.slice("embed", share_of(checkpoint, 2, 3))
    part.read(5, 9).fill(0)
    assert torch.equal(torch.from_numpy(part.read(5, 9)).view(torch.bfloat16), state[EMBED][389:393])
    assert state[EMBED][389:393].any()


def test_bin_tensors_that_are_views_give_the_same_weights(state, folder):
    state[EMBED] = torch.cat([state[EMBED] + 1, state[EMBED]])[576:]
    state[DOWN] = state[DOWN].T.contiguous().T
    checkpoint = load(folder, **store("bin", state, folder))
    assert torch.equal(values(checkpoint, "embed"), state[EMBED])
    assert torch.equal(values(checkpoint, "layers.1.down"), state[DOWN])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_bin_that_was_zipped_again_gives_the_same_weights(compression, state, folder):
    torch.save(state, folder.parent / "first.bin")
    with (
        zipfile.ZipFile(folder.parent / "first.bin") as first,
        zipfile.ZipFile(folder / "pytorch_model.bin", "w", compression) as second,
    ):
        for name in first.namelist():
            second.writestr(name, first.read(name))
    assert torch.equal(values(load(folder), "layers.1.down"), state[DOWN])


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (DOWN, None, "lacks"),
        ("model.layers.3.mlp.down_proj.weight", torch.zeros(2), "no use for"),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(128), "no use for"),
        (DOWN, torch.zeros(256, 128), "[256, 128] instead of [128, 256]"),
        (DOWN, torch.zeros(128, 256, dtype=torch.int64), "unsupported type"),
    ],
)
def test_every_source_is_verified_alike(source, name, tensor, cause, state, folder):
    state = {key: value for key, value in (state | {name: tensor}).items() if value is not None}
    message = refusal(load, folder, **store(source, state, folder))
    assert name in message and cause in message


@pytest.mark.parametrize("source", SOURCES)
def test_a_tied_head_is_used_only_if_it_differs(source, state, folder):
    state["lm_head.weight"] = state[EMBED].clone()
    assert "head" not in load(folder, **store(source, state, folder)).weights
    state["lm_head.weight"][300, 7] += 1
    checkpoint = load(folder, **store(source, state, folder))
    assert not checkpoint.config.tied_head
    assert torch.equal(values(checkpoint, "head"), state["lm_head.weight"])


def test_a_tied_model_may_store_only_its_head(state, folder):
    state["lm_head.weight"] = state.pop(EMBED)
    assert torch.equal(values(load(folder, weight_dict=state), "embed"), state["lm_head.weight"])


def test_an_untied_model_needs_its_head(tmp_path):
    assert "lm_head.weight" in refusal(load, copy_fixture("llama3-tied", tmp_path, tie_word_embeddings=False))


def test_finetune_config_replaces_the_vocabulary_size(state, folder):
    state[EMBED] = state[EMBED][:500]
    assert load(folder, weight_dict=state, finetune_config={"vocab_size": 500}).config.vocab_size == 500


@pytest.mark.parametrize("source", ["safetensors", "bin", "legacy"])
@pytest.mark.parametrize("keep", [0, 5, 300, -1000, -1])
def test_a_file_that_is_cut_short_is_named(source, keep, state, folder):
    store(source, state, folder)
    (path,) = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    path.write_bytes(path.read_bytes()[:keep])
    message = refusal(load, folder)
    assert str(path) in message and "again" in message


def test_a_legacy_bin_is_loaded_if_torch_can_do_so_safely(state, folder):
    store("legacy", state, folder)
    try:
        torch.load(folder / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:
        assert "before 1.6" in refusal(load, folder)
    else:
        assert torch.equal(values(load(folder), "layers.1.down"), state[DOWN])


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "model.gguf"])
def test_a_git_lfs_pointer_is_named_as_such(name, folder):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    message = refusal(load, folder)
    assert name in message and "git lfs pull" in message


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": {"dtype": "F32", "shape": [2]}},
        {"a": {"dtype": "F32", "shape": [10**15, 10**15], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}},
        {name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} for name in "ab"},
    ],
)
def test_a_corrupt_safetensors_header_is_named_as_such(header, folder):
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
    assert "corrupt header" in refusal(load, folder)


@pytest.mark.parametrize(
    ("fixture", "name"),
    [
        ("llama3-tied", "model.safetensors"),
        ("baichuan-7b", "pytorch_model.bin"),
        ("gguf-llama3-tied", "model-Q8_0.gguf"),
    ],
)
def test_a_damaged_header_never_gives_another_error(fixture, name, tmp_path):
    path = copy_fixture(fixture, tmp_path) / name
    original, generator, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(60):
        damaged = bytearray(original)
        damaged[generator.randrange(generator.choice([24, 1000, 3000]))] = generator.randrange(256)
        path.write_bytes(damaged)
        try:
            load(path.parent)
        except LoadError:
            refused += 1
    assert refused >= 20


class Unexpected:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("source", ["bin", "legacy"])
def test_no_code_in_a_bin_file_runs(source, state, folder):
    message = refusal(load, folder, **store(source, state | {"extra": Unexpected(folder / "ran")}, folder))
    assert "pytorch_model.bin" in message and not (folder / "ran").exists()


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_part_is_named(with_index, tmp_path):
    folder = copy_fixture("baichuan-13b", tmp_path)
    (folder / "pytorch_model-00002-of-00003.bin").unlink()
    if not with_index:
        (folder / "pytorch_model.bin.index.json").unlink()
    assert "pytorch_model-00002-of-00003.bin" in refusal(load, folder)


@pytest.mark.parametrize("target", ["../model.safetensors", "ABSOLUTE", "a/../../model.safetensors", 7])
def test_an_index_cannot_point_outside_its_folder(target, state, folder):
    save_file(state, folder.parent / "model.safetensors")
    target = str(folder.parent / "model.safetensors") if target == "ABSOLUTE" else target
    edit_json(folder / "model.safetensors.index.json", weight_map=dict.fromkeys(state, target))
    assert "not a file in its folder" in refusal(load, folder)


def test_files_that_are_not_the_weights_are_left_alone(state, folder):
    save_file(state, folder / "weights.safetensors")
    for name in ("training_args.bin", "consolidated.safetensors", "._weights.safetensors", "pytorch_model.bin"):
        (folder / name).write_text("something else")
    assert torch.equal(values(load(folder), "embed"), state[EMBED])
    save_file(state, folder / "weights (copy).safetensors")
    assert "is in both" in refusal(load, folder)


def test_a_folder_that_holds_no_model_is_named(folder):
    assert "has no weights" in refusal(load, folder)
    assert "has no config.json" in refusal(load, folder.parent)
    assert "does not exist" in refusal(load, folder / "absent")
    assert "its folder" in refusal(load, folder / "config.json")
    (folder / "model.safetensors").symlink_to("gone")
    assert "link to a file that does not exist" in refusal(load, folder)
