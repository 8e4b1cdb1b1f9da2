"""A published model, on fewer tiles than its own seventeen."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.pictures import with_longest_edge
from tests.support.vision import Reference, saved
from tgi_backends import LLM, SamplingParams
from tgi_backends.hub.locate import locate_model

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    published = locate_model("HuggingFaceTB/SmolVLM-256M-Instruct", report=print)
    folder = with_longest_edge(published, tmp_path_factory.mktemp("smolvlm"), 1024)
    image = Image.new("RGB", (600, 300), "white")  # two tiles, and the whole
    ImageDraw.Draw(image).circle((150, 150), 100, "red")
    ImageDraw.Draw(image).rectangle((350, 60, 530, 240), "blue")
    parts = [{"type": "image", "image": saved(image)}, {"type": "text", "text": "Which shapes are in the picture?"}]
    chat, processor = [{"role": "user", "content": parts}], AutoProcessor.from_pretrained(folder)
    reference = Reference(folder, AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), processor)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return folder, chat, reference.greedy(text, [saved(image)], 12)


@pytest.mark.parametrize("shards", [1, 2])
def test_smolvlm_gives_transformers_tokens(case, shards):
    folder, chat, (prompt_ids, tokens, logprobs) = case
    with LLM(folder, data_type="float32", device="cpu", world_size=shards, max_total_token_num=1024) as llm:
        (answer,) = llm.chat(chat, SamplingParams(max_new_tokens=12, ignore_eos=True))
    assert (answer.prompt_ids, answer.token_ids) == (prompt_ids, tokens)
    assert [token.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=0.02)
