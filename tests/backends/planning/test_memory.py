"""Limits, and the report that explains them."""

import json
import subprocess
import sys

import pytest

from tests.backends.checkpoints.folders import FIXTURES, copy_fixture, kvargs, load, refusal
from tgi_backends.common.cgroups import available_memory
from tgi_backends.planning import check, gpus
from tgi_backends.planning.memory import cpu_memory, fit_cache, fit_limits, rank_memory, slot_bytes
from tgi_backends.planning.shares import share_of

LLAMA = FIXTURES / "llama3-tied"
SLOT = 3 * 2 * 2 * 16 * 2  # layers x (keys, values) x KV heads x head size x 16 bits


def limits(folder, room, **given):
    """The limits with memory left for `room` slots."""
    checkpoint, parsed = load(folder), kvargs(folder, **given)
    rank = cpu_memory(checkpoint, parsed, 0)
    return fit_limits(checkpoint, parsed, rank.weights + rank.working + room * rank.per_slot)


@pytest.fixture
def long_llama(tmp_path):
    return copy_fixture("llama3-tied", tmp_path, max_position_embeddings=131072)


def test_slot_bytes_follow_the_format():
    checkpoint = load(LLAMA)
    sizes = [
        slot_bytes(checkpoint.spec, share_of(checkpoint, 0, 1), "bfloat16", kind) for kind in (None, "fp8_e5m2", "int8")
    ]
    assert sizes == [SLOT, SLOT // 2, SLOT // 2 + 3 * 2 * 2 * 4]


@pytest.mark.parametrize(
    ("path", "dtype", "ratio"),
    [
        (LLAMA / "model.safetensors", None, 1),
        (LLAMA / "model.safetensors", "float32", 2),
        (FIXTURES / "gguf-llama3-tied" / "model-Q8_0.gguf", "float32", 1),
    ],
)
def test_weights_take_what_the_file_does(path, dtype, ratio):
    checkpoint, parsed = load(path.parent), kvargs(path.parent, data_type=dtype, world_size=2)
    total = sum(rank_memory(checkpoint, parsed, rank).weights for rank in range(2))
    assert total == pytest.approx(ratio * path.stat().st_size, rel=0.02)


def test_a_cpu_counts_the_scales_of_int16():
    checkpoint, parsed = load(LLAMA), kvargs(LLAMA, data_type="float16")
    plain, scaled = rank_memory(checkpoint, parsed, 0), cpu_memory(checkpoint, parsed, 0)
    shapes = [tensor.shape for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2]
    assert scaled.weights - plain.weights == sum(4 * rows * -(-columns // 128) for rows, columns in shapes)
    assert scaled.per_slot == SLOT + 3 * 2 * 2 * 4


def test_an_unset_pool_is_ample_but_bounded(long_llama):
    assert limits(LLAMA, 10**7).slots == 65536
    fitted = limits(long_llama, 10**7)
    assert (fitted.slots, fitted.max_seq_length, fitted.notes) == (262144, 131072, ())
    assert fit_cache(load(LLAMA), kvargs(LLAMA), 10**7).slots == 10**7


def test_a_long_context_is_cut_to_what_fits_and_says_so(long_llama):
    fitted = limits(long_llama, 10000)
    assert 5000 < fitted.max_seq_length == fitted.slots < 10000
    assert str(fitted.max_seq_length) in fitted.notes[0] and "131072" in fitted.notes[0]


def test_set_limits_are_kept_or_refused_by_flag(long_llama):
    assert limits(long_llama, 10000, max_seq_length=10000).max_seq_length == 10000
    assert limits(long_llama, 10000, max_total_token_num=10000).slots == 10000
    assert "--max-total-tokens 10001" in refusal(limits, long_llama, 10000, max_seq_length=10001)
    assert "--max-batch-total-tokens 10001" in refusal(limits, long_llama, 10000, max_total_token_num=10001)
    assert "--dtype" in refusal(limits, long_llama, -1, data_type="float32")
    assert "--num-shard" in refusal(fit_cache, load(LLAMA), kvargs(LLAMA), 0)


def test_a_sequence_is_no_longer_than_a_set_pool():
    assert limits(LLAMA, 10**6, max_total_token_num=300, max_seq_length=5120).max_seq_length == 300


def test_a_length_past_the_models_is_served_with_a_note():
    assert "2048" in limits(LLAMA, 10**6, max_seq_length=3000).notes[0]


def test_beacon_is_sized_by_its_compressed_length():
    fitted = limits(FIXTURES / "beacon-llama", 10**6, max_total_token_num=144)
    assert (fitted.max_seq_length, fitted.notes) == (800, ())


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "8000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 5000\ninactive_file 2000\nactive_file 1000\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/not/mounted\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "8000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 3000\n",
        },
    ],
)
def test_a_control_group_limits_memory_but_its_page_cache_is_free(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 4000


def test_the_report_describes_a_good_model():
    checked = check.check_model(kvargs(FIXTURES / "baichuan-13b", world_size=3, device="cpu", max_total_token_num=999))
    found = json.loads(checked.to_json())
    assert (found["family"], found["variant"], found["problems"]) == ("baichuan", "13b", [])
    assert [rank["per_slot"] for rank in found["rank_bytes"]] == [2 * 2 * heads * (16 * 2 + 4) for heads in (3, 3, 4)]
    assert found["limits"]["slots"] == found["kvargs"]["max_total_token_num"] == 999
    assert "baichuan 13b" in checked.to_text() and "ALiBi" in checked.to_text()


def test_the_report_lists_every_bad_tensor(tmp_path):
    checked = check.check_model(kvargs(copy_fixture("llama3-tied", tmp_path, num_hidden_layers=2, vocab_size=9)))
    tensors = json.loads(checked.to_json())["tensors"]
    assert (len(tensors["surplus"]), len(tensors["misshapen"]), len(checked.problems)) == (9, 1, 2)
    assert "does not exist" in check.check_model(kvargs(tmp_path / "absent")).to_text()


def test_a_model_for_a_gpu_is_sized_by_the_gpus_memory(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-a, 1000, 0'\necho '1, GPU-b, 1000, 900'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_torch_has_cuda", lambda: True)
    monkeypatch.setattr(check, "available_memory", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    checked = check.check_model(kvargs(LLAMA, mem_fraction=0.5))
    assert (checked.device, checked.free_bytes, checked.problems) == ("cuda", 400 << 20, [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "--num-shard" in check.check_model(kvargs(LLAMA)).problems[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check.check_model(kvargs(LLAMA)).device == "cpu"


def test_checking_a_model_does_not_import_torch():
    script = (
        "import sys; from tgi_backends.options import kvargs; from tgi_backends.planning import check\n"
        "for path in sys.argv[1:]: assert not check.check_model(kvargs.Kvargs(path)).problems\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, LLAMA, FIXTURES / "gguf-llama3-tied"], check=True)
