"""`download-weights`, `check` and `export-tokenizer`, as processes."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.backends.hub.mock_hub import MockHub, files_of
from tests.launcher.running import BIN, LLAMA, Running
from tests.support.fixtures import FIXTURES, cases
from tests.support.server import free_port


def run(*arguments, **environ):
    with Running([BIN / "text-generation-server", *arguments], environ) as command:
        return command.process.wait(120), command.log


@pytest.mark.parametrize(("variable", "layout"), [("HF_HOME", "."), ("HUGGINGFACE_HUB_CACHE", "hub")])
def test_a_model_cached_by_another_image_is_found_with_tgis_arguments(tmp_path, variable, layout):
    repository = tmp_path / layout / "models--org--model"
    snapshot = shutil.copytree(LLAMA, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text("a" * 40)
    arguments = (
        "--extension .safetensors --logger-level INFO --json-output --revision v2 --trust-remote-code --merge-lora"
    )
    status, log = run("download-weights", "org/model", *arguments.split(), **{variable: str(tmp_path)})
    assert status == 0
    assert str(snapshot) in json.loads(log)["text"]


def test_serve_refuses_in_one_record_that_tgis_launcher_reads():
    status, log = run("serve", LLAMA, "--sharded", "--dtype", "int3", "--logger-level", "WARN", "--json-output")
    record = json.loads(log)
    assert (status, record["record"]["level"]["name"]) == (1, "ERROR")
    assert "--dtype" in record["text"]


def test_check_takes_the_launchers_flags_and_variables():
    flags = "--num-shard 2 --trust-remote-code --mode= --max-input-length 1024 --max-total-tokens 2048 --kernels cpu"
    status, log = run("check", FIXTURES / "baichuan-13b", *flags.split(), "--json", MAX_BATCH_TOTAL_TOKENS="10000")
    report = json.loads(log)
    assert (status, report["family"], report["problems"], len(report["rank_bytes"])) == (0, "baichuan", [], 2)
    assert (report["limits"]["slots"], report["limits"]["max_seq_length"], report["kvargs"]["mode"]) == (
        10000,
        2048,
        [],
    )


def test_check_names_the_flag_to_change():
    status, log = run("check", LLAMA, "--kernels", "cpu", "--max-batch-total-tokens", 4 * 10**9)
    assert status == 1
    assert "--max-batch-total-tokens 4000000000 does not fit" in log


@pytest.fixture
def hub(tmp_path):
    with MockHub() as server:
        server.revisions["main"] = files_of(LLAMA)
        server.environ = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path)}
        yield server
        server.shutdown()


def test_check_takes_a_hub_id_and_downloads_no_weights(hub):
    status, log = run("check", "org/model", "--kernels", "cpu", "--json", **hub.environ)
    assert (status, json.loads(log)["family"], json.loads(log)["problems"]) == (0, "llama", [])
    hub.revisions["bin"] = files_of(FIXTURES / "baichuan-7b")
    status, log = run("check", "org/model", "--revision", "bin", **hub.environ)
    assert (status, "download-weights" in log) == (1, True)
    assert hub.fetched.isdisjoint({"model.safetensors", "pytorch_model.bin"})


def test_the_launcher_refuses_a_model_that_will_not_fit_before_downloading_it(hub):
    flags = f"--model-id org/model --hostname 127.0.0.1 --port {free_port()} --max-batch-total-tokens {4 * 10**9}"
    with Running([BIN / "text-generation-launcher", *flags.split(), "--kernels", "cpu"], hub.environ) as launcher:
        assert (launcher.process.wait(120), "does not fit" in launcher.log) == (1, True)
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def test_export_tokenizer(tmp_path):
    assert run("export-tokenizer", FIXTURES / "baichuan-13b", tmp_path / "out")[0] == 0
    case = cases(FIXTURES / "baichuan-13b")[1]
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode(case["prompt"]).ids == case["input_ids"]


def test_a_stray_mode_variable_is_a_warning_and_a_bad_flag_an_error():
    status, log = run("check", LLAMA, "--kernels", "cpu", MODE="production")
    assert (status, log.count("Ignoring 'production'")) == (0, 1)
    for command in ("check", "serve"):
        status, log = run(command, LLAMA, "--mode", "production")
        assert (status, "Unknown --mode 'production'" in log) == (1, True)
