"""`pip install . text-generation` serves, with every dependency but torch at its lower bound."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from tokenizers import Tokenizer

from tests.backends.hub.mock_hub import REPOSITORY, MockHub, files_of
from tests.support.fixtures import FIXTURES, cases
from tests.support.server import Server
from tgi_backends.ops.cpu import _kernels

ROOT = Path(__file__).parents[2]
ASK = """
import json, sys
from text_generation import Client
url, prompt, count = sys.argv[1:]
client = Client(url, timeout=120)
whole = client.generate(prompt, max_new_tokens=int(count)).generated_text
*_, last = client.generate_stream(prompt, max_new_tokens=int(count))
print(json.dumps([whole, last.generated_text]))
"""

pytestmark = pytest.mark.slow


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, cwd="/")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def link_with_dependencies(requirement, folder):
    """Link an installed package, and all that it requires, into `folder`."""
    package = metadata.distribution(requirement.name)
    for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (folder / entry).is_symlink():
            (folder / entry).symlink_to(package.locate_file(entry))
    for needed in map(Requirement, package.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)):
            link_with_dependencies(needed, folder)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of a new environment. Torch and the compiled kernels, which take minutes, are this one's."""
    folder = tmp_path_factory.mktemp("install")
    home, borrowed = folder / "environment", folder / "borrowed"  # pip never changes what is outside the environment
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    borrowed.mkdir()
    link_with_dependencies(Requirement("torch"), borrowed)
    (packages / "borrowed.pth").write_text(str(borrowed))

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = [*project["dependencies"], *project["optional-dependencies"]["otlp"]]
    lowest = [bound.replace(">=", "==") for bound in bounds if Requirement(bound).name != "torch"]
    (folder / "lowest.txt").write_text("\n".join(lowest))
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-compile"]
    run(*pip, "--constraint", folder / "lowest.txt", "-Cwheel.cmake=false", f"{ROOT}[otlp]", "text-generation")
    shutil.copy(_kernels.__file__, packages / "tgi_backends/ops/cpu")
    found = run(home / "bin/python", "-c", "import tgi_router.telemetry.tracing as module; print(module.__file__)")
    assert Path(found.strip()).is_relative_to(home)
    return home / "bin"


def test_it_downloads_a_model_and_serves_the_client(programs, tmp_path):
    case, launcher = cases("llama3-tied")[0], programs / "text-generation-launcher"
    with MockHub() as hub:
        hub.revisions["main"] = files_of(FIXTURES / "llama3-tied")
        environ = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        with Server(REPOSITORY, "--dtype", "float32", "--kernels", "cpu", env=environ, launcher=launcher) as server:
            answers = run(programs / "python", "-c", ASK, server.url, case["prompt"], len(case["generated_ids"]))
            assert json.loads(answers) == [case["text"]] * 2

            schema = {"properties": {"a": {"enum": [2**60 + 1]}}, "required": ["a"]}
            chat = {
                "messages": [{"role": "user", "content": "Hello"}],
                "response_format": {"type": "json_object", "value": schema},
                "max_tokens": 60,
            }
            with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
                (choice,) = client.post("/v1/chat/completions", json=chat).json()["choices"]
                assert json.loads(choice["message"]["content"]) == {"a": 2**60 + 1}
                assert client.post("/generate", json={"inputs": "a", "parameters": {"top_p": 2}}).status_code == 422
                assert "tgi_request_success" in client.get("/metrics").text
            assert "Traceback" not in server.log
        hub.shutdown()


def test_it_reads_gguf_and_sentencepiece_files(programs, tmp_path):
    server = programs / "text-generation-server"
    assert "ready to serve" in run(server, "check", FIXTURES / "gguf-llama3-tied", "--kernels", "cpu")
    run(server, "export-tokenizer", FIXTURES / "baichuan-13b", tmp_path)
    case = cases("baichuan-13b")[1]
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(case["prompt"]).ids == case["input_ids"]
