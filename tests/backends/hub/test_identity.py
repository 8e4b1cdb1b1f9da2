"""Which changes to a model's files make it another model."""

import os
import shutil

import pytest

from tests.support.fixtures import FIXTURES
from tgi_backends.hub.identity import Fingerprint


def copy(name, folder):
    return shutil.copytree(FIXTURES / name, folder, copy_function=shutil.copyfile)


def flip(path, offset):
    """In place, keeping the size and the time of modification, as `rsync --inplace --times` may."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[offset] ^= 1
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("name", "file"), [("llama3-tied", ""), ("gguf-llama3-tied", "model-Q8_0.gguf")])
def test_the_same_contents_are_no_change(tmp_path, name, file):
    folder = copy(name, tmp_path / "model")
    fingerprint = Fingerprint.take(folder / file)
    shutil.rmtree(folder)
    assert fingerprint.changes() == ["files are missing or unreadable"]
    folder.symlink_to(copy(name, tmp_path / "copy"))
    for other in ("README.md", "optimizer.bin", "train.py"):
        (folder / other).write_text("new")
    assert fingerprint.changes() == []


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "generation_config.json", "model.safetensors"])
def test_one_bit_is_a_change(tmp_path, file):
    fingerprint = Fingerprint.take(folder := copy("llama3-tied", tmp_path / "model"))
    flip(folder / file, (folder / file).read_bytes().rindex(b"1"))
    assert fingerprint.changes() == ["the weights" if file == "model.safetensors" else file]


def test_a_new_template_and_a_moved_link_are_changes(tmp_path):
    (link := tmp_path / "current").symlink_to(copy("llama3-tied", tmp_path / "first"))
    fingerprint = Fingerprint.take(link)
    (link / "chat_template.jinja").write_text("{{ messages }}")
    assert fingerprint.changes() == ["chat_template.jinja"]
    link.unlink()
    link.symlink_to(FIXTURES / "qwen2-moe")
    assert {"config.json", "the weights"} <= set(fingerprint.changes())


def test_the_whole_header_of_a_large_gguf_file_counts(tmp_path):
    file = copy("gguf-llama3-tied", tmp_path / "model") / "model-Q8_0.gguf"
    os.truncate(file, 40 << 20)
    fingerprint = Fingerprint.take(file)
    flip(file, 5000)  # between two samples
    assert fingerprint.changes() == ["the weights"]


def test_adapters_and_single_files(tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors", "template"):
        (tmp_path / name).write_text("1111")
    adapter, single = Fingerprint.take(tmp_path, is_adapter=True), Fingerprint.take(tmp_path / "template")
    flip(tmp_path / "template", 0)
    assert (adapter.changes(), single.changes()) == ([], ["template"])
    flip(tmp_path / "adapter_model.safetensors", 0)
    assert adapter.changes() == ["the weights"]
