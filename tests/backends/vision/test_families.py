"""A tiny model of each vision family against transformers."""

import json
import shutil

import pytest
from safetensors.torch import save_file

from tests.support.vision import KINDS, picture
from tgi_backends import LLM, SamplingParams

FILES = [picture(0), picture(1, (30, 70)), picture(2, (9, 9))]
GREEDY = SamplingParams(max_new_tokens=6, ignore_eos=True)
OPTIONS = {"data_type": "float32", "device": "cpu", "max_total_token_num": 1024}


def cases(name):
    marker = KINDS[name].marker
    return [
        (f"Is{marker}like this: {marker} or not?", FILES[:2]),
        (f"{marker}{marker}What is it?", [FILES[2], FILES[0]]),
    ]


def assert_answers(llm, reference, prompts):
    texts, files = zip(*prompts, strict=True)
    for prompt, answer in zip(prompts, llm.generate(texts, GREEDY, images=files, use_tqdm=False), strict=True):
        prompt_ids, tokens, logprobs = reference.greedy(*prompt, GREEDY.max_new_tokens)
        assert (answer.error, answer.prompt_ids, answer.token_ids) == (None, prompt_ids, tokens)
        assert [token.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=2e-3)


@pytest.mark.parametrize("name", KINDS)
def test_prompts_and_answers_are_those_of_transformers_in_short_chunks(references, name):
    reference = references(name)
    with LLM(reference.folder, max_step_tokens=7, **OPTIONS) as llm:
        assert_answers(llm, reference, cases(name))
        assert_answers(llm, reference, cases(name)[:1])  # from the prefix cache


@pytest.mark.parametrize("name", KINDS)
def test_the_names_of_transformers_5_load_on_the_reference_kernels(references, name, tmp_path):
    reference = references(name)
    shutil.copytree(reference.folder, tmp_path, dirs_exist_ok=True)
    save_file({key: one.clone() for key, one in reference.model.state_dict().items()}, tmp_path / "model.safetensors")
    # It also keeps the image processor's settings inside the processor's.
    settings = tmp_path / "preprocessor_config.json"
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": json.loads(settings.read_text())}))
    settings.unlink()
    with LLM(tmp_path, kernels="reference", **OPTIONS) as llm:
        assert_answers(llm, reference, cases(name)[:1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen2_vl"])
def test_two_shards(references, name):
    with LLM(references(name).folder, world_size=2, max_step_tokens=16, **OPTIONS) as llm:
        assert_answers(llm, references(name), cases(name))
