"""An adapter that is given in place of a model, against peft."""

import copy

import pytest
from peft import PeftModel

from tests.backends.checkpoints.folders import edit_json, refusal
from tests.backends.checkpoints.quantised_files import FORMS, quantise_folder
from tests.support.adapters import make_adapter
from tests.support.fixtures import TOLERANCE
from tests.support.ranks import answers
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends import LLM, SamplingParams
from tgi_backends.hub.identity import Fingerprint
from tgi_backends.hub.locate import locate_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = random_prompt(12)
TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]
CASES = {
    "whole modules": ({}, {"target_modules": ["q_proj"], "modules_to_save": [*ENDS, "down_proj", "model.norm"]}),
    "tied, with a saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, with LoRA on the embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "transposed": (
        {"model_type": "gpt2", "num_key_value_heads": 6},
        {"target_modules": ["c_attn"], "modules_to_save": ["c_fc"], "bias": "all"},
    ),
    "through transformers": ({"hidden_act": "mish", **TIED}, {"modules_to_save": ["lm_head"]}),
}


def adapt(base, root, **options):
    """Saves an adapter of the model in `root / "base"`, and returns the model with it."""
    adapted = make_adapter(base, root / "adapter", **options)
    edit_json(root / "adapter/adapter_config.json", base_model_name_or_path="base")
    return adapted


def located(root):
    return locate_model(str(root / "adapter"), with_base=True)


def assert_like(reference, folder, prompt=PROMPT, **kvargs):
    [(ids, logprobs)], (expected_ids, expected) = answers(folder, [prompt], 4, **kvargs), greedy(reference, prompt, 4)
    assert (ids, logprobs) == (expected_ids, pytest.approx(expected, abs=TOLERANCE))


@pytest.mark.parametrize("name", CASES)
def test_every_request_gets_the_adapter(name, tmp_path):
    config, options = CASES[name]
    adapted = adapt(make_model(tmp_path / "base", **config), tmp_path, **options)
    assert_like(adapted, located(tmp_path))


@pytest.mark.parametrize("config", [{}, TIED])
def test_added_tokens_grow_the_vocabulary(config, tmp_path):
    base = make_model(tmp_path / "base", **config)
    base.resize_token_embeddings(590, mean_resizing=False)
    adapted = adapt(base, tmp_path, target_modules=["q_proj"], saves_embeddings=True)
    assert_like(adapted, located(tmp_path), [589, *PROMPT])


def test_a_quantised_base_gets_the_adapter_under_a_requests_own(tmp_path):
    base = make_model(tmp_path / "base", hidden_size=96, intermediate_size=96, head_dim=16)
    base.load_state_dict(quantise_folder(tmp_path / "base", FORMS["awq"]))
    adapted = adapt(base, tmp_path, modules_to_save=["lm_head"])
    assert_like(adapted, located(tmp_path))
    merged = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter").merge_and_unload()
    both = make_adapter(merged, tmp_path / "second", 1, modules_to_save=["lm_head"])
    assert_like(both, located(tmp_path), adapter_id="a", lora_adapters={"a": tmp_path / "second"})


def test_llm_takes_an_adapter_and_writes_into_neither_folder(tmp_path):
    adapted = adapt(make_model(tmp_path / "base"), tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with LLM(tmp_path / "adapter", max_total_token_num=256, device="cpu") as llm:
        [answer] = llm.generate(PROMPT, SamplingParams(max_new_tokens=4, ignore_eos=True), use_tqdm=False)
    assert (answer.token_ids, sorted(tmp_path.rglob("*"))) == (greedy(adapted, PROMPT, 4)[0], before)


def test_a_changed_adapter_and_a_bad_base_are_named(tmp_path):
    adapt(make_model(tmp_path / "base"), tmp_path)
    fingerprint, config = Fingerprint.take(located(tmp_path)), tmp_path / "adapter/adapter_config.json"
    edit_json(config, lora_alpha=1000)
    assert fingerprint.changes() == ["the weights"]
    for base, cause in {None: "is missing", "./gone": "does not exist", str(config.parent): "an adapter too"}.items():
        edit_json(config, base_model_name_or_path=base)
        message = refusal(located, tmp_path)
        assert cause in message and "--lora-adapters" in message
