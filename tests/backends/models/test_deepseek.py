"""Beyond the comparison of all families: DeepSeek's cache, its files, and keys that transformers ignores."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.backends.checkpoints.folders import edit_json
from tests.backends.checkpoints.quantised_files import FORMS, quantise_folder
from tests.support.families import DEEPSEEK, ORIGINAL, rope
from tests.support.fixtures import TOLERANCE
from tests.support.ranks import answers
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v3")
    return folder, make_model(folder, "deepseek_v3", **DEEPSEEK)


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "copy")


def assert_like(reference, folder, tolerance=TOLERANCE, count=3, **kvargs):
    [(tokens, logprobs)], expected = answers(folder, [PROMPT], count, **kvargs), greedy(reference, PROMPT, count)
    assert tokens == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=tolerance)


def problems(folder):
    return " ".join(check_model(Kvargs(str(folder))).problems)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize(("mode", "layer_bytes"), [((), 48 * 4), (("triton_int8kv",), 48 + 2 * 4)])
def test_a_token_takes_one_latent_and_one_rotary_key(made, kernels, mode, layer_bytes):
    kvargs = Kvargs.parse({"weight_dir": made[0], "kernels": kernels, "mode": mode, "max_total_token_num": 256})
    parts = [part for cache in TpPartModel(kvargs).runner.caches for part in (cache.data, cache.scales)]
    held = sum(part[0].nbytes for part in parts if part is not None)
    assert held == check_model(kvargs).ranks[0].per_slot == 2 * layer_bytes


def test_an_int8_cache_stays_close(made):
    assert_like(made[1], made[0], tolerance=0.05, count=1, mode="triton_int8kv")


def test_stacked_experts(made, folder):
    save_file(made[1].state_dict(), folder / "model.safetensors")
    assert "model.layers.1.mlp.experts.gate_up_proj" in made[1].state_dict()
    assert_like(made[1], folder)


def test_block_scaled_fp8_with_a_layer_for_multi_token_prediction(folder, tmp_path):
    file, floats = folder / "model.safetensors", shutil.copytree(folder, tmp_path / "floats")
    extra = {f"model.layers.2.{name}.weight": torch.ones(8, 8) for name in ("eh_proj", "shared_head.head")}
    save_file(load_file(file) | extra, file)
    tensors = quantise_folder(folder, FORMS["fp8 of Qwen"])
    save_file({name: tensor for name, tensor in tensors.items() if name not in extra}, floats / file.name)
    assert_like(AutoModelForCausalLM.from_pretrained(floats), folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    assert "no use for: model.layers.2." in problems(folder)


def test_every_second_layer_is_sparse(tmp_path):
    """The authors' rule: from `first_k_dense_replace` on, the layers whose index `moe_layer_freq` divides."""
    model = make_model(tmp_path, "deepseek_v3", **DEEPSEEK, num_hidden_layers=4)
    model.model.layers[1].mlp = model.model.layers[3].mlp = model.model.layers[0].mlp
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", moe_layer_freq=2)
    assert_like(model, tmp_path)


def test_v2_reads_the_routing_keys_and_does_not_scale_what_it_normalises(tmp_path):
    """V2's own code with these keys computes what transformers' V3 does with no scale."""
    model = make_model(tmp_path, "deepseek_v3", **DEEPSEEK | {"routed_scaling_factor": 1.0})
    keys = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": 16}
    edit_json(tmp_path / "config.json", model_type="deepseek_v2", architectures=["DeepseekV2ForCausalLM"], **keys)
    assert_like(model, tmp_path)


def test_mscale_counts_without_mscale_all_dim(tmp_path):
    yarn = rope("yarn", factor=8.0, attention_factor=1 + 0.1 * 3 * math.log(8), **ORIGINAL)
    model = make_model(tmp_path, "deepseek_v2", **DEEPSEEK | yarn)
    older = {"type": "yarn", "factor": 8, "mscale": 3, **ORIGINAL}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=500, rope_scaling=older)
    assert_like(model, tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("n_group", 5),
        ("n_group", 12),
        ("topk_group", 5),
        ("topk_method", "best"),
        ("scoring_func", "tanh"),
        ("moe_layer_freq", 0),
        ("kv_lora_rank", -1),
        ("n_routed_experts", "many"),
    ],
)
def test_a_bad_value_is_named(folder, key, value):
    edit_json(folder / "config.json", **{key: value})
    assert problems(folder).startswith(f"{key} in {folder}")
