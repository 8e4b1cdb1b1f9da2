"""Images in `LLM` and in `forward`."""

import multiprocessing
from base64 import b64encode
from concurrent.futures import ProcessPoolExecutor
from io import BytesIO

import pytest
import torch
from PIL import Image

from tests.backends.vision.test_families import FILES, GREEDY, OPTIONS, cases
from tests.support.server import free_port
from tests.support.vision import picture
from tgi_backends import LLM
from tgi_backends.common.errors import RequestError
from tgi_backends.models import TpPartModel


@pytest.fixture(scope="module")
def llm(references):
    with LLM(references("qwen2_vl").folder, **OPTIONS) as llm:
        yield llm


def test_a_chat_takes_pil_images_and_data_urls(llm, references):
    reference, images = references("qwen2_vl"), [Image.open(BytesIO(file)) for file in FILES[:2]]
    parts = [{"type": "image", "image": images[0]}, {"type": "text", "text": "and"}]
    url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(FILES[1]).decode()}"}}
    (answer,) = llm.chat([{"role": "user", "content": [*parts, url]}], GREEDY)
    text = reference.processor.apply_chat_template([{"role": "user", "content": [*parts, {"type": "image"}]}])
    text = text.removeprefix(reference.processor.tokenizer.bos_token)  # the processor adds its own
    assert (answer.prompt_ids, answer.token_ids) == reference.greedy(text, FILES[:2], GREEDY.max_new_tokens)[:2]
    with pytest.raises(RequestError, match="Conversation 0: A part is"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": "photo.png"}]}])


def test_images_go_before_a_text_without_placeholders(llm, references):
    text = "<|vision_start|><|image_pad|><|vision_end|>Say"
    prompt, tokens, _ = references("qwen2_vl").greedy(text, FILES[:1], GREEDY.max_new_tokens)
    answers = llm.generate(["Say", prompt, "Say"], GREEDY, images=[FILES[0], [FILES[0]], None])
    assert [answer.token_ids == tokens for answer in answers] == [True, True, False]
    for prompts, images, message in [
        (["a", "b"], FILES, "an entry for each of 2 prompts"),
        ("a", "photo.png", "bytes of its file, or a PIL image"),
        (text, FILES[:2], "for each of its 2 images"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate(prompts, images=images)


@pytest.mark.parametrize("name", ["idefics3", "idefics2", "llava_next", "qwen2_5_vl", "llama4"])
def test_odd_sizes_are_served_or_refused_by_name(references, name):
    sizes = [(1, 1), (3, 1), (1, 200), (200, 1)]
    with LLM(references(name).folder, **OPTIONS) as llm:
        for size in sizes:
            try:
                (answer,) = llm.generate("Say", GREEDY, images=picture(0, size), use_tqdm=False)
            except RequestError as error:
                assert "cannot take an image of {} x {}".format(*size) in str(error)
            else:
                assert (answer.error, answer.finish_reason) == (None, "length")


def forward(model, tokens, rows, lengths, *arguments, **options):
    lengths = torch.tensor(lengths)
    return model.forward(None, None, None, torch.tensor(tokens), rows, None, lengths, *arguments, **options)


def prefill_and_decode(kvargs, prompts, params):
    """The prompts' logits, and the logprobs of three more greedy tokens for each."""
    model = TpPartModel(OPTIONS | {"max_step_tokens": 9, "max_seq_length": 128} | kvargs)
    rows, lengths = model.req_manager.alloc(len(prompts)), list(map(len, prompts))
    logits = forward(model, [token for prompt in prompts for token in prompt], rows, lengths, params)
    last = logits[torch.tensor(lengths).cumsum(0) - 1] if kvargs.get("return_all_prompt_logprobs") else logits
    steps = [last]
    for step in range(1, 3):
        tokens = steps[-1].argmax(-1).tolist()
        steps.append(forward(model, tokens, rows, [length + step for length in lengths], is_prefill=False))
    return logits, torch.stack(steps, 1).log_softmax(-1).amax(-1)


def with_images(reference, name):
    prompts, _, logprobs = zip(*(reference.greedy(*case, 3) for case in cases(name)), strict=True)
    encoded = {"type": "base64", "data": b64encode(FILES[1]).decode()}
    params = [{"images": [FILES[0], encoded]}, {"images": [Image.open(BytesIO(FILES[2])), FILES[0]]}]
    return prompts, params, torch.tensor(logprobs)


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3", "paligemma"])
@pytest.mark.parametrize("every_row", [False, True])
def test_forward_takes_images_and_decodes_after_them(references, name, every_row):
    reference = references(name)
    prompts, params, expected = with_images(reference, name)
    kvargs = {"weight_dir": reference.folder, "return_all_prompt_logprobs": every_row}
    logits, logprobs = prefill_and_decode(kvargs, prompts, params)
    torch.testing.assert_close(logprobs, expected, atol=2e-3, rtol=0)
    if every_row:
        whole = torch.cat([reference.model(**reference.inputs(*case)).logits[0] for case in cases(name)])
        torch.testing.assert_close(logits, whole, atol=5e-3, rtol=0)


@pytest.mark.slow
def test_forward_on_two_ranks(references):
    prompts, params, expected = with_images(references("qwen2_vl"), "qwen2_vl")
    kvargs = {"weight_dir": references("qwen2_vl").folder, "world_size": 2}
    kvargs |= {"master_addr": "127.0.0.1", "master_port": free_port()}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        ranks = [pool.submit(prefill_and_decode, kvargs | {"tp_rank": rank}, prompts, params) for rank in range(2)]
        for rank in ranks:
            torch.testing.assert_close(rank.result(240)[1], expected, atol=2e-3, rtol=0)


def test_forward_refuses_bad_images_and_changes_nothing(references):
    model = TpPartModel({"weight_dir": references("qwen2_vl").folder, **OPTIONS})
    rows = model.req_manager.alloc(1)
    for params, message in [
        ([{"images": FILES[:1]}], "has 0 image tokens"),
        ([{"images": FILES[:1]}] * 2, "for each request"),
        ([{"images": [], "audios": [b"x"]}], "no other media"),
        ([{"images": [b"text"]}], "not a valid file"),
        ([{"images": [{"type": "url", "data": "photo.png"}]}], "No URL is fetched"),
    ]:
        with pytest.raises(ValueError, match=message):
            forward(model, [1, 2], rows, [2], params)
    assert model.mem_manager.can_use_mem_size == OPTIONS["max_total_token_num"]
