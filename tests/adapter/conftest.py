import os

import pytest

from tests.launcher.running import BIN, LLAMA, Running


@pytest.fixture(scope="package")
def shard():
    """One rank in float32, started with the arguments and variables of TGI v3.3.7's launcher and the fork's --mode."""
    arguments = "--uds-path tmp/shard --logger-level INFO --json-output --trust-remote-code --dtype float32 --mode="
    arguments += " --otlp-service-name text-generation-inference.router --max-input-tokens 2047"
    environ = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": "29500",
        "CUDA_MEMORY_FRACTION": "1",
        "CUDA_GRAPHS": "1,2,4,8,16,32",
        "HF_HUB_ENABLE_HF_TRANSFER": "1",
        "ATTENTION": "flashinfer",
        "PREFIX_CACHING": "true",
        "MAX_TOTAL_TOKENS": "2048",
        "PATH": os.environ["PATH"],
    }
    with Running([BIN / "text-generation-server", "serve", LLAMA, *arguments.split()], environ) as running:
        running.socket = running.tmp / "shard-0"
        yield running.wait_until(running.socket.exists, "the socket")
        running.process.terminate()
        assert (running.process.wait(60), running.sockets(), running.errors()) == (0, [], [])
