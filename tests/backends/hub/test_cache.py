"""Caches that other programs, and the first release, filled."""

import hashlib
import time

import pytest

from tests.backends.checkpoints.folders import FIXTURES, load
from tests.backends.hub.mock_hub import REPOSITORY, commit_of, files_of
from tgi_backends.hub.locate import locate_model
from tgi_backends.text.tokenizer import load_tokenizer

GENERATION = "generation_config.json"


def fill(cache, files):
    """As release 0.1.0 leaves a cache: blobs, links to them and a ref, and no record of absent files."""
    root = cache / "models--org--model"
    snapshot = root / "snapshots" / commit_of("main")
    for folder in (snapshot, root / "blobs", root / "refs"):
        folder.mkdir(parents=True)
    for name, data in files.items():
        if name != "expected.json":
            is_large = name.endswith((".safetensors", ".bin", ".gguf"))
            tag = (hashlib.sha256 if is_large else hashlib.sha1)(data).hexdigest()
            (root / "blobs" / tag).write_bytes(data)
            (snapshot / name).symlink_to(f"../../blobs/{tag}")
    (root / "refs/main").write_text(snapshot.name)
    return snapshot


def without_generation_config(hub, cache):
    hub.revisions["main"][GENERATION] = b'{"eos_token_id": [7, 8]}'
    return fill(cache, {name: data for name, data in hub.revisions["main"].items() if name != GENERATION})


@pytest.mark.parametrize("fixture", ["llama3-tied", "baichuan-13b", "gguf-llama3-tied", "beacon-llama"])
@pytest.mark.parametrize("offline", ["1", ""], ids=["offline", "no route"])
def test_a_cache_of_the_first_release_serves_without_the_hub_and_is_not_written(
    fixture, offline, hub, tmp_path, monkeypatch
):
    snapshot = fill(tmp_path / "data/hub", files_of(FIXTURES / fixture))
    before = sorted(snapshot.parents[1].rglob("*"))
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    hub.shutdown()
    hub.server_close()
    for revision in (None, snapshot.name, snapshot.name[:7]):
        model = locate_model(REPOSITORY, revision)
        assert snapshot in (model, model.parent)
    load(model)
    assert sorted(snapshot.parents[1].rglob("*")) == before


def test_a_missing_generation_config_is_fetched_from_the_cached_commit(hub, tmp_path):
    snapshot = without_generation_config(hub, tmp_path / "data")  # where TGI's images keep it
    assert locate_model(REPOSITORY) == snapshot
    assert hub.fetched == {GENERATION}
    assert all(snapshot.name in path for path in hub.requests)
    assert load_tokenizer(snapshot).eos_ids >= {7, 8}


@pytest.mark.parametrize("cached_before", [False, True])
def test_the_hub_is_asked_only_once_for_a_generation_config_that_it_lacks(cached_before, hub, tmp_path):
    del hub.revisions["main"][GENERATION]
    if cached_before:
        fill(tmp_path / "data/hub", hub.revisions["main"])
    folder = locate_model(REPOSITORY)
    assert hub.requests
    hub.requests.clear()
    assert (locate_model(REPOSITORY), hub.requests) == (folder, [])


def test_a_cache_that_cannot_be_completed_serves_with_a_warning(hub, tmp_path):
    snapshot, lines = without_generation_config(hub, tmp_path / "data"), []
    (tmp_path / "data/.locks").touch()  # stops even root from downloading, as a volume that root owns stops others
    assert locate_model(REPOSITORY, report=lines.append) == snapshot
    (line,) = lines
    assert GENERATION in line and "cannot be written" in line


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_ref_that_was_written_by_hand_is_followed(ending, hub, tmp_path, monkeypatch):
    snapshot = fill(tmp_path / "data/hub", hub.revisions["main"])
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name + ending)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert locate_model(REPOSITORY) == snapshot


def test_a_busy_hub_holds_up_a_cached_model_only_briefly(hub, tmp_path, monkeypatch):
    snapshot, pauses, lines = without_generation_config(hub, tmp_path / "data"), [], []
    hub.busy = 429
    monkeypatch.setattr(time, "sleep", lambda seconds: (pauses.append(seconds), hub.refused.clear()))
    assert locate_model(REPOSITORY, report=lines.append) == snapshot
    assert 0 < sum(pauses) <= 5
    assert "HTTP status 429" in lines[0]


def test_a_cached_vision_model_gets_the_settings_of_its_image_processor(hub, tmp_path):
    files = hub.revisions["main"]
    files["config.json"] = files["config.json"].replace(b"{", b'{"vision_config": {},', 1)
    files[GENERATION] = b"{}"
    snapshot = fill(tmp_path / "data/hub", files)
    files["preprocessor_config.json"] = b'{"do_resize": true}'
    assert locate_model(REPOSITORY, report=print) == snapshot
    assert (snapshot / "preprocessor_config.json").read_bytes() == files["preprocessor_config.json"]
