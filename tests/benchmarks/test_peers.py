import sys

import pytest

from benchmarks.load import Run
from benchmarks.peers import Comparison, Peer
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("text", "command", "workloads"),
    [
        ("serve --bind 127.0.0.1:{port}", "serve --bind 127.0.0.1:{port}", tuple(WORKLOADS)),
        (" Batch, long : serve {port}", "serve {port}", ("batch", "long")),
    ],
)
def test_a_command_may_name_its_workloads(text, command, workloads):
    assert Peer.parse("other", text) == Peer("other", command, workloads)


@pytest.mark.parametrize(("text", "cause"), [("bach: serve {port}", "name some of"), ("serve", "where to listen")])
def test_a_bad_peer_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        Peer.parse("other", text)


def test_a_peer_that_cannot_read_the_file_says_why(tmp_path):
    peer = Peer.parse("other", f"{sys.executable} -c 'import sys; sys.exit(sys.argv[1])' {{gguf}} {{port}}")
    with pytest.raises(SystemExit, match=r"other did not start:\n.*a b\.gguf"), peer.start(tmp_path / "a b.gguf"):
        pass


def test_the_ratio_is_to_the_fastest_peer_and_long_counts_every_token():
    ours, slow, fast = (Run(WORKLOADS["long"], seconds, 8000, 64) for seconds in (2, 8, 3))
    comparison = Comparison("F16", ours, {"slow": slow, "fast": fast})
    assert (ours.rate, comparison.best, comparison.ratio) == (4032, "fast", 1.5)
