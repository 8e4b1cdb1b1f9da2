"""LoRA adapters against peft."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support.adapters import make_adapter
from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.families import FAMILIES, MODELS
from tests.support.fixtures import FIXTURES, TOLERANCE
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.engine.requests import RequestError
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
OPTIONS = {
    "all": {},
    "some": {"r": 3, "target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
    "patterns": {"rank_pattern": {"k_proj": 17, "o_proj": 128}, "alpha_pattern": {r"layers\.0\.mlp\.down_proj": 1}},
    "head": {"target_modules": ["o_proj", "lm_head"]},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    "embedding": {"target_modules": ["embed_tokens"], "modules_to_save": ["post_attention_layernorm", "model.norm"]},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    base = make_model(root / "base")
    adapted = {name: make_adapter(base, root / name, seed, **OPTIONS[name]) for seed, name in enumerate(OPTIONS)}
    return root, {None: base, **adapted}


def assert_like(references, engine):
    """All share a prompt and a batch, and then each finds its own entries in the prefix cache."""
    prompt = random_prompt(30)
    expected = [greedy(reference, prompt, 6) for reference in references.values()]
    assert len({round(token_logprobs[0], 2) for _, token_logprobs in expected}) == len(expected)
    for _ in range(2):
        outputs = generate(engine, *(request(prompt, 6, adapter_id=name) for name in references))
        for output, (tokens, token_logprobs) in zip(outputs, expected, strict=True):
            assert ids(output) == tokens
            assert logprobs(output) == pytest.approx(token_logprobs, abs=TOLERANCE)
    assert engine.stats().prefix_hit_tokens == 29 * len(references)


@pytest.mark.parametrize("kvargs", [{}, {"kernels": "reference", "cuda_graphs": "4,8", "overlap": True}])
def test_adapters_and_the_base_share_a_batch(made, kvargs):
    root, references = made
    folders = {name: root / name for name in OPTIONS}
    with running_engine(root / "base", lora_adapters=folders, max_step_tokens=44, **kvargs) as engine:
        assert_like(references, engine)
        with pytest.raises(RequestError, match=r"'All' .* choose from all, some"):
            engine.add(request([1], adapter_id="All"))


@pytest.mark.parametrize("saved", ["embed_tokens", "lm_head"])
def test_a_saved_end_of_a_tied_model_leaves_the_other_as_it_was(tmp_path, saved):
    base = make_model(tmp_path, tie_word_embeddings=True)
    adapted = make_adapter(base, tmp_path / "a", modules_to_save=[saved])
    with running_engine(tmp_path, lora_adapters={"a": tmp_path / "a"}) as engine:
        assert_like({None: base, "a": adapted}, engine)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_takes_an_adapter(tmp_path, name):
    model_type, config = MODELS[name]
    base, prompt = make_model(tmp_path, model_type, **config), random_prompt(12)
    base.config.model_type = "other"  # or peft adapts the routed experts too
    dense = [
        path
        for path, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not re.search(r"router|_gate$|\.gate$", path)
    ]
    head = next(path for path, module in base.named_modules() if module is base.get_output_embeddings())
    adapted = make_adapter(base, tmp_path / "a", target_modules=sorted({*dense} - {head}), modules_to_save=[head])
    with running_engine(tmp_path, lora_adapters={"a": tmp_path / "a"}, kernels="reference") as engine:
        [output] = generate(engine, request(prompt, 2, adapter_id="a"))
    assert logprobs(output) == pytest.approx(greedy(adapted, prompt, 2)[1], abs=TOLERANCE)


def test_a_mixture_of_experts_adapts_its_shared_expert(tmp_path):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
    base = make_model(tmp_path, "qwen2_moe", shared_expert_intermediate_size=37, **sizes)
    base.config.model_type = "other"  # or peft takes these names for the routed experts'
    adapted = make_adapter(base, tmp_path / "a", target_modules=r".*(shared_expert\.\w+_proj|q_proj)")
    with running_engine(tmp_path, lora_adapters={"a": tmp_path / "a"}) as engine:
        assert_like({None: base, "a": adapted}, engine)


def test_baichuans_packed_projection_equals_the_merged_weights(tmp_path):
    source, name = FIXTURES / "baichuan-13b", "model.layers.1.self_attn.W_pack"
    weights = {key: value.float() for path in source.glob("*.bin") for key, value in torch.load(path).items()}
    weights |= {key: value.float() for path in source.glob("*.safetensors") for key, value in load_file(path).items()}
    outputs, inputs = weights[f"{name}.weight"].shape
    torch.manual_seed(0)
    down, up = 0.2 * torch.randn(2, inputs), 0.2 * torch.randn(outputs, 2)
    factors = {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    torch.save(factors, tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_config.json").write_text('\ufeff{"peft_type": "lora",\r\n"r": 2, "lora_alpha": 4}')
    weights[f"{name}.weight"] += 2 * up @ down
    with running_engine(source, weight_dict=weights) as engine:
        [merged] = generate(engine, request([1, 50, 60]))
    with running_engine(source, lora_adapters={"a": tmp_path}) as engine:
        base, adapted = generate(engine, request([1, 50, 60]), request([1, 50, 60], adapter_id="a"))
    assert logprobs(adapted) == pytest.approx(logprobs(merged), abs=TOLERANCE)
    assert logprobs(base) != pytest.approx(logprobs(merged), abs=10 * TOLERANCE)


def test_the_memory_check_counts_an_adapters_own_weights(made):
    root, _ = made
    plain, adapted = (
        check_model(Kvargs(str(root / "base"), lora_adapters=adapters)).ranks[0].weights
        for adapters in ((), (("a", str(root / "all")),))
    )
    assert adapted - plain == sum(each.nbytes for each in load_file(root / "all/adapter_model.safetensors").values())


def problem_with(root, folder):
    [problem] = check_model(Kvargs(str(root / "base"), lora_adapters=(("a", str(folder)),))).problems
    return problem


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2]]},
        {"a_future_variant": {"on": 1}},
        {"alpha_pattern": {"(": 1}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_computed_is_refused(made, tmp_path, option):
    shutil.copytree(made[0] / "all", tmp_path, dirs_exist_ok=True)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | option))
    assert problem_with(made[0], tmp_path).startswith(f"{next(iter(option))} in {config}")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("lm_head.base_layer.weight", torch.ones(577, 64), "is F32 [577, 64]"),
        ("model.embed_tokens.weight", torch.ones(580, 72), "cannot share a batch. Give the adapter as --model-id"),
        ("model.layers.0.self_attn.o_proj.weight", torch.ones(72, 72), "o_proj.weight. These cannot vary within"),
        ("model.layers.2.input_layernorm.weight", torch.ones(72), "cannot be applied: layers.2"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", torch.ones(4, 72), "q_proj.lora_B in"),
        ("lm_head.lora_A.weight", torch.ones(4, 64), "is F32 [4, 64]"),
    ],
)
def test_tensors_that_do_not_fit_the_model_are_named(made, tmp_path, name, tensor, message):
    shutil.copytree(made[0] / "head", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{name}": tensor}, file)
    assert message in problem_with(made[0], tmp_path)


def test_a_folder_without_an_adapter_is_named(made, tmp_path):
    assert f"needs adapter_config.json and adapter_model.safetensors in {tmp_path}" in problem_with(made[0], tmp_path)
