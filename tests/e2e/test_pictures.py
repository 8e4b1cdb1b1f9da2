"""Pictures through the launcher and through TGI's protocols, against transformers on a tiny SmolVLM."""

import base64
import io
import tempfile
from types import SimpleNamespace

import grpc
import httpx
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from tests.adapter.client import Router
from tests.support.server import Server

pytestmark = pytest.mark.slow

NEW_TOKENS = 5
BEFORE, AFTER = "Look at this\n", "\n\nIt shows"


def draw(colour, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((2, 2, size[0] // 2, size[1] - 2), colour)
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return SimpleNamespace(image=image, file=file.getvalue(), url=url)


WIDE, SQUARE = draw("red", (90, 40)), draw("blue", (50, 50))


@pytest.fixture(scope="module")
def served():
    """SmolVLM's own tokenizer and template, with small tiles and random weights."""
    source = snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*"
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.AutoProcessor.from_pretrained(source, image_seq_len=4, **sizes)
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=small | {"model_type": "llama", "vocab_size": 49280, "pad_token_id": 2, "initializer_range": 0.3},
        vision_config=small | {"image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=2,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()

    def expect(inputs):
        prompt = inputs["input_ids"][0].tolist()
        return prompt, model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :].tolist()

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/model")
        processor.save_pretrained(f"{folder}/model")
        with (
            Server(f"{folder}/model", "--max-total-tokens", 512, "--shard-uds-path", f"{folder}/shard") as server,
            httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
        ):
            yield SimpleNamespace(
                http=http,
                socket=f"{folder}/shard-0",
                processor=processor,
                expect=expect,
                plain=expect(processor(text=f"{BEFORE}<image>{AFTER}", images=[WIDE.image], return_tensors="pt")),
            )


def test_a_chat_gives_the_prompt_and_answer_of_transformers_to_each_choice(served):
    def messages(part):
        first = {"role": "user", "content": [part(WIDE), {"type": "text", "text": "\nWhat is it?"}]}
        second = {"role": "user", "content": [{"type": "text", "text": "And this?\n"}, part(SQUARE)]}
        return [first, {"role": "assistant", "content": "An egg."}, second]

    inputs = served.processor.apply_chat_template(
        messages(lambda one: {"type": "image", "image": one.image}),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    prompt, answer = served.expect(inputs)
    body = {"messages": messages(lambda one: {"type": "image_url", "image_url": {"url": one.url}})}
    assert [
        token["id"] for token in served.http.post("/chat_tokenize", json=body).json()["tokenize_response"]
    ] == prompt
    body |= {"n": 2, "temperature": 0, "max_tokens": NEW_TOKENS}
    reply = served.http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert [choice["message"]["content"] for choice in reply["choices"]] == [served.processor.decode(answer)] * 2


def test_markdown_gives_the_tokens_of_transformers(served):
    parameters = {"max_new_tokens": NEW_TOKENS, "decoder_input_details": True}
    body = {"inputs": f"{BEFORE}![]({WIDE.url}){AFTER}", "parameters": parameters}
    details = served.http.post("/generate", json=body).json()["details"]
    assert tuple([token["id"] for token in details[key]] for key in ("prefill", "tokens")) == served.plain


def test_a_broken_file_is_refused(served):
    for url in (WIDE.url[:-100], "data:image/png;base64,"):
        answer = served.http.post("/generate", json={"inputs": f"![]({url})"})
        assert (answer.status_code, "An image" in answer.json()["error"]) == (422, True)


@pytest.mark.parametrize("version", [2, 3])
def test_under_tgis_router_a_bad_image_harms_no_other_request(served, version):
    router = Router(served.socket, version)

    def request(number, url, file, **fields):
        if version == 3 and file:
            fields["input_chunks"] = {"chunks": [{"text": BEFORE}, {"image": {"data": file}}, {"text": AFTER}]}
        return router.request(number, f"{BEFORE}![]({url}){AFTER}", NEW_TOKENS, **fields)

    broken = request(0, "data:image/png;base64,AAAA", b"broken")
    router.call("Warmup", batch={"requests": [broken]})  # it is never run
    prompt, answer = served.plain
    router.generate(
        broken,
        request(1, WIDE.url, WIDE.file),
        request(2, WIDE.url, None),
        request(3, "http://127.0.0.1:9/never-fetched.png", None),
        request(4, WIDE.url, WIDE.file, truncate=len(prompt) - 2, prefill_logprobs=True),
        request(5, WIDE.url, WIDE.file, truncate=len(prompt) - 8),
    )
    assert router.ids(1) == router.ids(2) == answer
    assert router.generations[4][0].prefill_tokens.ids == prompt[2:]
    assert [router.finish(number).text for number in (0, 3, 5)] == ["", "", ""]
    with pytest.raises(grpc.RpcError, match="would cut an image"):
        router.generate(request(6, WIDE.url, WIDE.file, truncate=8))
