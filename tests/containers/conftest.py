import os
import shutil
import subprocess

import pytest
import yaml

from tests.containers import images
from tests.containers.engine import DEPLOY, ROOT, Stack
from tests.containers.model import LLAMA
from tests.deploy.test_compose import HAS_COMPOSE

WGET = "RUN apt-get update && apt-get install -y --no-install-recommends wget"
HUB = """
import pathlib, signal, mock_hub
hub = mock_hub.MockHub(("0.0.0.0", 8000))
hub.revisions["main"] = {path.name: path.read_bytes() for path in pathlib.Path("/model").iterdir()}
signal.pause()
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if "containers" in item.path.parts:
            item.add_marker(pytest.mark.timeout(600, func_only=True))  # not the builds, which take minutes at first


@pytest.fixture(scope="session")
def new_tag():
    """Names an image until the session ends. Its layers stay, as the next build's cache."""
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True, check=False).returncode:
        pytest.exit("No Docker engine answers. Start one, or set DOCKER_HOST.", 1)
    if not HAS_COMPOSE:
        pytest.exit("docker-compose 2 or later is needed. `.ci/run` shows how to install it.", 1)
    tags = []

    def name(image):
        tags.append(f"{images.LABEL}/{image}:{os.getpid()}")
        return tags[-1]

    yield name
    subprocess.run(["docker", "rmi", "--no-prune", *reversed(tags)], capture_output=True, check=False)


@pytest.fixture(scope="session")
def cpu_image(new_tag):
    return images.build_target("cpu", new_tag("cpu"))


@pytest.fixture(scope="session")
def cuda_image(new_tag):
    return images.build_target("cuda", new_tag("cuda"))


def _installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="session")
def traefik_image(new_tag):
    return images.build_stand_in(new_tag("traefik"), images.BASE, _installed("traefik"), "traefik", WGET)


@pytest.fixture(scope="session")
def prometheus_image(new_tag):
    defaults = '["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]'
    steps = (WGET, "RUN install -d -o nobody /prometheus", "USER nobody")
    program = _installed("prometheus")
    return images.build_stand_in(new_tag("prometheus"), images.BASE, program, "prometheus", *steps, command=defaults)


@pytest.fixture
def shipped(cpu_image, tmp_path):
    """A stack of deploy/ on the images under test. Its model comes from a mock Hub in a further container."""

    def stack(name, variables=(), **changes):
        file = DEPLOY / f"compose.{name}.yaml"
        services = {}
        for service, spec in yaml.safe_load(file.read_text())["services"].items():
            services[service] = {"healthcheck": {"interval": "2s"}} | changes.get(service, {})
            if spec.get("image", "lightshard:cpu") == "lightshard:cpu":
                environment = {"HF_ENDPOINT": "http://hub:8000", "DTYPE": "float32"}
                environment |= services[service].get("environment", {})
                ready = {"hub": {"condition": "service_healthy"}}
                services[service] |= {"image": cpu_image, "environment": environment, "depends_on": ready}
        services["hub"] = {
            "image": cpu_image,
            "entrypoint": ["python", "-c", HUB],
            "volumes": [f"{LLAMA}:/model:ro", f"{ROOT}/tests/backends/hub/mock_hub.py:/mock_hub.py:ro"],
            "healthcheck": {"test": ["CMD", "curl", "-s", "http://127.0.0.1:8000/"], "interval": "1s"},
        }
        return Stack(file, tmp_path, services, {"MODEL_ID": "org/model", **dict(variables)})

    return stack


@pytest.fixture
def written_for_tgi(cpu_image, tmp_path):
    """A stack as TGI's users write it, with only the image changed."""

    def stack(port=80, **spec):
        service = {"image": cpu_image, "command": ["--model-id", "/model"], "volumes": [f"{LLAMA}:/model:ro"]}
        service |= {"ports": [f"${{LISTEN}}:{port}"], **spec}
        file = tmp_path / "compose.yaml"
        file.write_text(yaml.safe_dump({"services": {"tgi": service}}))
        return Stack(file, tmp_path, {"tgi": {}})

    return stack
