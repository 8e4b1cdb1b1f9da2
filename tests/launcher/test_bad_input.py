"""Each bad start ends non-zero with one message, and leaves nothing behind."""

import json
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.launcher.running import LLAMA, Launcher
from tgi_launcher.addresses import private_folder
from tgi_launcher.errors import LaunchError


def refusal(model, *flags, **environ):
    with Launcher(model, *flags, environ=environ) as launcher:
        assert launcher.process.wait(120) == 1, launcher.log
        assert len(launcher.errors()) == 1, launcher.log
        assert launcher.sockets() == []
        return launcher.errors()[0], launcher.log


def refused_before_any_shard(model, *flags):
    message, log = refusal(model, "--num-shard", 2, *flags)
    assert "Starting" not in log
    return message


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(LLAMA, tmp_path / "a {model} <b>", copy_function=shutil.copyfile)


def test_missing_folder(tmp_path):
    assert str(tmp_path / "absent") in refused_before_any_shard(tmp_path / "absent")


@pytest.mark.parametrize(
    ("code", "message"), [("GatedRepo", "org/model is gated"), ("RevisionNotFound", "org/model has no revision 'v2'")]
)
def test_a_hub_that_refuses_got_the_token_under_its_old_name(tmp_path, code, message):
    seen = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(403 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environ = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "", "HF_HOME": str(tmp_path)}
        error, log = refusal("org/model", "--revision", "v2", HF_TOKEN="", HF_API_TOKEN="hf_secret", **environ)
        hub.shutdown()
    assert message in error
    assert ("/api/models/org/model/revision/v2", "Bearer hf_secret") in seen
    assert "hf_secret" not in log


def test_offline_without_a_copy(tmp_path):
    assert "unset HF_HUB_OFFLINE" in refused_before_any_shard("org/model", "--huggingface-hub-cache", tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel", "architectures": ["NovelForCausalLM"]}, "NovelForCausalLM"),
        ({"num_hidden_layers": 4}, r"model\.layers\.3\."),
    ],
)
def test_config_that_does_not_match(model, changes, message):
    (model / "config.json").write_text(json.dumps(json.loads((LLAMA / "config.json").read_text()) | changes))
    assert re.search(message, refused_before_any_shard(model))


def test_weights_cut_short(model):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert "model.safetensors" in refused_before_any_shard(model)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mode triton_typo", "triton_typo.*triton_int8kv"),
        ("--dtype int3", "--dtype.*bfloat16"),
        ("--kernels cpu --max-batch-total-tokens 4000000000", "--max-batch-total-tokens 4000000000 does not fit"),
        ("--kernels cpu --max-input-length 5000", "5000.*2047"),
        ("--router /absent/router", "--router /absent/router"),
        (f"--shard-uds-path /tmp/{'x' * 120}", "shorter --shard-uds-path"),
    ],
)
def test_bad_flag(flags, message):
    assert re.search(message, refused_before_any_shard(LLAMA, *flags.split()))


def test_names_that_the_system_rejects():
    assert "xxx" in refused_before_any_shard("/" + "x" * 300)
    assert "--master-addr" in refused_before_any_shard(LLAMA, "--master-addr", "a..b")


def test_no_folder_for_sockets(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr("tempfile._candidate_tempdir_list", list)
    with pytest.raises(LaunchError, match="TMPDIR"):
        private_folder()


@pytest.mark.parametrize("flag", ["--port", "--master-port"])
def test_port_in_use(flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        message = refused_before_any_shard(LLAMA, flag, port, "--master-addr", "127.0.0.1")
    assert re.search(f"{port} is already in use.* {flag}", message)


def test_another_servers_socket_is_left_alone(tmp_path):
    with socket.create_server(str(tmp_path / "s-0"), family=socket.AF_UNIX):
        assert "--shard-uds-path" in refused_before_any_shard(LLAMA, "--shard-uds-path", tmp_path / "s")
        assert (tmp_path / "s-0").is_socket()


def test_a_fault_that_every_rank_meets_is_told_once(tmp_path):
    for rank in range(2):
        (tmp_path / f"s-{rank}").write_text("someone's file")
    message, _ = refusal(LLAMA, "--num-shard", 2, "--shard-uds-path", tmp_path / "s")
    assert "is not a socket" in message
    assert (tmp_path / "s-0").read_text() == "someone's file"
