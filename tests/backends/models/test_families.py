"""Each family and option against transformers."""

import copy
import re
import shutil
from functools import cache
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import Linear
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from tests.backends.checkpoints.folders import load
from tests.backends.checkpoints.quantised_files import FORMS, quantise_folder
from tests.support.adapters import make_adapter
from tests.support.families import FAMILIES, MODELS
from tests.support.fixtures import TOLERANCE
from tests.support.mutations import NOT_DROPPED, options_of, without_option
from tests.support.ranks import answers, rank_processes
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.hub.locate import locate_model
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

# One prompt crosses the original length while decoding. The others begin alike, and are past it by unlike amounts.
PROMPTS = [random_prompt(28), random_prompt(50), random_prompt(70)]
Q8_0 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model's folder, transformers' model, and its answers to the prompts."""

    @cache
    def make(name):
        folder, (model_type, config) = tmp_path_factory.mktemp("model"), MODELS[name]
        reference = make_model(folder, model_type, **config)
        return folder, reference, [greedy(copy.deepcopy(reference), prompt, 8) for prompt in PROMPTS]

    return make


@pytest.fixture(scope="module")
def sharded_answers():
    with rank_processes(3) as function:
        yield function


def assert_alike(found, expected):
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(found, expected, strict=True):
        assert tokens == expected_tokens[: len(tokens)]
        assert logprobs == pytest.approx(expected_logprobs[: len(tokens)], abs=TOLERANCE)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_one_shard(made, name, kernels):
    folder, _, expected = made(name)
    assert check_model(Kvargs(str(folder))).config.family.removesuffix("_text") == MODELS[name][0].removesuffix("_text")
    assert_alike(answers(folder, PROMPTS, 8, kernels=kernels, max_step_tokens=24), expected)


@pytest.mark.parametrize("world_size", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", FAMILIES)
def test_shards(made, sharded_answers, name, world_size):
    folder, _, expected = made(name)
    assert_alike(sharded_answers(folder, PROMPTS, 8, world_size, kernels="cpu", max_step_tokens=24), expected)


# Each takes ten seconds in the interpreter. These differ most from Llama.
IN_CI = ("bloom", "deepseek-v3", "gemma2", "gpt-oss")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.exhaustive) for name in FAMILIES]
)
def test_triton(made, name):
    folder, _, expected = made(name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_alike(answers(folder, PROMPTS[:1], 2, kernels="triton", device=device, max_step_tokens=32), expected[:1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", FAMILIES)
def test_lora(made, sharded_answers, name, tmp_path):
    folder, reference, expected = made(name)
    model = copy.deepcopy(reference)
    model.config.model_type = "other"  # or peft takes a dense MLP's names for the routed experts'
    targets = [
        module
        for module, layer in model.named_modules()
        if type(layer) in (Linear, Conv1D, FalconLinear) and re.search(r"\.\d+\.", module)
        if not re.search(r"vision|router|gate$", module)
    ]
    adapted = [greedy(make_adapter(model, tmp_path, target_modules=targets), PROMPTS[0], 3)]
    assert adapted[0][1] != pytest.approx(expected[0][1][:3], abs=10 * TOLERANCE)
    assert_alike(sharded_answers(folder, PROMPTS[:1], 3, 2, "a", lora_adapters={"a": str(tmp_path)}), adapted)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gptq act-order", "awq", "at load"])
@pytest.mark.parametrize("name", FAMILIES)
def test_quantised(made, sharded_answers, name, form, tmp_path):
    """Against transformers on the values that the codes stand for."""
    folder, floats = (Path(shutil.copytree(made(name)[0], tmp_path / part)) for part in ("model", "floats"))
    kvargs = {"quantize": "eetq"} if form == "at load" else {}
    tensors = _round_to_int8(folder) if kvargs else _store_as(folder, FORMS[form])
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, floats / "model.safetensors")
    reference = AutoModelForCausalLM.from_pretrained(floats, attn_implementation="eager")
    assert load(folder, **kvargs).block_size("layers.0.o") > 1
    assert_alike(sharded_answers(folder, PROMPTS[:1], 3, 2, **kvargs), [greedy(reference, PROMPTS[0], 3)])


def _round_to_int8(folder):
    """Gives the folder weights that int8 holds exactly, so that quantising them changes nothing."""
    tensors = load_file(folder / "model.safetensors")
    matrices = {
        weight.name: weight
        for role, weight in load(folder).weights.items()
        if len(weight.shape) == 2 and not role.endswith(("router", ".embed"))
    }
    for name, weight in matrices.items():
        *stacked, rows, columns = weight.stored_shape
        values = tensors[name].view(*stacked, columns, rows).mT if weight.transposed else tensors[name]
        padded = torch.nn.functional.pad(values, (0, -columns % 32)).contiguous().numpy()
        values.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(padded, Q8_0), Q8_0))[..., :columns])
    save_file(tensors, folder / "model.safetensors")
    return tensors


def _store_as(folder, form):
    """The quantisers keep every matrix as [outputs, inputs], and leave routers and stacked experts alone."""
    matrices = {
        weight.name: weight.transposed
        for role, weight in load(folder).weights.items()
        if role.startswith("layers.") and weight.name.endswith(".weight") and not role.endswith("router")
        if len(weight.stored_shape) == 2
    }

    def upright(tensors):
        return {name: tensor.T.contiguous() if matrices.get(name) else tensor for name, tensor in tensors.items()}

    save_file(upright(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return upright(quantise_folder(folder, form, matrices.__contains__))


@pytest.mark.slow
def test_dropping_any_option_changes_the_answer(made):
    """Or these models would not notice a kernel or a layer that ignores it. One model that notices is enough."""
    used, noticed = set(), set(NOT_DROPPED)
    for name in MODELS:
        folder, _, expected = made(name)
        limits = {"max_total_token_num": 200, "max_seq_length": 99}
        kvargs = Kvargs.parse({"weight_dir": folder, "kernels": "reference", "data_type": "float32", **limits})
        checkpoint = open_checkpoint(kvargs)
        for option in set(options_of(checkpoint.spec)) - noticed:
            used.add(option)
            model = TpPartModel(kvargs, without_option(checkpoint, option))
            for prompt, (tokens, logprobs) in zip(PROMPTS, expected, strict=True):
                count, row = len(prompt), model.req_manager.alloc(1)
                logits = model.forward(1, count, count, torch.tensor(prompt), row, row * 0, torch.tensor([count]))
                if abs(logits[0].log_softmax(-1)[tokens[0]] - logprobs[0]) > TOLERANCE:
                    noticed.add(option)
    assert used - noticed == set()


def test_published_gpt2(sharded_answers):
    folder = locate_model("openai-community/gpt2")
    reference = AutoModelForCausalLM.from_pretrained(folder)
    prompts = AutoTokenizer.from_pretrained(folder)(["The capital of France is", "def fibonacci(n):"]).input_ids
    expected = [greedy(reference, prompt, 12) for prompt in prompts]
    assert_alike(answers(folder, prompts, 12), expected)
    assert_alike(sharded_answers(folder, prompts, 12, 2), expected)


def test_a_sequence_ends_with_the_table_of_positions(made):
    model = TpPartModel({"weight_dir": made("gpt2")[0], "max_seq_length": 5000, "max_total_token_num": 1024})
    assert model.limits.max_seq_length == 256
    assert "no more positions" in model.limits.notes[0]
