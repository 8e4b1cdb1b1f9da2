"""Decoders that have no family here, against transformers' own `generate`."""

import copy
import json
import shutil

import pytest
import torch
from loguru import logger
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import TOLERANCE
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.checkpoints import transformers_backend
from tgi_backends.common.errors import LoadError
from tgi_backends.models.transformers_backend import plugged
from tgi_backends.ops.interface import Scores
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

BATCHED, SEPARATE = "in batches on our attention", "on its own cache"
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500, "short_factor": [1.1] * 6, "long_factor": [1, 2, 3, 4, 5, 6]}
MISH = {"hidden_act": "mish"}  # which our kernels lack
MODELS = {
    "a variant of a family": (
        "gemma2",
        {"hidden_activation": "mish", "sliding_window": 9, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 5},
        BATCHED,
    ),
    "gemma3": (
        "gemma3_text",
        {"hidden_activation": "mish", "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        BATCHED,
    ),
    "phi3 128k": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40, **MISH}, BATCHED),
    "glm": ("glm", {}, BATCHED),
    "bloom": ("bloom", {"num_key_value_heads": 6, "apply_residual_connection_post_layernorm": True}, SEPARATE),
    "mamba": ("mamba", {}, SEPARATE),
}
OWN_CODE = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

open({mark!r}, "w").close()

class SumConfig(PreTrainedConfig):
    model_type = "sum"

class SumForCausalLM(PreTrainedModel):
    config_class = SumConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, **options):
        return CausalLMOutput(logits=self.table(input_ids).cumsum(1))
"""


@pytest.fixture
def warnings():
    lines = []
    sink = logger.add(lines.append, level="WARNING")
    yield lines
    logger.remove(sink)


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    make_model(folder, "phi3", **MISH)
    return folder


def edited(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text("\ufeff" + json.dumps(config, indent=1), newline="\r\n")
    return folder


def assert_like_transformers(reference, engine):
    # They begin alike, so the later ones start from the prefix cache.
    prompts = [random_prompt(28), random_prompt(50), random_prompt(70)]
    expected = [greedy(copy.deepcopy(reference), prompt, 8) for prompt in prompts]
    together = generate(engine, *(request(prompt, 8) for prompt in prompts))
    alone = [generate(engine, request(prompt, 8))[0] for prompt in prompts]
    for output, (tokens, token_logprobs) in zip(together + alone, expected * 2, strict=True):
        assert ids(output) == tokens
        assert logprobs(output) == pytest.approx(token_logprobs, abs=TOLERANCE)

    [scored] = generate(engine, request(prompts[1], 1, prompt_logprobs=True))
    scores = copy.deepcopy(reference)(torch.tensor(prompts[1:2])).logits[0, :-1].log_softmax(-1)
    expected_scores = scores[range(49), prompts[1][1:]].tolist()
    assert [token.logprob for token in scored.prompt_tokens[1:]] == pytest.approx(expected_scores, abs=TOLERANCE)


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_batched_and_alone(name, tmp_path, warnings):
    model_type, config, way = MODELS[name]
    reference = make_model(tmp_path, model_type, **config)
    reference.set_attn_implementation("eager")
    # The pool cannot hold all three, so some wait or are computed again.
    with running_engine(tmp_path, max_step_tokens=24, max_total_token_num=120, speculate=2) as engine:
        assert_like_transformers(reference, engine)
    assert any("slower path" in line and way in line for line in warnings)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_stay_batched_and_a_hand_edited_config_loads(phi3, tmp_path, warnings, dtype):
    prompt = random_prompt(9)
    _, expected = greedy(AutoModelForCausalLM.from_pretrained(phi3), prompt, 1)
    with running_engine(edited(phi3, tmp_path), data_type=dtype) as engine:
        assert logprobs(generate(engine, request(prompt, 1))[0]) == pytest.approx(expected, abs=0.1)
    assert any(BATCHED in line for line in warnings)


@pytest.mark.parametrize(("dtype", "factor"), [("bfloat16", 1.15), ("float16", 1.03), ("float32", 1.005)])
def test_attention_that_is_slightly_wrong_is_not_used(phi3, monkeypatch, warnings, dtype, factor):
    monkeypatch.setattr(plugged, "Scores", lambda scale, *rest, **more: Scores(scale * factor, *rest, **more))
    with running_engine(phi3, data_type=dtype):
        assert any(SEPARATE in line for line in warnings)


def test_a_repositorys_code_runs_only_when_trusted(phi3, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "modeling_sum.SumConfig", "AutoModelForCausalLM": "modeling_sum.SumForCausalLM"}
    folder = edited(phi3, tmp_path / "model", model_type="sum", architectures=["SumForCausalLM"], auto_map=classes)
    mark, table, prompt = tmp_path / "ran", torch.randn(577, 577), random_prompt(5)
    (folder / "modeling_sum.py").write_text(OWN_CODE.format(mark=str(mark)))
    save_file({"table.weight": table}, folder / "model.safetensors")
    before = sorted(folder.iterdir())

    with pytest.raises(LoadError, match="--trust-remote-code"), running_engine(folder):
        pass
    assert not mark.exists()
    with running_engine(folder, trust_remote_code=True) as engine:
        [output] = generate(engine, request(prompt, 3))
    for _ in range(3):
        prompt.append(int(table[prompt].sum(0).argmax()))
    assert ids(output) == prompt[5:]
    assert mark.exists() and sorted(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("changes", "kvargs", "message"),
    [
        ({"model_type": "llava", "architectures": ["Llava"], "vision_config": {}}, {}, "Llava takes images"),
        ({"model_type": "bart", "architectures": ["Bart"], "is_encoder_decoder": True}, {}, "Bart is an encoder-dec"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "BertForMaskedLM is not a decoder"),
        ({"model_type": "novel", "architectures": None}, {}, "'novel': it is not a decoder"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "only from unquantised weights"),
        ({"model_type": "llama", "architectures": None, "hidden_act": "mish"}, {"quantize": "eetq"}, "hidden_act"),
        ({"model_type": "mpt", "architectures": None, "attn_config": {"qk_ln": True}}, {}, "only MPT's own code"),
        ({}, {"quantize": "eetq"}, "cannot have --quantize"),
        ({}, {"lora_adapters": {"a": "b"}}, "cannot have --lora-adapters"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(phi3, tmp_path, changes, kvargs, message):
    [problem] = check_model(Kvargs.parse({"weight_dir": edited(phi3, tmp_path, **changes), **kvargs})).problems
    assert message in problem


def test_a_class_is_known_as_its_repository_spells_it(phi3, tmp_path):
    variant = {"apply_residual_connection_post_layernorm": True}
    folder = edited(phi3, tmp_path, model_type="bloom", architectures=["BloomModel"], **variant)
    assert check_model(Kvargs(str(folder))).problems == []


def test_without_the_extra_the_error_says_what_to_install(phi3, monkeypatch):
    monkeypatch.setattr(transformers_backend, "find_spec", lambda name: None)
    assert "pip install '.[transformers]'" in check_model(Kvargs(str(phi3))).problems[0]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "lacks .* model.norm.weight"),
        ("model.norm.weight", torch.ones(3), r"wrong shape: model.norm.weight is \[3\]"),
        ("model.norm.bias", torch.ones(72), "no use for: model.norm.bias"),
    ],
)
def test_it_never_runs_on_other_tensors_than_the_config_calls_for(phi3, tmp_path, name, tensor, message):
    tensors = load_file(phi3 / "model.safetensors") | {name: tensor}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, edited(phi3, tmp_path) / "model.safetensors")
    with pytest.raises(LoadError, match=message), running_engine(tmp_path):
        pass
