"""Vision checkpoints as they are published, quantised, incomplete or wrong."""

import copy
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.backends.checkpoints.quantised_files import FORMS, quantise_folder
from tests.backends.vision.test_families import FILES, GREEDY, OPTIONS, assert_answers, cases
from tests.support.fixtures import FIXTURES
from tgi_backends import LLM
from tgi_backends.architectures.registry import describe
from tgi_backends.checkpoints import tower
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.common.errors import LoadError, RequestError
from tgi_backends.common.settings import Settings
from tgi_backends.models import Idefics3TpPartModel, LlamaTpPartModel, TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.memory import rank_memory

QWEN = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_hidden_layers": 28,
    "num_key_value_heads": 2,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "tie_word_embeddings": True,
    "vocab_size": 151936,
}
GEMMA = {"hidden_size": 2048, "intermediate_size": 16384, "num_attention_heads": 8, "num_key_value_heads": 1}
# As transformers 4 writes them, without the keys that have their defaults.
CONFIGS = [
    {"model_type": "llava_next", "text_config": {"model_type": "mistral", "sliding_window": None, "vocab_size": 32064}},
    {"model_type": "llava_next", "text_config": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}},
    {"model_type": "idefics2", "text_config": {"model_type": "mistral", "rms_norm_eps": 1e-5, "vocab_size": 32003}},
    {"model_type": "paligemma", "image_token_index": 257152, "text_config": {"model_type": "gemma", **GEMMA}},
    {"model_type": "paligemma", "text_config": {"model_type": "gemma2", "num_key_value_heads": 4}},
    {"model_type": "gemma3", "text_config": {"hidden_size": 2560}},
    {"model_type": "qwen2_vl", **QWEN},
    {"model_type": "qwen2_5_vl", **QWEN},
]


@pytest.mark.parametrize("values", CONFIGS, ids=lambda values: values["model_type"])
def test_a_config_means_what_it_does_to_transformers(values):
    spec = describe(Settings(values, "config.json"))
    whole = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    text, attention = whole.text_config, spec.attention
    assert (spec.vision.token_id, spec.tied_head) == (whole.image_token_id, whole.tie_word_embeddings)
    assert (spec.hidden_size, spec.vocab_size, spec.final_norm.eps, len(spec.layers), spec.layers[0].mlp.size) == (
        text.hidden_size, text.vocab_size, text.rms_norm_eps, text.num_hidden_layers, text.intermediate_size,
    )  # fmt: skip
    assert (attention.heads, attention.kv_heads) == (text.num_attention_heads, text.num_key_value_heads)
    assert attention.window == getattr(text, "sliding_window", None)
    rope = text.rope_parameters.get("sliding_attention", text.rope_parameters)
    assert (attention.positions.theta, list(attention.positions.sections)) == (
        rope["rope_theta"], rope.get("mrope_section", []),
    )  # fmt: skip


def copied(reference, folder, change=lambda tensors: tensors):
    shutil.copytree(reference.folder, folder, dirs_exist_ok=True)
    save_file(change(load_file(reference.folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_a_tower_has_one_more_level_in_transformers_4(references, tmp_path):
    def rename(name):
        return name if "vision_model" in name else name.replace("vision_tower.", "vision_tower.vision_model.")

    reference = references("llava_next")
    folder = copied(reference, tmp_path, lambda tensors: {rename(name): one for name, one in tensors.items()})
    with LLM(folder, **OPTIONS) as llm:
        assert_answers(llm, reference, cases("llava_next")[:1])


@pytest.mark.parametrize("quantised", ["text_model.*self_attn", "self_attn"], ids=["decoder", "tower too"])
def test_quantised_weights(references, tmp_path, quantised):
    reference = references("idefics3")
    floats = quantise_folder(copied(reference, tmp_path), FORMS["gptq"], partial(re.search, quantised))
    model = copy.deepcopy(reference.model)
    model.load_state_dict(floats)
    with LLM(tmp_path, **OPTIONS) as llm:
        assert_answers(llm, reference._replace(model=model), cases("idefics3")[:1])


def test_every_tensor_of_the_tower_is_accounted_for(references, tmp_path):
    def damage(tensors):
        del tensors["model.vision_model.post_layernorm.bias"]
        return tensors | {"model.connector.x": torch.ones(1), "model.vision_model.post_layernorm.weight": torch.ones(3)}

    named = r"lacks .*post_layernorm.bias.* no use for: connector.x.*post_layernorm.weight is \[3\] instead of \[16\]"
    with pytest.raises(LoadError, match=named):
        TpPartModel({"weight_dir": copied(references("idefics3"), tmp_path, damage), **OPTIONS})


def test_a_class_goes_by_the_whole_model(references):
    checkpoint = open_checkpoint(Kvargs.parse({"weight_dir": references("idefics3").folder}))
    assert (Idefics3TpPartModel.loads(checkpoint), LlamaTpPartModel.loads(checkpoint)) == (True, False)


@pytest.mark.parametrize("lacking", ["preprocessor_config.json", "vision extra", "no vision tower", "--max-images"])
def test_gemma_3_serves_text_without_what_images_need(references, tmp_path, monkeypatch, lacking):
    def strip(tensors):
        return {name: one for name, one in tensors.items() if "language_model" in name or "tower" not in lacking}

    reference = references("gemma3")
    (copied(reference, tmp_path, strip) / lacking).unlink(missing_ok=True)
    if "extra" in lacking:
        monkeypatch.setattr(tower, "find_spec", lambda name: None)
    with LLM(tmp_path, max_images=0 if lacking == "--max-images" else 8, **OPTIONS) as llm:
        assert_answers(llm, reference, [("Only text", [])])
        with pytest.raises(RequestError, match=lacking):
            llm.generate("What is it?", GREEDY, images=FILES[0])


def test_other_families_do_not_start_without_it(references, monkeypatch):
    monkeypatch.setattr(tower, "find_spec", lambda name: None)
    with pytest.raises(LoadError, match=r"pip install '\.\[vision\]'.*--max-images 0"):
        LLM(references("idefics3").folder)


def test_the_tower_and_the_cache_count_on_rank_0_alone(references):
    def needs(**options):
        kvargs = Kvargs.parse({"weight_dir": reference.folder, "world_size": 2, **options})
        return [rank_memory(open_checkpoint(kvargs), kvargs, rank) for rank in range(2)]

    reference = references("qwen2_vl")
    text, seeing, caching = needs(max_images=0), needs(image_cache_size=0), needs(image_cache_size=3)
    assert seeing[0].weights - text[0].weights == 4 * reference.model.model.visual.num_parameters()
    assert caching[0].working - seeing[0].working == 3 << 20
    assert text[1] == caching[1]


@pytest.mark.slow
def test_a_text_model_imports_nothing_for_images():
    script = (
        f"import sys, tgi_backends; llm = tgi_backends.LLM({str(FIXTURES / 'llama3-tied')!r}, device='cpu');"
        "llm.generate('Hi', tgi_backends.SamplingParams(max_new_tokens=1));"
        "print([name for name in ('PIL', 'torchvision', 'transformers', 'tgi_backends.vision') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
