"""Each stored format against its own library, and the files and flags that come with bitsandbytes and ModelOpt."""

import json
import math

import gguf
import pytest
import torch
from safetensors import safe_open
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.backends.checkpoints.folders import ABSENT, copy_fixture, edit_json, kvargs, load, refusal
from tests.backends.checkpoints.quantised_files import FORMS, LIBRARY_MATRICES, library_matrices, quantise_folder
from tests.backends.checkpoints.test_quantised import joined, rewrite
from tgi_backends.checkpoints.quantised.coded import CodedSlice
from tgi_backends.checkpoints.quantised.detection import gather_matrices
from tgi_backends.checkpoints.sources.folder import read_folder, read_weight_files
from tgi_backends.checkpoints.sources.memory import read_weight_dict
from tgi_backends.common.settings import Settings
from tgi_backends.hub.client import HeaderOnly
from tgi_backends.ops.widening import widen
from tgi_backends.planning.check import check_model
from tgi_backends.specs.weights import WeightSpec

with safe_open(LIBRARY_MATRICES, "numpy") as file:
    CASES = {name: json.loads(note) for name, note in sorted(file.metadata().items())}
STACK = "mlp.experts.down_proj"
DOWN = "model.layers.1.mlp.down_proj"
STATE = "weight.quant_state.bitsandbytes__nf4"


def gathered(stored, name, shape, settings, transposed=False):
    spec = WeightSpec(name, tuple(shape[-2:]), packed_shape=tuple(shape), transposed=transposed)
    tensors = gather_matrices(Settings(settings, "settings"), {"role": spec}, stored, "file")
    assert list(tensors) == [name] and tensors[name].shape == tuple(shape)
    return tensors[name]


def assert_holds(tensor, expected, tolerance=0):
    """`expected` is its last rows. They are read whole, and as a rank whose share begins inside a block would."""
    rows = math.prod(tensor.shape[:-1])
    for skipped, columns in ((0, range(tensor.columns)), (3, range(5, tensor.columns - 2))):
        part = CodedSlice(tensor, range(rows - len(expected) + skipped, rows), columns)
        held = widen(torch.from_numpy(part.read(0, part.rows)), part.dtype)
        held = held if part.order is None else held[:, part.order.argsort()[-part.columns :]]
        torch.testing.assert_close(held, expected[skipped:, list(columns)].float(), rtol=tolerance, atol=0)


def fp8(*shape):
    return (50 * torch.randn(shape)).to(torch.float8_e4m3fn)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def nf4(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    quantise_folder(folder, FORMS["nf4 nested"])
    return folder


@pytest.mark.parametrize("name", CASES)
def test_matrices_that_their_own_library_packed(name):
    stored = {key: one for key, one in read_weight_files([LIBRARY_MATRICES]).items() if key.startswith(f"{name}.")}
    del stored[f"{name}.expected"]
    tensor = gathered(stored, f"{name}.weight", **CASES[name])
    # bitsandbytes divides an int8 weight by 127 last, and we divide its scale.
    assert_holds(tensor, library_matrices()[f"{name}.expected"], 3e-7 if name == "llm-int8" else 0)


def test_mxfp4_experts_against_transformers():
    blocks, scales = torch.randint(256, (3, 10, 3, 16)).byte(), torch.randint(100, 140, (3, 10, 3)).byte()
    stored = read_weight_dict({f"{STACK}_blocks": blocks, f"{STACK}_scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.flatten(0, 1)
    tensor = gathered(stored, STACK, (3, 10, 96), {}, transposed=True)
    assert_holds(tensor, expected)
    assert CodedSlice(tensor, range(30), range(96)).read(0, 30).nbytes == expected.numel() * 5 / 8
    stored = read_weight_dict({f"{STACK}_blocks": blocks, f"{STACK}_scales": scales[:2]})
    assert f"{STACK}_scales in file is [2, 10, 3]" in refusal(gathered, stored, STACK, (3, 10, 96), {})


@pytest.mark.parametrize(("name", "stack"), [("up_proj.weight", ()), (STACK, (3,))])
@pytest.mark.parametrize("rows", [256, 192])
def test_fp8_blocks_against_transformers(name, stack, rows):
    """One of DeepSeek's matrices ends inside a block."""
    codes, scales = fp8(*stack, 256, 256), torch.rand(*stack, 2, 2)
    (expected,) = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales}).values()
    stored = read_weight_dict({name: codes[..., :rows, :].contiguous(), f"{name}_scale_inv": scales})
    settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_holds(gathered(stored, name, (*stack, rows, 256), settings), expected[..., :rows, :].flatten(0, -2))


@pytest.mark.parametrize("scale_shape", [(), (3,)])
def test_modelopt_experts_that_are_stored_transposed(scale_shape):
    codes, scales, settings = fp8(3, 32, 32), torch.rand(scale_shape), {"quant_algo": "FP8"}
    parts = {STACK: codes, f"{STACK}_weight_scale": scales, f"{STACK}_input_scale": torch.ones(())}
    tensor = gathered(read_weight_dict(parts), STACK, codes.shape, settings, transposed=True)
    assert_holds(tensor, (codes.float().mT * scales.view(-1, 1, 1)).flatten(0, 1))
    stored = read_weight_dict(parts | {f"{STACK}_weight_scale": torch.rand(3, 32)})
    assert "several scales" in refusal(gathered, stored, STACK, codes.shape, settings, transposed=True)


def test_the_iq4_table_against_gguf():
    scales, codes = torch.randn(6, 1).half(), torch.randint(256, (6, 16)).byte()
    theirs = torch.cat([scales.view(torch.uint8), codes], 1).numpy()
    ours = widen(torch.cat([scales.float().view(torch.uint8), codes], 1), "IQ4_G32")
    assert torch.equal(ours, torch.from_numpy(gguf.dequantize(theirs, gguf.GGMLQuantizationType.IQ4_NL)))


def test_modelopt_settings_in_a_file_of_their_own(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    floats = quantise_folder(folder, FORMS["fp8 by matrix"])
    edit_json(folder / "config.json", quantization_config=ABSENT)
    rewrite(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)}))
    own = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    edit_json(folder / "hf_quant_config.json", producer={"name": "modelopt", "version": "0.23.0"}, quantization=own)
    assert torch.equal(joined(load(folder, quantize="fp8"), "layers.1.down", 2), floats[f"{DOWN}.weight"])
    edit_json(folder / "hf_quant_config.json", quantization=own | {"quant_algo": "NVFP4"})
    assert "hf_quant_config.json is 'NVFP4'" in refusal(load, folder)


@pytest.mark.parametrize(
    ("form", "flag", "other"),
    [
        ("nf4 nested", "bitsandbytes-nf4", "bitsandbytes-fp4"),
        ("fp4 viewed as floats", "bitsandbytes-fp4", "bitsandbytes"),
        ("llm.int8", "bitsandbytes", "eetq"),
    ],
)
def test_bitsandbytes_takes_its_own_flag_and_is_checked_before_it_is_downloaded(form, flag, other, tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    quantise_folder(folder, FORMS[form])
    assert load(folder, quantize=flag).scheme is None
    assert f"give --quantize {flag} instead" in refusal(load, folder, quantize=other)
    headers = {name: HeaderOnly(tensor.shape, tensor.dtype) for name, tensor in read_folder(folder).items()}
    before, after = check_model(kvargs(folder), headers), check_model(kvargs(folder))
    assert not before.problems and before.ranks == after.ranks
    assert "Served as stored: bitsandbytes" in before.to_text()


@pytest.mark.parametrize(
    "settings", [FORMS["nf4 nested"].settings(), {"load_in_8bit": True}, {"quant_method": "mxfp4"}]
)
def test_a_merged_model_that_kept_its_base_s_settings(settings, tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path, quantization_config=settings)
    assert load(folder).quantisation is None
    assert load(folder, quantize="bitsandbytes-nf4").scheme == "int4"
    rewrite(folder, lambda tensors: tensors.update({f"{DOWN}.bias": torch.ones(3)}))
    assert f"{DOWN}.bias" in refusal(load, folder)


def test_the_transformers_back_end_tells_merged_weights_from_quantised_ones(nf4, tmp_path):
    edit_json(nf4 / "config.json", hidden_act="mish")
    assert "only from unquantised weights" in refusal(load, nf4)
    merged = copy_fixture("llama3-tied", tmp_path / "merged", **json.loads((nf4 / "config.json").read_text()))
    checkpoint = load(merged)
    assert checkpoint.no_family and not checkpoint.settings.has("quantization_config")


def with_state(**changes):
    return lambda state: torch.tensor(list(json.dumps(json.loads(bytes(state.tolist())) | changes).encode())).byte()


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        (STATE, None, "quant_state in"),
        (STATE, torch.zeros_like, "JSON"),
        (STATE, lambda state: state[:0], "JSON"),
        (STATE, with_state(shape=[1, 2]), "[1, 2]"),
        (STATE, with_state(blocksize=0), "blocksize"),
        (STATE, with_state(blocksize=128), "absmax"),
        (STATE, with_state(nested_offset=None), "nested_offset"),
        ("weight", lambda codes: codes[1:], "instead of"),
        ("weight.absmax", torch.Tensor.float, "absmax"),
        ("weight.nested_absmax", None, "nested_absmax"),
        ("weight.nested_quant_map", lambda table: table[1:], "nested_quant_map"),
    ],
)
def test_a_bad_part_of_bitsandbytes_is_named(nf4, part, change, words):
    name = f"{DOWN}.{part}"
    rewrite(nf4, lambda tensors: tensors.update({name: change(tensors[name])}) if change else tensors.pop(name))
    (problem,) = check_model(kvargs(nf4)).problems
    assert DOWN in problem and words in problem


def test_int8_in_a_gpu_s_own_layout_is_refused(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    quantise_folder(folder, FORMS["llm.int8"])
    rewrite(folder, lambda tensors: tensors[f"{DOWN}.weight_format"].fill_(2))
    assert "Save the model again" in refusal(load, folder)
