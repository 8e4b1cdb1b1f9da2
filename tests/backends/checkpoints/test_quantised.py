"""Reading quantised checkpoints, and quantising at load: each rank's weights, the memory counted, and the refusals."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.checkpoints.folders import ABSENT, FIXTURES, copy_fixture, edit_json, kvargs, load, refusal, values
from tests.backends.checkpoints.quantised_files import FORMS, Form, quantise_folder
from tests.support.tiny_models import make_model
from tgi_backends.checkpoints.quantised import coded
from tgi_backends.checkpoints.sources.stored import bytes_of
from tgi_backends.layers.builder import Builder
from tgi_backends.ops import interface, rounding
from tgi_backends.ops.reference import ReferenceOps, stack_dense
from tgi_backends.planning.check import check_model
from tgi_backends.planning.shares import share_of

CPU = torch.device("cpu")
GPTQ = FORMS["gptq act-order"]


def ranks_rows(checkpoint, role, size):
    ops = ReferenceOps(CPU, torch.float32)
    return [Builder(checkpoint, ops, SimpleNamespace(rank=rank, size=size), 1).rows(role) for rank in range(size)]


def joined(checkpoint, role, size):
    """A matrix as the ranks hold it between them."""
    parts = [stack_dense([rows], torch.float32, CPU) for rows in ranks_rows(checkpoint, role, size)]
    return torch.cat(parts, dim=1 if checkpoint.weights[role].columns_by else 0)


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(interface, "_WEIGHTS_PER_READ", 9000)
    monkeypatch.setattr(coded, "_WEIGHTS_PER_STRIPE", 20000)
    monkeypatch.setattr(rounding, "_WEIGHTS_PER_PASS", 5000)


@pytest.fixture
def gptq(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    return folder, quantise_folder(folder, GPTQ)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its widths are whole Q4_K blocks, a little short of them, and far from them."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 750, "num_hidden_layers": 1, "num_key_value_heads": 6}
    make_model(folder, "qwen2", **sizes)
    return folder


@pytest.mark.parametrize("name", FORMS)
def test_no_stored_weight_changes_its_value(name, tmp_path, small_pieces):
    folder = copy_fixture("baichuan-13b", tmp_path)
    floats = quantise_folder(folder, FORMS[name], lambda name: "embed" not in name)
    checkpoint = load(folder)
    for role in ("layers.1.q", "layers.1.v", "layers.0.o", "layers.0.up", "layers.1.down", "head"):
        spec = checkpoint.weights[role]
        expected = floats[spec.name][spec.first_row :][: spec.shape[0]]
        for size in (1, 3):
            assert torch.equal(joined(checkpoint, role, size), expected)


@pytest.mark.parametrize(
    ("name", "bits"), [("gptq", 4.4), ("nf4 nested", 4.5), ("awq", 5.5), ("int8 by row", 8.4), ("fp8 by row", 8.3)]
)
def test_stored_weights_stay_quantised(name, bits, tmp_path):
    make_model(tmp_path, "qwen2", hidden_size=128, intermediate_size=512, num_hidden_layers=1)
    quantise_folder(tmp_path, FORMS[name])
    held = ranks_rows(load(tmp_path), "layers.0.down", 2)
    assert sum(rows.read(0, rows.rows).nbytes for rows in held) <= 128 * 512 * bits / 8


@pytest.mark.parametrize("place", ["quantize_config.json", "tensors", "nowhere", "torch file", "weight_dict"])
def test_other_places_for_gptq_and_its_settings(gptq, place):
    (folder, floats), more = gptq, {}
    edit_json(folder / "config.json", quantization_config=ABSENT)
    if place == "tensors":
        rewrite(folder, lambda tensors: tensors.update(gptq_bits=torch.tensor([4]), gptq_groupsize=torch.tensor(64)))
    elif place == "nowhere":
        more = {"quantize": "GPTQ"}
    else:
        (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "desc_act": True}))
    if place == "torch file":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    elif place == "weight_dict":
        more = {"weight_dict": load_file(folder / "model.safetensors")}
    assert torch.equal(joined(load(folder, **more), "layers.0.down", 1), floats["model.layers.0.mlp.down_proj.weight"])


@pytest.mark.parametrize("flag", ["gptq", "marlin"])
def test_flags_that_serve_gptq(gptq, flag):
    assert "GPTQ INT4 in groups of 64" in check_model(kvargs(gptq[0], quantize=flag)).to_text()


def test_fp8_needs_no_settings_and_overrides_the_flag(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    floats = quantise_folder(folder, FORMS["fp8 by row"])
    edit_json(folder / "config.json", quantization_config=ABSENT)
    rewrite(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.k_scale": torch.tensor(0.1)}))
    checkpoint = load(folder, quantize="fp8")
    assert checkpoint.scheme is None
    assert torch.equal(joined(checkpoint, "layers.0.down", 2), floats["model.layers.0.mlp.down_proj.weight"])


def test_an_unfilled_g_idx_means_no_act_order(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    floats = quantise_folder(folder, Form("gptq", 4, 32))
    rewrite(folder, lambda tensors: tensors["model.layers.0.mlp.down_proj.g_idx"].zero_())
    assert torch.equal(joined(load(folder), "layers.0.down", 1), floats["model.layers.0.mlp.down_proj.weight"])


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("qzeros", None),
        ("scales", None),
        ("qweight", lambda words: words[1:]),
        ("qweight", torch.Tensor.float),
        ("scales", lambda scales: scales[:, 1:]),
        ("scales", lambda scales: scales[:0]),
        ("scales", lambda scales: scales[0, 0]),
        ("g_idx", lambda groups: groups[1:]),
        ("g_idx", lambda groups: groups + 1),
        ("g_idx", lambda groups: groups - 1),
    ],
)
def test_a_bad_part_is_named(gptq, part, change):
    name = f"model.layers.1.mlp.down_proj.{part}"
    rewrite(gptq[0], lambda tensors: tensors.update({name: change(tensors[name])}) if change else tensors.pop(name))
    (problem,) = check_model(kvargs(gptq[0])).problems
    assert part in problem and "layers.1.mlp.down_proj" in problem


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "exl2"}, "exl2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({"quant_method": "gptq", "bits": 3}, "bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 2}}}}, "num_bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_are_refused_with_the_alternatives(tmp_path, settings, named):
    message = refusal(load, copy_fixture("llama3-tied", tmp_path, quantization_config=settings))
    assert all(word in message for word in (named, "GPTQ", "eetq"))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"quantize": "exl2"}, ("--quantize", "exl2", "GPTQ", "bitsandbytes-nf4")),
        ({"quantize": "int3"}, ("--quantize", "int3", "eetq")),
        ({"quantize": "awq"}, ("--quantize awq", "is not", "eetq")),
        ({"quantize": "fp8", "mode": "triton_int8weight"}, ("fp8", "triton_int8weight")),
        ({"mode": "triton_int8weight,ppl_int4weight"}, ("triton_int8weight", "ppl_int4weight")),
        ({"mode": "g64"}, ("g64", "triton_int4weight")),
    ],
    ids=str,
)
def test_flags_that_do_not_suit_the_model(given, words):
    message = refusal(load, FIXTURES / "llama3-tied", **given)
    assert all(word in message for word in words)


def test_nothing_is_quantised_twice(gptq):
    assert "Leave out --quantize eetq" in refusal(load, gptq[0], quantize="eetq")
    assert "Leave out --mode ppl_int4weight" in refusal(load, FIXTURES / "gguf-llama3-tied", mode="ppl_int4weight")


# The errors on Gaussian weights. With no search for scales, Q4_K would give 0.078, Q5_0 0.043 and Q6_K 0.019.
@pytest.mark.parametrize(
    ("given", "formats", "errors"),
    [
        ({"mode": "triton_int8weight,triton_int8kv"}, ["Q8_0"] * 4, [0.006] * 4),
        ({"quantize": "bitsandbytes-nf4"}, ["Q4_K", "Q6_K", "Q5_0", "Q6_K"], [0.074, 0.018, 0.041, 0.018]),
        ({"quantize": "fp8"}, ["FP8_G128", "FP8_G128", "FP8_G32", "Q8_0"], [0.027] * 4),
    ],
    ids=str,
)
def test_rounding_is_close_and_the_same_on_any_shards(wide, given, formats, errors, small_pieces):
    floats, checkpoint = load(wide), load(wide, **given)
    for role, name, error in zip(("layers.0.q", "layers.0.down", "layers.0.o", "head"), formats, errors, strict=True):
        whole, original = joined(checkpoint, role, 1), values(floats, role)
        assert ranks_rows(checkpoint, role, 1)[0].block_format == name
        assert 0 < (whole - original).norm() / original.norm() < error
        for size in (2, 5):
            assert torch.equal(joined(checkpoint, role, size), whole)


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q4_K", "Q6_K", "FP8_G32"])
def test_rounding_of_awkward_rows(name):
    noise = torch.randn(256, generator=torch.Generator().manual_seed(0))
    rows = torch.stack([0 * noise, 0 * noise + 0.3, 0 * noise - 0.3, noise + 6, noise - 6, 1e-3 * noise, 1e4 * noise])
    weight = interface.WeightRows(*rows.shape, lambda start, stop: rows[start:stop])
    held = stack_dense([rounding.rounded(weight, name, ReferenceOps(CPU, torch.float32))], torch.float32, CPU)
    assert ((held - rows).norm(dim=1) <= 0.09 * rows.norm(dim=1)).all()


def test_four_bits_are_mixed_as_in_q4_k_m(tmp_path):
    """The expected formats are those of llama-quantize's file of SmolLM2-360M, which also has 32 layers."""
    make_model(tmp_path, "llama", hidden_size=96, intermediate_size=256, num_hidden_layers=32, tie_word_embeddings=True)
    checkpoint = load(tmp_path, quantize="bitsandbytes-nf4")
    share = share_of(checkpoint, 0, 1)
    held = {role: checkpoint.slice(role, share).held_as for role in checkpoint.weights}
    assert held["embed"] == "Q8_0"
    for layer in range(32):
        wider = layer in (0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31)
        expected = ["Q5_0", "Q8_0", "Q6_K"] if wider else ["Q5_0", "Q5_0", "Q4_K"]
        assert [held[f"layers.{layer}.{role}"] for role in ("up", "v", "down")] == expected


@pytest.mark.parametrize(
    ("device", "kernels", "scheme"), [("cpu", "auto", "int8"), ("cuda", "auto", "fp8"), ("cpu", "triton", "fp8")]
)
def test_fp8_at_load_is_int8_only_on_the_cpp_kernels(wide, device, kernels, scheme):
    checkpoint = load(wide, quantize="fp8").on_device(device, kvargs(wide, kernels=kernels))
    assert checkpoint.scheme == scheme
    assert ("no FP8 arithmetic" in checkpoint.quantisation) == (scheme == "int8")


@pytest.mark.parametrize("flag", ["eetq", "bitsandbytes-nf4", "fp8"])
def test_check_counts_the_quantised_size(wide, flag):
    given = kvargs(wide, quantize=flag, world_size=2)
    report = check_model(given)
    checkpoint = load(wide, quantize=flag).on_device(report.device, given)
    held = [rows for role in checkpoint.weights for rows in ranks_rows(checkpoint, role, 2)]
    total = sum(rows.read(0, rows.rows).nbytes for rows in held)
    assert sum(rank.weights for rank in report.ranks) == total
    assert total < 0.6 * sum(bytes_of("F16", tensor.size) for tensor in checkpoint.tensors.values())
    assert f"--quantize {flag} gives" in report.to_text()
    (widened,) = check_model(kvargs(wide, quantize=flag, kernels="reference")).ranks
    assert widened.weights == check_model(kvargs(wide, data_type="float16", kernels="reference")).ranks[0].weights
