"""Inputs that once gave a traceback, hung, or were allocated at the size that they claimed."""

import os
import pickle
import struct
import zipfile

import pytest
import torch

from tests.backends.checkpoints.folders import copy_fixture, edit_json, load, refusal
from tgi_backends.checkpoints.sources.folder import read_weight_files
from tgi_backends.checkpoints.sources.gguf_file import read_gguf_part
from tgi_backends.text.chat import load_chat
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_router.api.tgi.schemas import GenerateRequest
from tgi_router.http.bodies import read_as
from tgi_router.http.errors import BodyError


@pytest.fixture
def folder(tmp_path):
    return copy_fixture("llama3-tied", tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_pipe_or_a_folder_is_not_read(folder, name, make):
    (folder / name).unlink()
    make(folder / name)
    assert "not a regular file" in refusal(load, folder)


def test_a_huge_config_is_not_read(folder):
    os.truncate(folder / "config.json", 1 << 30)
    assert "1,073,741,824 bytes" in refusal(load, folder)


def test_a_number_of_thousands_of_digits_is_refused(folder):
    (folder / "config.json").write_text('{"vocab_size": %s}' % ("9" * 5000))
    assert "config.json" in refusal(load, folder)


def test_half_of_a_surrogate_pair_does_no_harm_and_a_whole_one_is_kept(folder):
    edit_json(folder / "tokenizer_config.json", pad_token="\ud800", chat_template="😀")
    assert load_chat(folder, load_tokenizer(folder)).render([{"role": "user", "content": ""}]).text == "😀"


@pytest.mark.parametrize(
    "source",
    ["{% break %}", "{{" + "(" * 900, "{% if x %}" * 120 + "{% endif %}" * 120, "{{ %s }}" % ("9" * 5000)],
    ids=["break", "brackets", "blocks", "digits"],
)
def test_a_template_that_python_cannot_compile_is_named(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    assert "chat_template.jinja cannot be compiled" in refusal(load_chat, folder, load_tokenizer(folder))


def test_an_error_does_not_repeat_a_huge_value():
    with pytest.raises(BodyError, match=r"parameters\.grammar") as caught:
        read_as(GenerateRequest, {"inputs": "a", "parameters": {"grammar": {"type": "x" * 100_000}}})
    assert len(str(caught.value)) < 500


def test_an_archive_that_unpacks_to_an_absurd_size_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/version", "3")
        archive.writestr("a/data.pkl", pickle.dumps({}, 2))
        archive.getinfo("a/data.pkl").file_size = 1 << 60
    assert "corrupt" in refusal(read_weight_files, [tmp_path / "a.bin"])


def test_an_archive_without_checksums_is_read(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"a": torch.ones(2, 3)}, tmp_path / "a.bin")
    assert read_weight_files([tmp_path / "a.bin"])["a"].read(0, 2).tobytes() == struct.pack("6f", *[1] * 6)


def gguf_list(count):
    return struct.pack("<QcIIQ", 1, b"a", 9, 0, count)


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<QQ", 1 << 20, 0),
        struct.pack("<QQ", 0, 1 << 20),
        struct.pack("<QQQ", 0, 1, 1 << 27),
        struct.pack("<QQ", 0, 1) + gguf_list(1 << 23),
        struct.pack("<QQ", 0, 2) + gguf_list(1 << 10) + bytes(1 << 10) + gguf_list(1 << 22),
    ],
    ids=["tensors", "keys", "string", "list", "lists"],
)
def test_a_gguf_count_is_absurd_even_in_a_file_that_is_long_enough(tmp_path, header):
    path = tmp_path / "a.gguf"
    path.write_bytes(b"GGUF\3\0\0\0" + header)
    os.truncate(path, 1 << 28)
    assert "it claims" in refusal(read_gguf_part, path)


def test_an_index_may_name_the_links_of_a_hub_cache(tmp_path):
    folder = copy_fixture("baichuan-13b", tmp_path)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")
    assert load(folder).config.family.startswith("baichuan")
