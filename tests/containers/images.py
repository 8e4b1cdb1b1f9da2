"""The images that the stacks need, built without a registry."""

import functools
import shutil
import subprocess
import sys
import tempfile
import threading
import tomllib
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.containers.engine import ROOT, docker

# It and the untagged layers above it are the build's cache. They inherit its label.
BASE = "lightshard-test/base"
LABEL = "lightshard-test"
WHEELS = ROOT / "build/wheels"
# Fixed, since a build argument that changed would void the cached layers.
WHEELS_ADDRESS = ("127.0.0.1", 28471)


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def make_base():
    if docker("images", "--quiet", BASE):
        return
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True, stdout=subprocess.DEVNULL)
        for unwanted in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man"):
            shutil.rmtree(root / unwanted)  # as Debian's slim image does
        subprocess.run(["tar", "-C", root, "-cf", f"{root}.tar", "."], check=True)
        changes = (f"LABEL {LABEL}=1", "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        docker("import", *(f"--change={change}" for change in changes), f"{root}.tar", BASE)


def download_wheels():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*settings["project"]["dependencies"], *settings["build-system"]["requires"]]
    wanted += [each for extra in settings["project"]["optional-dependencies"].values() for each in extra]
    stamp, pins = WHEELS / "wanted.txt", f"{wanted}\n{(ROOT / 'constraints.txt').read_text()}"
    if not stamp.exists() or stamp.read_text() != pins:
        options = ["--quiet", "--python-version=3.11", "--only-binary=:all:", "-c", ROOT / "constraints.txt"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "--dest", WHEELS, *wanted], check=True)
        stamp.write_text(pins)


@contextmanager
def serve_wheels():
    download_wheels()
    handler = functools.partial(QuietHandler, directory=WHEELS)
    with ThreadingHTTPServer(WHEELS_ADDRESS, handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield "http://{}:{}/".format(*WHEELS_ADDRESS)
        finally:
            server.shutdown()


def build_target(target, tag):
    make_base()
    with serve_wheels() as url:
        arguments = {"BASE_IMAGE": BASE, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": url}
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        options += ["--force-rm", "--network=host", f"--target={target}", f"--tag={tag}"]
        docker("build", *options, "--file", ROOT / "deploy/Dockerfile", ROOT)
    return tag


def build_stand_in(tag, base, program, name, *steps, command="[]"):
    """Another project's image, as far as the stacks use it: this machine's copy of its program."""
    make_base()
    lines = [f"FROM {base}", *steps, f"COPY {name} /usr/local/bin/", f'ENTRYPOINT ["{name}"]', f"CMD {command}"]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(program, Path(folder, name))
        Path(folder, "Dockerfile").write_text("\n".join(lines))
        docker("build", "--force-rm", "--network=host", f"--tag={tag}", folder)
    return tag
