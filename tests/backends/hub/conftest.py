import os
import socket
import time

import pytest
from huggingface_hub import constants, file_download

from tests.backends.hub.mock_hub import MockHub, files_of
from tests.support.fixtures import FIXTURES


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = MockHub()
    server.revisions["main"] = files_of(FIXTURES / "llama3-tied")
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    resolve = socket.getaddrinfo

    def resolve_only_the_mock(host, port, *arguments, **keywords):
        assert (host, port) == server.server_address
        return resolve(host, port, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_mock)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "data"))
    # The client reads HF_ENDPOINT once, when it is imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    for module in (constants, file_download):  # before release 1.0, the second has a copy
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between tries
    yield server
    server.shutdown()
    server.server_close()
