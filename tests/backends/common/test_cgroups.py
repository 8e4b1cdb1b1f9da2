import pytest

from tgi_backends.common.cgroups import oom_kills

V1 = {"proc/self/cgroup": "4:memory:/docker/box\n0::/docker/box"}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.events": "max 9\noom 3\noom_kill 2"}, 2),
        (V1 | {"sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 1"}, 1),
        (V1, None),
        ({}, None),
    ],
)
def test_oom_kills(tmp_path, files, count):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert oom_kills(tmp_path) == count
