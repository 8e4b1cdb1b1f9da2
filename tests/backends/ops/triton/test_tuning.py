"""The tuner, with a stopwatch that gives scripted times."""

from itertools import count

import pytest
import torch

pytest.importorskip("triton")

from tgi_backends.common.errors import LoadError
from tgi_backends.ops.triton import tuning
from tgi_backends.ops.triton.tuning import Trial, Tuner

TIMES = {"usual": 10, "nearly the same": 9.9, "fast": 5, "wrong": 1, "idle": 1, "broken": 1, "fatal": 1}
EVERY_KIND = ["usual", "fast", "idle", "wrong", "broken"]


class Bench:
    """A stopwatch, and the kernels that it times."""

    def __init__(self, gpu="H100"):
        self.gpu, self.ran, self.has_crashed = gpu, [], False
        self.tuner = Tuner(torch.device("cpu"), self)

    def describe_gpu(self):
        return self.gpu

    def milliseconds(self, call):
        call()
        return TIMES[self.ran[-1][1]]

    def check_gpu(self):
        if self.has_crashed:
            raise RuntimeError("an illegal memory access")

    def choose(self, candidates, shape="matmul", rows=1):
        expected, out = torch.arange(1.0, 7).view(2, 3), torch.zeros(2, 3)

        def run(name):
            self.ran.append((shape, name))
            self.has_crashed |= name == "fatal"
            if name in ("broken", "fatal"):
                raise RuntimeError("cannot launch")
            return out if name == "idle" else out.copy_(expected * (1.1 if name == "wrong" else 1))

        return self.tuner.choose(shape, candidates, lambda: Trial(run, expected), rows)

    def start(self, candidates):
        self.choose(candidates)
        self.tuner.tune()
        return self.choose(candidates)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KERNEL_TUNING", raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("candidates", "winner"),
    [(EVERY_KIND, "fast"), (["usual", "nearly the same"], "usual"), (["wrong", "usual"], "usual")],
)
def test_the_fastest_correct_candidate_wins(candidates, winner):
    bench = Bench()
    assert (bench.choose(candidates), bench.ran) == (candidates[0], [])
    assert bench.start(candidates) == winner


def test_the_choice_is_kept_for_the_same_gpu():
    Bench().start(EVERY_KIND)
    again = Bench()
    assert (again.start(EVERY_KIND), again.ran) == ("fast", [])
    assert Bench("L4").choose(EVERY_KIND) == "usual"


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"fas", None])
def test_a_lost_or_corrupt_cache_is_timed_again(cache, damage):
    Bench().start(EVERY_KIND)
    (file,) = (path for path in cache.rglob("*") if path.is_file())
    file.unlink() if damage is None else file.write_bytes(damage)
    again = Bench()
    assert again.start(EVERY_KIND) == "fast"
    assert again.ran


@pytest.mark.parametrize(("value", "winner"), [("off", "usual"), (" OFF\r", "usual"), ("0", "usual"), ("", "fast")])
def test_the_variable_pins_the_choice_whatever_is_cached(monkeypatch, value, winner):
    Bench().start(EVERY_KIND)
    monkeypatch.setenv("KERNEL_TUNING", value)
    assert Bench().start(EVERY_KIND) == winner


def test_a_bad_value_of_the_variable_is_named(monkeypatch):
    monkeypatch.setenv("KERNEL_TUNING", "fast")
    with pytest.raises(LoadError, match="KERNEL_TUNING in the environment is 'fast'"):
        Bench()


def test_decoding_shapes_come_first_and_what_time_leaves_is_timed_at_the_next_start(monkeypatch):
    def start():
        clock = count(0, 20)  # each candidate takes 20 seconds
        monkeypatch.setattr(tuning, "monotonic", lambda: next(clock))
        bench, shapes = Bench(), (("prompt", 512), ("decode", 1))
        for shape, rows in shapes:
            bench.choose(["usual", "fast"], shape, rows)
        bench.tuner.tune()
        return [bench.choose(["usual", "fast"], shape, rows) for shape, rows in shapes]

    assert [start(), start()] == [["usual", "fast"], ["fast", "fast"]]


def test_a_candidate_that_crashes_the_gpu_stops_only_one_start():
    with pytest.raises(LoadError, match=r"`fatal`.*illegal memory access.*Start again"):
        Bench().start(["usual", "fatal"])
    assert Bench().start(["usual", "fatal"]) == "usual"
