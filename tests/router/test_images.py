"""Images on every route, over a scripted shard whose "files" are texts: each character is a token of the image."""

import base64
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pytest

from tests.router.helpers import events, eventually, generate
from tests.router.scripted_shard import ScriptedShard
from tests.router.test_faults import IMPATIENT, scripted
from tests.support.scripted_model import make_tokenizer
from tests.support.web_server import web_server
from tgi_backends.specs.vision import VisionSpec
from tgi_backends.text.chat import load_chat
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.openai.chat import read_conversation
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.chat.rendering import render_conversation

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}<pic>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %};{% endfor %}"
)
CHAT = "/v1/chat/completions"


class SeeingShard(ScriptedShard):
    def Info(self, request, context):
        info = super().Info(request, context)
        info.vision.MergeFrom(pb.Vision(token_id=259, placeholder="<pic>", marker="[<pic>]", adds_special_tokens=True))
        return info

    def Warmup(self, request, context):
        return pb.WarmupResponse(max_input_tokens=299, max_total_tokens=300, max_supported_total_tokens=999)

    def ExpandImages(self, request, context):
        if b"broken" in request.files:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Image 1 is broken.")
        return pb.ExpandImagesResponse(replacements=["<row>" * len(file.strip(b"\0")) for file in request.files])


@pytest.fixture(scope="module")
def running():
    with tempfile.TemporaryDirectory() as folder, web_server() as allowed, web_server() as other:
        reference = make_tokenizer(Path(folder), TEMPLATE, special=["<pic>", "<row>"])
        flags = f"--tokenizer-name {folder} --max-images 3 --image-host {allowed.host} --max-concurrent-requests 16"
        program = IMPATIENT.replace(";", "; settings.IMAGE_FETCH_SECONDS = 2;", 1)
        with scripted(*flags.split(), program=program, shard=SeeingShard) as router:
            router.reference, router.allowed, router.other = reference, allowed, other
            yield router


@pytest.fixture
def router(running):
    running.shard.ends_at_once = True
    return running


def data(file):
    return "data:image/png;base64," + base64.b64encode(file.encode()).decode()


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def block(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data(file).split(",")[1]}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def sent(router):
    """The last prompt, with # for each token of an image, and its files."""
    request = router.shard.last_requests[-1]
    tokens = [router.reference.decode([token], False) for token in request.input_ids]
    return "".join("#" if token == "<row>" else token for token in tokens), request.images[:]


CHATS = {
    CHAT: {"messages": user(part(data("ab")), text("or"), {"type": "image_url", "image_url": data("c")})},
    "/v1/responses": {
        "input": user(
            {"type": "input_image", "image_url": data("ab"), "detail": "auto"},
            text("or", "input_text"),
            {"type": "input_image", "image_url": data("c")},
        )
    },
    "/v1/messages": {
        "messages": user(block("ab"), text("or"), {"type": "image", "source": {"type": "url", "url": data("c")}}),
        "max_tokens": 5,
    },
}
MARKDOWN = f"x![]({data('ab')})or![]({data('c')})"


@pytest.mark.parametrize("path", CHATS)
def test_each_chat_api_gives_the_same_prompt_and_counts_its_images(router, path):
    usage = router.http.post(path, json=CHATS[path]).json()["usage"]
    assert sent(router) == ("user:##or#;", [b"ab", b"c"])
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == len("user:##or#;")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"inputs": MARKDOWN}),
        ("/generate_stream", {"inputs": MARKDOWN}),
        ("/", {"inputs": MARKDOWN}),
        ("/invocations", {"inputs": MARKDOWN, "stream": True}),
        ("/v1/completions", {"prompt": ["no image", MARKDOWN]}),
        ("/vertex", {"instances": [CHATS[CHAT], {"inputs": "no image"}, {"inputs": f"![]({data('ab')})"}]}),
    ],
)
def test_markdown_in_a_plain_prompt(router, path, body):
    assert router.http.post(path, json=body).status_code == 200
    assert sent(router) == (("[##]", [b"ab"]) if path == "/vertex" else ("x[##]or[#]", [b"ab", b"c"]))
    assert not any(one.repeats_images for one in router.shard.last_requests)


def test_tokens_are_listed_and_counted(router):
    tokens = router.http.post("/tokenize", json={"inputs": MARKDOWN}).json()
    assert [token["text"] for token in tokens] == [*"x[", "<row>", "<row>", *"]or[", "<row>", "]"]
    chat = router.http.post("/chat_tokenize", json=CHATS[CHAT]).json()
    assert chat["templated_text"] == "user:<row><row>or<row>;"
    count = router.http.post("/v1/messages/count_tokens", json=CHATS["/v1/messages"]).json()
    assert count == {"input_tokens": len(chat["tokenize_response"])} == {"input_tokens": 11}


def test_what_is_typed_in_a_chat_stays_text(router):
    typed = f"<pic><row>![]({data('c')})"
    router.http.post(CHAT, json={"messages": [{"role": "system", "content": typed}, *user(part(data("a")))]})
    assert sent(router) == (f"system:{typed};user:#;", [b"a"])


def test_an_image_in_a_tools_result(router):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Here"), block("ab")]}
    messages = [*user(block("c")), {"role": "assistant", "content": [call]}, *user(result)]
    assert router.http.post("/v1/messages", json={"messages": messages, "max_tokens": 5}).status_code == 200
    prompt, files = sent(router)
    assert prompt.endswith(";user:<tool_response>\nHere##\n</tool_response>;")
    assert files == [b"c", b"ab"]


def test_a_template_with_tools_gets_a_results_image_in_the_next_turn(tmp_path):
    calls = "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    make_tokenizer(tmp_path, TEMPLATE.replace("};{", "}" + calls + ";{"), special=["<pic>"])
    chat = load_chat(tmp_path, load_tokenizer(tmp_path), vision=VisionSpec("test", 258, "<pic>"))
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    results = [{"role": "tool", "content": [text("Here"), part(url)]} for url in "bc"]
    body = ChatRequest.model_validate({"messages": [*user(part("a")), call, *results]})
    prompt, urls = render_conversation(chat, read_conversation(body, takes_images=True), None)
    assert (prompt.text.partition("</tool_call>;")[2], urls) == ("tool:Here;tool:Here;user:<pic><pic>;", [*"abc"])


def test_choices_share_one_copy_and_a_restarted_shard_gets_it_again(router):
    shard, count = router.shard, len(router.shard.admitted)
    shard.ends_at_once = False
    answer = router.pool.submit(router.http.post, CHAT, json=CHATS[CHAT] | {"n": 3})
    keys = eventually(lambda: shard.admitted[count:])
    shared = [([b"ab", b"c"], False), ([], True), ([], True)]
    assert [(one.images[:], one.repeats_images) for one in shard.last_requests] == shared
    for key in keys[:2]:
        shard.tell(key, "token")
    shard.tell(keys[2], "restart")
    eventually(lambda: len(shard.admitted) == count + 4)  # the one with no token yet is tried alone
    assert shard.last_requests[0].images == [b"ab", b"c"]
    shard.ends_at_once = True
    shard.tell(keys[2], "token")
    assert len(answer.result().json()["choices"]) == 3
    assert [(one.images[:], one.repeats_images) for one in shard.last_requests] == shared


def test_a_url_is_fetched_from_an_allowed_host_alone(router):
    redirect = f"http://{router.allowed.host}/to/"
    assert generate(router.http, f"![]({redirect}/file/abc)").status_code == 200
    assert sent(router) == ("[###]", [b"abc"])
    for url in (f"http://{router.other.host}/file/a", f"{redirect}http://{router.other.host}/file/a"):
        answer = generate(router.http, f"![]({url})")
        assert (answer.status_code, "--image-host" in answer.text, router.other.seen) == (422, True, [])


def test_large_files_reach_the_shard_and_count_as_bodies(router):
    url, count = f"http://{router.allowed.host}/zeros/{17 << 20}", len(router.shard.admitted)
    body = {"prompt": [f"a![]({url})", f"b![]({url})"], "n": 2}
    assert router.http.post("/v1/completions", json=body).status_code == 200
    assert len(router.shard.admitted) == count + 4
    assert [(list(map(len, one.images)), one.repeats_images) for one in router.shard.last_requests] == [
        ([17 << 20], False),  # each prompt had a message of its own
        ([], True),
    ]
    router.shard.ends_at_once = False
    held = router.pool.submit(generate, router.http, f"![]({url})")
    (key,) = eventually(lambda: router.shard.admitted[count + 4 :])
    assert generate(router.http, f"![]({url})").status_code == 429  # all bodies have 16 times 2 MB
    router.shard.tell(key, "end")
    assert held.result().status_code == 200


def test_a_slow_host_holds_up_only_its_own_request(router):
    slow = router.pool.submit(generate, router.http, f"![](http://{router.allowed.host}/drip/)")
    assert generate(router.http, MARKDOWN).status_code == 200
    assert (slow.result().status_code, "not fetched in 2 seconds" in slow.result().text) == (422, True)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ([part(data("broken"))], "Image 1 is broken"),
        ([part(data("a"))] * 4, "--max-images"),
        ([part(data("a" * 300))], "--max-total-tokens"),
        ([part("data:image/png;base64,?")], "not valid base64"),
        ([part("file:///etc/hostname")], "starts with `data:`"),
        ([{"type": "image_url"}], "needs"),
        ([{"type": "input_audio"}], "and `image_url` parts"),
    ],
)
def test_a_refusal_comes_before_the_stream(router, content, problem):
    count = len(router.shard.admitted)
    answer = router.http.post(CHAT, json={"messages": user(*content), "stream": True})
    assert (answer.status_code, len(router.shard.admitted)) == (422, count)
    assert problem in answer.json()["error"]["message"]


def test_refusals_in_other_dialects(router):
    for path, body, problem in (
        ("/v1/messages", {"messages": user(block("broken"))}, "is broken"),
        ("/v1/messages", {"messages": user({"type": "image", "source": {"type": "file"}})}, "stores no files"),
        ("/v1/messages", {"messages": [{"role": "assistant", "content": [block("a")]}]}, "of role `user`"),
        ("/v1/responses", {"input": user({"type": "input_image", "file_id": "a"})}, "stores no files"),
        ("/v1/responses", {"input": user({"type": "input_file"})}, "only text, and `input_image`"),
    ):
        answer = router.http.post(path, json=body | {"max_tokens": 5, "stream": True})
        assert (answer.status_code, problem in answer.json()["error"]["message"]) == (400, True)
    (event,) = events(generate(router.http, f"![]({data('broken')})", "/generate_stream"))
    assert event == {"error": "Input validation error: Image 1 is broken.", "error_type": "validation"}
    assert "would cut an image" in generate(router.http, MARKDOWN, truncate=8).json()["error"]
    assert "and has 3" in generate(router.http, f"<pic>{MARKDOWN}").json()["error"]


def test_for_a_text_model_markdown_stays_text(tiny):
    tokens = tiny.http.post("/tokenize", json={"inputs": MARKDOWN}).json()
    assert "".join(token["text"] for token in tokens) == MARKDOWN
    assert generate(tiny.http, "![](not a URL)").status_code == 200


def test_the_router_starts_without_an_http_client_or_an_image_library():
    script = "import sys, tgi_router.startup; sys.exit(bool({'aiohttp', 'PIL'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", script], check=True)
