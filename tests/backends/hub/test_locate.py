import json
import os
import subprocess
import sys

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load as load_bytes
from safetensors.torch import save as save_bytes
from transformers import AutoModelForCausalLM

from tests.backends.checkpoints.folders import FIXTURES, copy_fixture, kvargs, load, refusal, values
from tests.backends.hub.mock_hub import REPOSITORY, commit_of, files_of
from tests.support import speculators
from tgi_backends.hub.locate import find_model, locate_model
from tgi_backends.options.schema import Options
from tgi_backends.planning.check import check_model
from tgi_launcher.commands import router_command


def edit_config(hub, **changes):
    files = hub.revisions["main"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | changes).encode()


def test_only_the_needed_files_are_fetched_into_the_usual_cache(hub, tmp_path):
    unneeded = (
        "pytorch_model.bin",
        "original/consolidated.pth",
        "modeling.py",
        "a-Q8_0.gguf",
        "onnx/model.safetensors",
    )
    hub.revisions["main"] |= dict.fromkeys(unneeded, b"no") | {"chat_template.jinja": b"x", "../config.json": b"{}"}
    lines = []
    folder = locate_model(REPOSITORY, report=lines.append)
    assert load(folder).config.family == "llama"
    assert hub.fetched == files_of(FIXTURES / "llama3-tied").keys() - {"expected.json"} | {"chat_template.jinja"}
    assert "KiB" in lines[0] and "model.safetensors" in lines[-1]
    assert try_to_load_from_cache(REPOSITORY, "config.json", tmp_path / "data" / "hub") == str(folder / "config.json")


def test_weights_can_wait_and_come_by_their_index(hub):
    hub.revisions["main"] = files_of(FIXTURES / "baichuan-13b") | {"training_args.bin": b"no"}
    locate_model(REPOSITORY, weights=False)
    assert hub.fetched == {"config.json", "generation_config.json", "tokenizer.model", "tokenizer_config.json"}
    assert load(locate_model(REPOSITORY)).config.variant == "13b"
    assert "training_args.bin" not in hub.fetched


@pytest.mark.parametrize("stored_in", ["data", "data/hub"])
@pytest.mark.parametrize("variable", ["HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"])
def test_both_layouts_of_a_volume_are_found_without_the_hub(stored_in, variable, hub, tmp_path, monkeypatch):
    folder = locate_model(REPOSITORY, cache_dir=tmp_path / stored_in)
    hub.requests.clear()
    monkeypatch.setenv("HF_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv(variable, str(tmp_path / "data"))
    assert (locate_model(REPOSITORY), hub.requests) == (folder, [])


def test_offline_mode_uses_the_cache_or_says_what_is_missing(hub, monkeypatch):
    folder = locate_model(REPOSITORY)
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "True")
    assert locate_model(REPOSITORY, "") == folder
    (folder / "model.safetensors").resolve().unlink()
    assert "HF_HUB_OFFLINE" in refusal(locate_model, REPOSITORY)
    assert hub.requests == []


def test_revisions_are_kept_apart(hub):
    hub.revisions["refs/pr/1"] = files_of(FIXTURES / "qwen2-moe")
    for revision, family in (("refs/pr/1", "qwen2_moe"), (None, "llama"), (commit_of("refs/pr/1"), "qwen2_moe")):
        assert load(locate_model(REPOSITORY, revision)).config.family == family
    assert "--revision" in refusal(locate_model, REPOSITORY, "v9")
    assert "--revision" in refusal(locate_model, REPOSITORY, "../main")


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"])
def test_a_gated_repository_takes_a_token_under_any_name(variable, hub, monkeypatch):
    hub.token = "hf_right"
    assert "is gated" in refusal(locate_model, REPOSITORY)
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setenv(variable, "hf_wrong")
    message = refusal(locate_model, REPOSITORY)
    assert "HF_TOKEN is valid" in message and "hf_wrong" not in message
    monkeypatch.setenv(variable, "hf_right\r\n")
    assert load(locate_model(REPOSITORY)).config.family == "llama"


def test_a_repository_that_is_absent_or_has_no_model_is_named(hub):
    assert "org/absent is neither a local folder nor" in refusal(locate_model, "org/absent")
    assert "no GGUF files" in refusal(locate_model, f"{REPOSITORY}:Q8_0")
    del hub.revisions["main"]["model.safetensors"]
    assert "whole model" in refusal(locate_model, REPOSITORY)


def test_a_broken_connection_does_not_end_the_download(hub):
    hub.break_at = 1000
    assert (locate_model(REPOSITORY) / "model.safetensors").read_bytes() == hub.revisions["main"]["model.safetensors"]
    assert hub.break_at is None


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_answer_to_any_request_does_not_end_the_download(status, hub):
    hub.busy = status
    assert load(locate_model(REPOSITORY)).config.family == "llama"
    assert {method for method, path, _ in hub.refused if path.endswith(".safetensors")} == {"GET", "HEAD"}


def test_a_connection_that_closes_before_any_answer_does_not_end_the_download(hub):
    hub.hangs_up = True
    assert load(locate_model(REPOSITORY)).config.family == "llama"


def test_a_hub_that_stays_busy_is_named(hub):
    class Forgetful(set):
        def add(self, request):
            pass

    hub.busy, hub.refused = 503, Forgetful()
    assert "HTTP status 503" in refusal(locate_model, REPOSITORY)


def test_only_the_abandoned_remains_of_a_download_are_removed(hub, tmp_path):
    blobs = tmp_path / "data/hub/models--org--model/blobs"
    blobs.mkdir(parents=True)
    for name in ("a.1234.incomplete", "b.partial", "running.5678.incomplete"):
        (blobs / name).touch()
        os.utime(blobs / name, None if name.startswith("running") else (0, 0))
    locate_model(REPOSITORY)
    assert [path.name for path in blobs.glob("*.*")] == ["running.5678.incomplete"]


@pytest.mark.parametrize("fixture", ["llama3-tied", "baichuan-13b"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, "quant_method"),
        ({"model_type": "novel", "auto_map": None}, "novel"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_downloaded(fixture, change, cause, hub):
    hub.revisions["main"] = files_of(FIXTURES / fixture)
    edit_config(hub, **change)
    assert cause in refusal(locate_model, REPOSITORY)
    assert not [name for name in hub.fetched if name.endswith((".safetensors", ".bin"))]


def test_missing_tensors_are_refused_before_the_weights_are_downloaded(hub):
    edit_config(hub, tie_word_embeddings=False)
    assert "lm_head.weight" in refusal(locate_model, REPOSITORY)
    assert "model.safetensors" not in hub.fetched


def test_headers_give_the_same_report_as_the_weights(hub):
    files = hub.revisions["main"]
    state = load_bytes(files.pop("model.safetensors"))
    state["lm_head.weight"] = torch.clone(state["model.embed_tokens.weight"])
    places = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(state)}
    for part in set(places.values()):
        files[part] = save_bytes({name: state[name] for name in state if places[name] == part})
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    found = find_model(REPOSITORY)
    early = check_model(kvargs(found.path, device="cpu", world_size=2), found.headers)
    assert hub.fetched.isdisjoint(places.values())
    late = check_model(kvargs(found.complete(), device="cpu", world_size=2))
    assert (early.problems, early.config, early.ranks) == ([], late.config, late.ranks)


def test_a_damaged_download_is_not_kept(hub):
    hub.damaged = True
    assert "arrived damaged" in refusal(locate_model, REPOSITORY)
    hub.damaged = False
    assert load(locate_model(REPOSITORY)).config.family == "llama"


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "file").touch()
    assert "--huggingface-hub-cache" in refusal(locate_model, REPOSITORY, cache_dir=tmp_path / "file")


def test_a_quantisation_is_chosen_by_name(hub):
    parts = [f"big/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    names = ["m.Q4_K_M.gguf", "m.Q4_K.gguf", "m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", *parts]
    hub.revisions["main"] = {name: name.encode() for name in names} | {"config.json": b"{}"}
    assert "m.Q4_K_M.gguf" in refusal(locate_model, REPOSITORY)
    assert "no GGUF file for Q2_K" in refusal(locate_model, f"{REPOSITORY}:Q2_K")
    for choice, expected in {"q4_k": ["m.Q4_K.gguf"], "F16": ["m-F16.gguf"], "Q8_0": parts}.items():
        hub.downloads.clear()
        assert locate_model(f"{REPOSITORY}:{choice}").read_text() == expected[0]
        assert hub.fetched == set(expected)


def test_weights_may_come_from_another_folder(hub, tmp_path):
    (tmp_path / "weights").mkdir()
    assert "--weights-cache-override" in refusal(locate_model, REPOSITORY, weights_override=tmp_path / "weights")
    (tmp_path / "weights" / "model.safetensors").write_bytes(hub.revisions["main"]["model.safetensors"])
    assert load(locate_model(REPOSITORY, weights_override=tmp_path / "weights")).config.family == "llama"
    assert "model.safetensors" not in hub.fetched
    assert len(list((tmp_path / "weights").iterdir())) == 1


def test_local_paths_never_reach_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = copy_fixture("gguf-llama3-tied", tmp_path)
    assert locate_model(f"{folder.name}/") == folder / "model-Q8_0.gguf"
    (folder / "model-F16.gguf").touch()
    assert "several GGUF" in refusal(locate_model, folder.name)
    assert locate_model(f"{folder.name}:f16") == folder / "model-F16.gguf"
    for absent in (str(tmp_path / "absent"), "./absent", "a/b/c", "models/absent.gguf", "~nobody-at-all/x"):
        assert "does not exist" in refusal(locate_model, absent)
    assert hub.requests == []


@pytest.mark.parametrize("asked_as_adapter", [True, False], ids=["by us", "by TGI's launcher"])
def test_an_adapter_is_fetched_at_its_revision_and_then_found_offline(hub, monkeypatch, asked_as_adapter):
    needed = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    hub.revisions["v2"] = needed | {"adapter_model.bin": b"old", "optimizer.pt": b"large", "config.json": b"{}"}
    folder = locate_model(REPOSITORY, "v2", adapter=asked_as_adapter)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == needed
    assert "holds no adapter" in refusal(lambda: locate_model(REPOSITORY, adapter=True))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert locate_model(REPOSITORY, "v2", adapter=True) == folder


def test_an_index_that_is_left_over_in_a_repository_is_passed_over(hub):
    files = hub.revisions["main"]
    files["model-00001-of-00001.safetensors"] = files.pop("model.safetensors")
    files["model.safetensors.index.json"] = b'{"weight_map": {"lm_head.weight": "model-00001-of-00004.safetensors"}}'
    assert load(locate_model(REPOSITORY)).config.family == "llama"
    hub.requests.clear()
    assert locate_model(REPOSITORY) and hub.requests == []


def test_a_repository_may_lack_parts_that_only_its_index_counts(hub):
    files, parts = hub.revisions["main"], [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    files[parts[0]] = files.pop("model.safetensors")
    places = {name: parts[place % 2] for place, name in enumerate(load_bytes(files[parts[0]]))}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    assert load(locate_model(REPOSITORY)).config.family == "llama"
    hub.requests.clear()
    assert locate_model(REPOSITORY) and hub.requests == []
    index = json.dumps({"weight_map": places | {"lm_head.weight": parts[1]}}).encode()
    hub.revisions["v2"] = files | {"model.safetensors.index.json": index}
    assert f"lacks {parts[1]}" in refusal(locate_model, REPOSITORY, "v2")


def test_an_adapter_that_is_named_after_its_base_is_not_taken_for_it(hub, tmp_path, monkeypatch):
    folder = tmp_path / "adapters/gpt2"
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "gpt2"}')
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in refusal(lambda: find_model(str(folder), with_base=True))


@pytest.mark.parametrize("cached_without_tokenizer", [False, True])
def test_an_adapter_as_the_model_brings_its_base_and_its_tokenizer(hub, monkeypatch, cached_without_tokenizer):
    norm = torch.arange(float(len(load_bytes(hub.revisions["main"]["model.safetensors"])["model.norm.weight"])))
    hub.revisions["v2"] = {
        "adapter_config.json": json.dumps({"base_model_name_or_path": REPOSITORY}).encode(),
        "adapter_model.safetensors": save_bytes({"base_model.model.model.norm.weight": norm}),
        "tokenizer.model": b"its own",
    }
    if cached_without_tokenizer:
        locate_model(REPOSITORY, "v2", adapter=True)
    found = find_model(REPOSITORY, "v2", with_base=True)
    assert check_model(kvargs(found.path), found.headers).problems == [] and "model.safetensors" not in hub.fetched
    fetched = found.complete()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for folder in (fetched, locate_model(REPOSITORY, "v2", with_base=True)):
        assert torch.equal(values(load(folder), "norm").flatten(), norm)
        assert [path.read_bytes() for path in folder.glob("tokenizer*")] == [b"its own"]


@pytest.mark.parametrize(("model_type", "needs_code"), [("llama", False), ("novel", True)])
def test_code_is_fetched_only_for_a_model_without_a_family(hub, model_type, needs_code):
    edit_config(hub, model_type=model_type, auto_map={"AutoModelForCausalLM": "modeling.Novel"})
    hub.revisions["main"]["modeling.py"] = b"raise SystemExit"
    assert (find_model(REPOSITORY).path / "modeling.py").exists() == needs_code
    if needs_code:
        assert "--trust-remote-code" in refusal(locate_model, REPOSITORY)


@pytest.mark.parametrize("file", ["medusa_lm_head.safetensors", "medusa_lm_head.pt", "model.safetensors"])
def test_a_speculator_brings_the_main_revision_of_its_base(hub, monkeypatch, tmp_path, file):
    base = AutoModelForCausalLM.from_pretrained(FIXTURES / "llama3-tied")
    heads = speculators.Medusa(base, file=file) if "medusa" in file else speculators.Mlp(base)
    hub.revisions["v2"] = files_of(heads.save(tmp_path / "heads", REPOSITORY)) | {"optimizer.pt": b"large"}
    found = find_model(REPOSITORY, "v2", with_base=True)
    assert check_model(kvargs(found.path), found.headers).problems == []
    assert [name for name, _ in hub.downloads if name.endswith((".pt", ".safetensors"))] == [file]
    fetched = found.complete()
    hub.requests.clear()
    for folder in (fetched, locate_model(REPOSITORY, "v2", with_base=True)):
        assert load(folder).speculator.draft_length == speculators.HEADS
        assert commit_of("main") in str((folder / "config.json").readlink())
    assert hub.requests == []
    command = router_command(Options(model_id=REPOSITORY), fetched, tmp_path / "socket", {})
    assert commit_of("v2") in " ".join(command)  # for /info


def test_download_weights_fetches_a_speculators_base_unasked(hub, tmp_path):
    heads = speculators.Medusa(AutoModelForCausalLM.from_pretrained(FIXTURES / "llama3-tied"))
    hub.revisions["v2"] = files_of(heads.save(tmp_path / "heads", REPOSITORY))
    command = [sys.executable, "-m", "tgi_adapter", "download-weights", REPOSITORY, "--revision", "v2"]
    subprocess.run(command, env=os.environ | {"HF_ENDPOINT": hub.url}, check=True, timeout=120)
    assert hub.fetched >= {heads.file, "model.safetensors", "tokenizer.json"}
