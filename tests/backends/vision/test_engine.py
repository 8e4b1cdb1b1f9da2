"""Requests with images, from `Engine.add` to their first step and through the caches."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.engines import collect, generate, ids, logprobs, request, running_engine
from tests.support.vision import KINDS, picture
from tgi_backends.common.errors import RequestError
from tgi_backends.models.images import LruCache
from tgi_backends.vision.tower import Abandoned, Tower

TEXT = f"Look: {KINDS['qwen2_vl'].marker} and tell me all about what you see there"


@pytest.fixture(scope="module")
def reference(references):
    return references("qwen2_vl")


@pytest.fixture(scope="module")
def engine(reference):
    with running_engine(reference.folder, max_images=2, max_image_pixels=5000) as engine:
        yield engine


@pytest.fixture
def tower(monkeypatch):
    """Notes how each encoding ends, and holds encodings back inside `tower.held()`."""
    endings, entered, free, encode = [], threading.Event(), threading.Event(), Tower.encode

    def watched(*arguments):
        entered.set()
        assert free.wait(60)
        try:
            features = encode(*arguments)
        except Abandoned:
            endings.append("abandoned")
            raise
        endings.append("encoded")
        return features

    @contextmanager
    def held():
        free.clear()
        yield
        free.set()

    free.set()
    monkeypatch.setattr(Tower, "encode", watched)
    yield SimpleNamespace(endings=endings, entered=entered, held=held)
    free.set()


def asking(reference, file, count=6, text=TEXT, **options):
    return request(reference.inputs(text, [file])["input_ids"][0].tolist(), count, images=(file,), **options)


def assert_right(reference, output, file, text=TEXT):
    _, tokens, expected = reference.greedy(text, [file], len(output.tokens))
    assert ids(output) == tokens
    assert logprobs(output) == pytest.approx(expected, abs=2e-3)


def test_the_caches_go_by_an_images_content(engine, reference, tower):
    first, other, longer = picture(10), picture(11), TEXT + ", briefly"
    asked = [(first, TEXT), (bytes(bytearray(first)), longer), (other, TEXT)]
    requests = [asking(reference, file, text=text) for file, text in asked]
    outputs = [generate(engine, one)[0] for one in requests]
    for output, (file, text) in zip(outputs, asked, strict=True):
        assert_right(reference, output, file, text)
    prompt = requests[0].prompt_ids
    assert requests[2].prompt_ids == prompt
    before_image = prompt.index(engine.info.vision.token_id)
    assert [output.prefill.cached_tokens for output in outputs[1:]] == [len(prompt), before_image]
    assert tower.endings == ["encoded"] * 2


def test_a_draft_model_serves_only_the_requests_without_images(reference):
    file = picture(13)
    prompt, tokens, _ = reference.greedy("Tell me all about it", [], 6)
    with running_engine(reference.folder, draft_model=reference.folder) as engine:
        assert_right(reference, *generate(engine, asking(reference, file)), file)
        assert not engine.stats().draft_tokens
        assert ids(*generate(engine, request(prompt, 6))) == tokens
        assert engine.stats().accepted_draft_tokens


def test_text_goes_on_while_requests_wait_for_one_encoding(reference, tower):
    file = picture(12)
    waiting = [asking(reference, file), asking(reference, file), asking(reference, file, grammar=("regex", "[0-9]+"))]
    with running_engine(reference.folder, image_cache_size=0) as engine:
        engine.check(waiting[2])
        with tower.held():
            for one in waiting:
                engine.add(one)
            prompt, tokens, _ = reference.greedy("Only text", [], 12)
            assert ids(generate(engine, request(prompt))[0]) == tokens
            assert engine.stats().waiting == 3
            engine.cancel(waiting[0].id)
            generate(engine, request(prompt))  # by whose end the engine has seen all that
        plain, constrained = collect(engine, waiting[1:])
        assert_right(reference, plain, file)
        assert constrained.finish.text.isdigit()
        assert tower.endings == ["encoded"]
        generate(engine, asking(reference, file))
        assert tower.endings == ["encoded"] * 2  # since nothing may be kept


def test_cancelling_stops_an_encoding_and_skips_a_queued_one(engine, reference, tower):
    cancelled = [asking(reference, picture(seed)) for seed in (13, 14)]
    with tower.held():
        for one in cancelled:
            engine.add(one)
        assert tower.entered.wait(60)
        for one in cancelled:
            engine.cancel(one.id)
        generate(engine, request([1, 2], 1))
        assert engine.stats().waiting == 0
    assert_right(reference, generate(engine, asking(reference, picture(13)))[0], picture(13))
    assert tower.endings == ["abandoned", "encoded"]


def test_a_cancelled_request_lets_go_of_its_file_while_the_tower_is_busy(engine, reference, tower):
    freed = threading.Event()

    class Watched(bytes):
        def __del__(self):
            freed.set()

    busy = asking(reference, picture(17))
    with tower.held():
        engine.add(busy)
        queued = request(busy.prompt_ids, images=(Watched(picture(18)),))
        engine.add(queued)
        engine.cancel(queued.id)
        del queued
        generate(engine, request([1, 2], 1))
        assert freed.is_set()
    assert_right(reference, collect(engine, [busy])[0], picture(17))


def test_choices_do_not_read_a_checked_file_again(engine, reference, monkeypatch):
    file = picture(19)
    prompt, checked = asking(reference, file).prompt_ids, engine.check_images([file])
    monkeypatch.delattr(Tower, "check")
    for output in generate(engine, *(request(prompt, 6, images=checked) for _ in range(2))):
        assert_right(reference, output, file)


def test_a_failure_ends_its_request_alone(engine, reference, monkeypatch):
    good = asking(reference, picture(15))
    cut_short = request(good.prompt_ids, images=(picture(15)[:-200],))
    miscounted = request(good.prompt_ids[:10], images=good.images)
    broken, wrong, served = generate(engine, cut_short, miscounted, good)
    assert broken.finish.invalid and "cannot be read" in broken.finish.text
    assert wrong.finish.invalid and "image tokens" in wrong.finish.text
    assert_right(reference, served, picture(15))
    monkeypatch.setattr(Tower, "encode", lambda *_: 1 / 0)
    (failed,) = generate(engine, asking(reference, picture(16)))
    assert not failed.finish.invalid and "could not be encoded: ZeroDivisionError" in failed.finish.text


@pytest.mark.parametrize(
    ("files", "message"),
    [([b"text"], "not a valid file"), ([picture(0)] * 3, "limit is 2"), ([picture(0, (80, 80))], "limit is 5000")],
    ids=["no image", "too many", "too large"],
)
def test_what_a_header_shows_is_refused_at_once(engine, files, message):
    with pytest.raises(RequestError, match=message):
        engine.expand_images(files)
    with pytest.raises(RequestError, match=message):
        engine.add(request([1], images=tuple(files)))


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3", "paligemma"])
def test_preemption_and_resuming_keep_the_answer(references, name):
    reference, text, files = references(name), f"{KINDS[name].marker}Say", [picture(seed) for seed in range(3)]
    with running_engine(reference.folder, max_total_token_num=90) as engine:
        generate(engine, *(asking(reference, file, 1, text) for file in files))  # so that none waits to be encoded
        requests, all_added = [asking(reference, file, 40, text) for file in files], threading.Event()
        engine._commands.put(all_added.wait)
        for one in requests:
            engine.add(one)
        all_added.set()
        outputs = collect(engine, requests)
        assert engine.stats().preemptions
        so_far = tuple(ids(outputs[0])[:30])
        (resumed,) = generate(engine, asking(reference, files[0], 40, text, generated_ids=so_far))
    for output, file in zip(outputs, files, strict=True):
        assert_right(reference, output, file, text)
    assert ids(resumed) == ids(outputs[0])[30:]


def test_the_cache_drops_what_was_used_least_recently():
    cache = LruCache(10)
    for key, size in [(b"a", 4), (b"b", 4), (b"huge", 11)]:
        cache.put(key, key, size)
    cache.get(b"a")
    cache.put(b"c", b"c", 4)
    assert [cache.get(key) for key in (b"a", b"b", b"c", b"huge")] == [b"a", None, b"c", None]
