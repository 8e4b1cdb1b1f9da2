"""The router gives back the memory that large requests took."""

import platform

import psutil
import pytest

from benchmarks.soak.large import refused_requests
from tests.router.test_faults import scripted


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have their own rules")
def test_large_requests_leave_little_behind():
    with scripted(program="from tgi_router.cli import main; main()") as router:
        process = psutil.Process(router.process.pid)
        before = process.memory_info().rss
        for path, body, status in refused_requests():
            assert (
                router.http.post(path, content=body, headers={"content-type": "application/json"}).status_code == status
            )
        assert router.http.post("/tokenize", json={"inputs": "The ferry leaves at 9, é. " * 4000}).is_success
        assert (process.memory_info().rss - before) >> 20 < 20
