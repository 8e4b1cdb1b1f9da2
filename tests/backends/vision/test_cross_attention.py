"""Tiny Mllama and Idefics models, whose text reads its images through cross-attention, against transformers."""

import base64
import math
import re
import shutil
from dataclasses import replace
from functools import cache

import gguf
import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import RepetitionPenaltyLogitsProcessor

from tests.support.cross_attention import IMAGE, make_cross_model
from tests.support.server import Server
from tests.support.vision import picture
from tgi_backends import LLM, RequestError, SamplingParams
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.memory import fit_limits

WIDE, TALL, SMALL, LARGE = picture(0, (30, 14)), picture(1, (15, 45)), picture(2, (9, 9)), picture(3, (40, 40))
Q8_0 = gguf.GGMLQuantizationType.Q8_0
GREEDY = SamplingParams(max_new_tokens=6, ignore_eos=True)
OPTIONS = {"data_type": "float32", "device": "cpu", "max_total_token_num": 1024}
# For Mllama the pictures fill 2, 3, 1 and 4 of their 4 tiles.
PROMPTS = [
    (f"{IMAGE}What is it?", [WIDE]),
    (f" Is {IMAGE} like {IMAGE}{IMAGE} or {IMAGE} {IMAGE}", [WIDE, TALL, SMALL, LARGE, WIDE]),
    (f"{IMAGE}{IMAGE}Which?", [SMALL, TALL]),
]
OWN_PROMPTS = {
    "mllama": [(f"<|begin_of_text|>Look: {IMAGE} well?", [TALL]), ("Only text", [])],
    "idefics": [
        (f"{IMAGE}One.</s>Two</s> {IMAGE}three<end_of_utterance></s>four", [WIDE, TALL]),
        (f"{IMAGE}The end</s>", [WIDE]),
    ],
}
both = pytest.mark.parametrize("name", OWN_PROMPTS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda name: make_cross_model(tmp_path_factory.mktemp(name), name))


def answers(llm, reference, prompts, params=GREEDY):
    texts, files = zip(*prompts, strict=True)
    return llm.generate(list(map(reference.spelt, texts)), params, images=files, use_tqdm=False)


def assert_answers(llm, reference, prompts, params=GREEDY, **options):
    given = answers(llm, reference, prompts, params)
    for prompt, answer in zip(prompts, given, strict=True):
        prompt_ids, tokens, logprobs = reference.greedy(*prompt, params.max_new_tokens, **options)
        assert (answer.error, answer.prompt_ids, answer.token_ids) == (None, prompt_ids, tokens)
        assert [token.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=2e-3)
    return given


@both
@pytest.mark.parametrize(("kernels", "step_tokens"), [("auto", 7), ("reference", 512)])
def test_prompts_and_answers_are_those_of_transformers(models, name, kernels, step_tokens):
    with LLM(models(name).folder, kernels=kernels, max_step_tokens=step_tokens, **OPTIONS) as llm:
        assert_answers(llm, models(name), PROMPTS + OWN_PROMPTS[name])


@both
def test_the_prefix_cache_goes_by_the_images_content(models, name):
    reference, text = models(name), f"Is {IMAGE} the same as {IMAGE} or not?"
    with LLM(reference.folder, **OPTIONS) as llm:

        def cached(files):
            before = llm._engine.stats().prefix_hit_tokens
            (answer,) = assert_answers(llm, reference, [(text, files)])
            return llm._engine.stats().prefix_hit_tokens - before >= len(answer.prompt_ids) - 1

        sent = [[WIDE, TALL], [TALL, WIDE], [WIDE, SMALL], [WIDE, TALL]]
        assert list(map(cached, sent)) == [False, False, False, True]


def test_output_that_read_an_image_after_eos_is_no_prefix_of_a_prompt(models):
    reference, start = models("idefics"), f"{IMAGE}The end</s>"
    forced = replace(
        GREEDY, logit_bias={reference.processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>"): 100}
    )
    with LLM(reference.folder, **OPTIONS) as llm:
        answers(llm, reference, [(start, [WIDE])], forced)
        assert_answers(llm, reference, [(start + "<end_of_utterance>" * 4, [WIDE])])


@both
def test_pre_emption_keeps_the_answers(models, name):
    reference, prompts = models(name), [(f"{IMAGE}Well?", [file]) for file in (WIDE, TALL)]
    each = len(reference.inputs(*prompts[0])["input_ids"][0]) + {"mllama": 68, "idefics": 5}[name]
    with LLM(reference.folder, **OPTIONS | {"max_total_token_num": 2 * each + 30}) as llm:
        answers(llm, reference, prompts, replace(GREEDY, max_new_tokens=1))  # encoded, so that both start together
        assert_answers(llm, reference, prompts, replace(GREEDY, max_new_tokens=36))
        assert llm._engine.stats().preemptions


@both
@pytest.mark.parametrize("max_images", [0, 8])
def test_text_alone(models, name, max_images):
    """Idefics's cross-attention layers still add their MLPs, and Mllama's add nothing."""
    prompt_ids, tokens, logprobs = models(name).greedy("Only text", [], 6)
    with LLM(models(name).folder, max_images=max_images, **OPTIONS) as llm:
        (answer,) = llm.generate(prompt_ids, GREEDY, use_tqdm=False)
    assert answer.token_ids == tokens
    assert [token.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=2e-3)


def test_the_image_token_of_mllama_has_no_logit(models):
    reference, prompt = models("mllama"), (f"{IMAGE}Is it like {IMAGE}", [WIDE, TALL])
    expected, image = reference.logits(*prompt).log_softmax(-1), reference.model.config.image_token_index
    with LLM(reference.folder, max_step_tokens=50, **OPTIONS) as llm:
        (answer,) = answers(llm, reference, [prompt], replace(GREEDY, prompt_logprobs=True))
        ids = answer.prompt_ids
        scores = [math.nan if token == image else expected[at, token].item() for at, token in enumerate(ids[1:])]
        assert [token.id for token in answer.prompt_tokens] == ids
        assert [token.logprob for token in answer.prompt_tokens[1:]] == pytest.approx(scores, abs=2e-3, nan_ok=True)

        def penalise(seen, logits):  # transformers' own fails on this id
            return RepetitionPenaltyLogitsProcessor(1.5)(seen.clamp(max=image - 1), logits)

        penalised = replace(GREEDY, repetition_penalty=1.5)
        assert_answers(llm, reference, [prompt, PROMPTS[0]], penalised, logits_processor=[penalise])
        with pytest.raises(RequestError, match=f"This model's are 0 to {image - 1}"):
            llm.generate("Hi", replace(GREEDY, logit_bias={image: 1}))
        with pytest.raises(RequestError, match=f"This model's are 0 to {image + 7}"):
            llm.generate([image + 8], GREEDY)


def test_the_names_of_transformers_5(models, tmp_path):
    reference = models("mllama")
    assert "language_model.model.embed_tokens.weight" in load_file(reference.folder / "model.safetensors")
    shutil.copytree(reference.folder, tmp_path, dirs_exist_ok=True)
    save_file(reference.model.state_dict(), tmp_path / "model.safetensors")
    with LLM(tmp_path, **OPTIONS) as llm:
        assert_answers(llm, reference, PROMPTS[:1])


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 500, "factor": 4.0}
VARIANTS = {
    "idefics": {"alpha_type": "vector", "use_resampler": False, "qk_layer_norms": False, "cross_layer_interval": 1},
    # The text stays within the positions, and would not if the images counted.
    "mllama": {"cross_attention_layers": [2], "rope_parameters": DYNAMIC, "max_position_embeddings": 64},
}


@both
def test_other_configs(name, tmp_path):
    reference = make_cross_model(tmp_path, name, **VARIANTS[name])
    with LLM(tmp_path, **OPTIONS) as llm:
        assert_answers(llm, reference, PROMPTS[1:2])


@both
def test_forward_keeps_the_images_slots_with_the_request(models, name):
    reference = models(name)
    sizes = {"max_req_num": 2, "max_seq_length": 64, "max_step_tokens": 9, "return_all_prompt_logprobs": True}
    model = TpPartModel({"weight_dir": str(reference.folder), **OPTIONS, **sizes})
    prompts = [PROMPTS[1], ("Only text", [])]
    ids, tokens, logprobs = zip(*(reference.greedy(*prompt, 2) for prompt in prompts), strict=True)
    rows, lengths = model.req_manager.alloc(2), torch.tensor(list(map(len, ids)))
    params = [{"images": files} for _, files in prompts]

    logits = model.forward(2, None, None, torch.tensor(ids[0] + ids[1]), rows, None, lengths, params)
    torch.testing.assert_close(logits, torch.cat([reference.logits(*one) for one in prompts]), atol=2e-3, rtol=0)
    logits = model.forward(2, None, None, torch.tensor(tokens)[:, 0], rows, None, lengths + 1, is_prefill=False)
    assert logits.log_softmax(-1).max(-1).values.tolist() == pytest.approx([own[1] for own in logprobs], abs=2e-3)

    for row, length in zip(rows, lengths + 1, strict=True):
        model.req_manager.free(row, model.req_manager.req_to_token_indexs[row, :length])
    assert model.mem_manager.can_use_mem_size == model.mem_manager.size


def test_a_cache_that_is_too_small_for_the_images_says_so(models):
    reference = models("mllama")
    kvargs = {"weight_dir": str(reference.folder), "max_seq_length": 40}
    checkpoint = open_checkpoint(Kvargs.parse(kvargs | OPTIONS))
    roomy = fit_limits(checkpoint, Kvargs.parse(kvargs | {"max_total_token_num": None}))
    assert roomy.slots > 8 * 68 + 40 and not roomy.notes
    (note,) = fit_limits(checkpoint, Kvargs.parse(kvargs | {"max_total_token_num": 150})).notes
    assert "can have 2 images instead of 8: each takes 68" in note
    with LLM(reference.folder, **OPTIONS | {"max_total_token_num": 150, "max_seq_length": 40}) as llm:
        assert_answers(llm, reference, PROMPTS[:1])
        (refused,) = answers(llm, reference, [(IMAGE * 3, [WIDE] * 3)])
        assert "raise --max-batch-total-tokens" in refused.error


@pytest.mark.slow
@both
def test_two_shards_quantised_at_load(name, tmp_path):
    """On weights that int8 holds exactly, so that quantising them changes nothing."""
    reference = make_cross_model(tmp_path, name)
    for key, weight in reference.model.named_parameters():
        if weight.dim() == 2 and not re.search("vision_model|projector|perceiver", key):
            padded = torch.nn.functional.pad(weight.data, (0, -weight.shape[1] % 32)).numpy()
            rounded = gguf.dequantize(gguf.quantize(padded, Q8_0), Q8_0)
            weight.data.copy_(torch.from_numpy(rounded)[:, : weight.shape[1]])
    reference.model.save_pretrained(tmp_path)
    with LLM(tmp_path, world_size=2, quantize="eetq", max_step_tokens=32, **OPTIONS) as llm:
        assert_answers(llm, reference, PROMPTS + OWN_PROMPTS[name])


@pytest.mark.slow
@pytest.mark.exhaustive
@both
def test_padded_steps_on_tritons_kernels(name, tmp_path):
    small = {"mllama": {"cross_attention_layers": [1]}, "idefics": {"alpha_type": "vector"}}[name]
    reference = make_cross_model(tmp_path, name, num_hidden_layers=2, **small)
    options = OPTIONS | {"device": "cuda" if torch.cuda.is_available() else "cpu", "max_step_tokens": 64}
    with LLM(tmp_path, kernels="triton", cuda_graphs=[4], **options) as llm:
        prompts = [(f"Is {IMAGE} it?", [WIDE]), OWN_PROMPTS[name][1]]
        assert_answers(llm, reference, prompts, replace(GREEDY, max_new_tokens=2))


@pytest.mark.slow
def test_a_chat_through_the_launcher(models):
    reference, url = models("mllama"), "data:image/png;base64," + base64.b64encode(WIDE).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0, "logprobs": True}
    prompt_ids, _, logprobs = reference.greedy(f"<|begin_of_text|>user: {IMAGE}What is it?assistant:", [WIDE], 4)
    # The image's 68 rows do not count against the limit.
    with Server(reference.folder, "--max-total-tokens", 48) as server:
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60, trust_env=False).json()
    assert reply["usage"]["prompt_tokens"] == len(prompt_ids)
    assert [one["logprob"] for one in reply["choices"][0]["logprobs"]["content"]] == pytest.approx(logprobs, abs=2e-3)
