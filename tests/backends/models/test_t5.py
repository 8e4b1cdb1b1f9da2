"""T5 and its relatives against transformers."""

import copy
import json
from functools import cache

import gguf
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSeq2SeqLM

from tests.support.adapters import make_adapter
from tests.support.engines import collect, generate, ids, logprobs, request, running_engine
from tests.support.fixtures import TOLERANCE
from tests.support.ranks import answers, rank_processes
from tests.support.t5 import CONFIG, FLAN, write_t5
from tests.support.tiny_models import greedy, random_prompt
from tgi_backends import LLM, SamplingParams
from tgi_backends.common.errors import RequestError
from tgi_backends.hub.locate import locate_model
from tgi_backends.models import T5TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

MODELS = {
    "t5": {"architectures": ["T5WithLMHeadModel"]},
    "flan-t5": FLAN,
    "mt0": FLAN | {"model_type": "mt5", "architectures": ["MT5ForConditionalGeneration"]},
    "derived keys": FLAN | {"feed_forward_proj": "gelu", "is_gated_act": True, "dense_act_fn": "relu"},
}
# They begin alike, which to an encoder shares nothing. The longest reaches past the last bucket of distances.
PROMPTS = [random_prompt(length) for length in (1, 28, 150, 28, 29)]
COUNT = 16


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model's folder, transformers' model, and its answers to the prompts."""

    @cache
    def make(name):
        write_t5(folder := tmp_path_factory.mktemp("t5"), **MODELS[name])
        reference = AutoModelForSeq2SeqLM.from_pretrained(folder)
        return folder, reference, [greedy(reference, prompt, COUNT) for prompt in PROMPTS]

    return make


@pytest.fixture(scope="module")
def sharded_answers():
    with rank_processes(2) as function:
        yield function


def assert_alike(found, expected):
    for (tokens, scores), (expected_tokens, expected_scores) in zip(found, expected, strict=True):
        assert tokens == expected_tokens
        assert scores == pytest.approx(expected_scores, abs=TOLERANCE)


def scored(outputs):
    return [(ids(output), logprobs(output)) for output in outputs]


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_one_shard(made, name, kernels):
    folder, _, expected = made(name)
    assert_alike(answers(folder, PROMPTS, COUNT, kernels=kernels, max_step_tokens=24), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_two_shards(made, sharded_answers, name):
    folder, _, expected = made(name)
    assert_alike(sharded_answers(folder, PROMPTS, COUNT, 2), expected)


def test_padded_and_overlapped_steps(made):
    folder, _, expected = made("flan-t5")
    assert_alike(answers(folder, PROMPTS, COUNT, kernels="reference", cuda_graphs=(2, 8), overlap=True), expected)


@pytest.mark.parametrize("name", ["t5", "flan-t5", "mt0"])
def test_as_transformers_saves_it_today(made, name, tmp_path):
    """Its config calls every head tied, and `scale_decoder_outputs` tells T5 from Flan-T5."""
    _, reference, expected = made(name)
    write_t5(tmp_path)
    (tmp_path / "pytorch_model.bin").unlink()
    reference.save_pretrained(tmp_path)
    assert_alike(answers(tmp_path, PROMPTS, COUNT), expected)


@pytest.mark.parametrize("kept", ["encoder.embed_tokens", "decoder.embed_tokens", "lm_head"])
def test_the_embedding_under_any_of_its_names(made, kept, tmp_path):
    tensors = write_t5(tmp_path)
    own = {name: tensor for name, tensor in tensors.items() if tensor is not tensors["shared.weight"] or kept in name}
    (tmp_path / "pytorch_model.bin").unlink()
    save_file(own, tmp_path / "model.safetensors")
    assert_alike(answers(tmp_path, PROMPTS, COUNT), made("t5")[2])


def test_quantised_at_load(tmp_path):
    """On weights that int8 holds exactly."""
    tensors, kind = write_t5(tmp_path, **FLAN, num_heads=2), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and "bias" not in name:
            tensor.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind)))
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    expected = greedy(AutoModelForSeq2SeqLM.from_pretrained(tmp_path), PROMPTS[1], 4)
    assert_alike(answers(tmp_path, PROMPTS[1:2], 4, quantize="eetq"), [expected])
    sizes = [
        check_model(Kvargs.parse({"weight_dir": tmp_path, "quantize": how})).ranks[0].weights for how in (None, "eetq")
    ]
    assert sizes[0] > 3 * sizes[1]


def test_preemption_keeps_the_answers(made):
    folder, reference, _ = made("flan-t5")
    prompts = [random_prompt(20, seed) for seed in range(4)]
    with running_engine(folder, max_total_token_num=110) as engine:
        outputs = generate(engine, *(request(prompt, 50) for prompt in prompts))
        assert engine.stats().preemptions
    assert_alike(scored(outputs), [greedy(reference, prompt, 50) for prompt in prompts])


def test_resuming_and_the_prefix_cache(made):
    folder, _, expected = made("flan-t5")
    tokens, scores = expected[1]
    with running_engine(folder) as engine:
        for done, cached in ((5, 0), (9, 28), (0, 27)):
            [output] = generate(engine, request(PROMPTS[1], COUNT, generated_ids=tuple(tokens[:done])))
            assert_alike(scored([output]), [(tokens[done:], scores[done:])])
            assert output.prefill.cached_tokens == cached
        assert generate(engine, request(PROMPTS[4]))[0].prefill.cached_tokens == 0


def test_speculation_keeps_the_answer(made):
    folder, reference, _ = made("t5")
    with running_engine(folder, speculate=3) as engine:
        outputs = generate(engine, request(PROMPTS[1], 80))
        assert engine.stats().accepted_draft_tokens
    assert_alike(scored(outputs), [greedy(reference, PROMPTS[1], 80)])


def test_the_penalty_counts_no_token_of_the_input(made):
    folder, reference, expected = made("flan-t5")
    prompt = PROMPTS[1] + expected[1][0]
    fed = reference.generate(torch.tensor([prompt]), max_new_tokens=COUNT, repetition_penalty=3.0, eos_token_id=None)
    with running_engine(folder) as engine:
        assert ids(generate(engine, request(prompt, COUNT, repetition_penalty=3))[0]) == fed[0, 1:].tolist()


def test_the_longest_input_beside_streams(made):
    folder, reference, _ = made("flan-t5")
    longest = random_prompt(1023, seed=1)
    with running_engine(folder, max_step_tokens=16) as engine:
        streams = [request(prompt, 60) for prompt in PROMPTS[:2]]
        for one in streams:
            engine.add(one)
        assert_alike(scored(generate(engine, request(longest, 9))), [greedy(reference, longest, 1)])
        assert_alike(scored(collect(engine, streams)), [greedy(reference, prompt, 60) for prompt in PROMPTS[:2]])
        with pytest.raises(RequestError, match="has 1024 tokens, and at most 1023 fit"):
            engine.add(request([*longest, 1]))


def test_a_sequence_may_fill_the_cache(made):
    with running_engine(made("t5")[0], max_total_token_num=40) as engine:
        outputs = generate(engine, *(request(random_prompt(length), 99) for length in (39, 30)))
    assert [len(output.tokens) for output in outputs] == [1, 10]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora(made, tmp_path):
    folder, reference, expected = made("flan-t5")
    adapted = greedy(make_adapter(copy.deepcopy(reference), tmp_path, task_type="SEQ_2_SEQ_LM"), PROMPTS[1], COUNT)
    assert adapted[0] != expected[1][0]
    with running_engine(folder, lora_adapters={"a": str(tmp_path)}) as engine:
        outputs = generate(engine, *(request(PROMPTS[1], COUNT, adapter_id=name) for name in (None, "a", None)))
    assert_alike(scored(outputs), [expected[1], adapted, expected[1]])
    with LLM(tmp_path, data_type="float32") as merged:
        [result] = merged.generate(PROMPTS[1], SamplingParams(max_new_tokens=COUNT, ignore_eos=True), use_tqdm=False)
    assert result.token_ids == adapted[0]


def test_forward_is_refused(made):
    model, one = T5TpPartModel({"weight_dir": made("t5")[0], "max_total_token_num": 99}), torch.tensor([1])
    with pytest.raises(ValueError, match="no argument for an encoder's input"):
        model.forward(1, 1, 1, one, model.req_manager.alloc(1), one - 1, one)


def test_check_counts_the_encoder(made):
    folder, reference, _ = made("flan-t5")
    report = check_model(Kvargs.parse({"weight_dir": folder, "max_seq_length": None}))
    assert report.ranks[0].weights == 4 * reference.num_parameters()
    assert report.ranks[0].per_slot == 4 * 2 * 2 * 3 * 16  # float32 keys and values of the decoder's two layers
    assert (report.problems, report.limits.max_seq_length) == ([], 1024)
    assert "relative positions" in report.to_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["T5EncoderModel"]}, "only T5ForConditionalGeneration"),
        ({"architectures": ["T5Model"]}, "only T5ForConditionalGeneration"),
        ({"architectures": ["MT5Model"], "model_type": "mt5"}, "only T5ForConditionalGeneration"),
        ({"architectures": ["UMT5ForConditionalGeneration"], "model_type": "umt5"}, "choose T5 or mT5"),
        ({"feed_forward_proj": "gated-mish"}, "the supported values are"),
        ({"relative_attention_max_distance": 16}, "relative_attention_max_distance"),
        ({"decoder_start_token_id": 577}, "at most 576"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    [problem] = check_model(Kvargs.parse({"weight_dir": tmp_path})).problems
    assert message in problem


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_published(sharded_answers, name):
    folder = locate_model(name)
    reference = AutoModelForSeq2SeqLM.from_pretrained(folder)
    texts = [
        "translate English to German: The house by the sea is old.",
        "summarize: " + "The ferry was late again. " * 30,
    ]
    with LLM(folder) as llm:
        results = llm.generate(texts, SamplingParams(max_new_tokens=12, ignore_eos=True), use_tqdm=False)
    prompts = [result.prompt_ids for result in results]
    expected = [greedy(reference, prompt, 12) for prompt in prompts]
    assert_alike([(one.token_ids, [token.logprob for token in one.tokens]) for one in results], expected)
    assert_alike(sharded_answers(folder, prompts, 12, 2), expected)
