"""Adapters that are loaded and unloaded while the engine runs, against peft."""

import shutil
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.engine.test_device_step import Server
from tests.support.adapters import make_adapter
from tests.support.engines import collect, generate, ids, logprobs, request, running_engine
from tests.support.fake_gpu import fake_gpu
from tests.support.families import MODELS
from tests.support.fixtures import TOLERANCE
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.checkpoints.adapter_dir import AdapterNotFound, locate_adapter
from tgi_backends.common.errors import LoadError, RequestError
from tgi_backends.engine.adapters import _objection
from tgi_backends.models import adapters
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = random_prompt(20)
OPTIONS = {
    "all": {},
    "some": {"r": 7, "target_modules": ["k_proj", "up_proj", "lm_head"]},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "input_layernorm"]},
    "embedding": {"target_modules": ["embed_tokens"]},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    base = make_model(root / "base")
    models = {name: make_adapter(base, root / "in" / name, seed, **OPTIONS[name]) for seed, name in enumerate(OPTIONS)}
    return root, {name: greedy(model, PROMPT, 6) for name, model in {None: base, **models}.items()}


def assert_like(output, expected):
    assert ids(output)[: len(expected[0])] == expected[0]
    assert logprobs(output)[: len(expected[1])] == pytest.approx(expected[1], abs=TOLERANCE)


def assert_serves(engine, expected):
    outputs = generate(engine, *(request(PROMPT, 6, adapter_id=name) for name in expected))
    for output, reference in zip(outputs, expected.values(), strict=True):
        assert_like(output, reference)


@pytest.mark.parametrize("kvargs", [{}, {"kernels": "reference", "cuda_graphs": "4,8", "overlap": True}])
def test_adapters_come_and_go_on_a_model_that_started_with_none(made, kvargs):
    root, expected = made
    with running_engine(root / "base", lora_adapter_dir=root / "in", max_step_tokens=44, **kvargs) as engine:
        assert_serves(engine, {None: expected[None]})
        engine.adapters.load("a", "all")
        assert_serves(engine, {None: expected[None], "a": expected["all"]})
        assert_serves(engine, {"a": expected["all"]})
        engine.adapters.load("b", str(root / "in/some"))
        assert_serves(engine, {"b": expected["some"]})  # in passes of sizes that have been captured before

        engine.adapters.unload("a")
        with pytest.raises(RequestError, match="No adapter named 'a'"):
            engine.add(request(PROMPT, adapter_id="a"))
        engine.adapters.load("a", "some")  # with the same id and number, while the old one's prompt is cached
        assert_serves(engine, {None: expected[None], "a": expected["some"], "b": expected["some"]})


def test_steps_go_on_while_the_files_are_read(made, monkeypatch):
    root, expected = made
    reading, may_read, read = threading.Event(), threading.Event(), adapters.read_shared_adapter

    def read_slowly(*arguments):
        reading.set()
        assert may_read.wait(60)
        return read(*arguments)

    monkeypatch.setattr(adapters, "read_shared_adapter", read_slowly)
    with running_engine(root / "base", lora_adapter_dir=root / "in") as engine:
        loading = threading.Thread(target=engine.adapters.load, args=("a", "all"))
        loading.start()
        assert reading.wait(60)
        assert_serves(engine, {None: expected[None]})
        may_read.set()
        loading.join()
        assert_serves(engine, {"a": expected["all"]})


def test_unloading_frees_the_weights_and_never_hands_a_request_to_the_base(made):
    root, _ = made
    with running_engine(root / "base", lora_adapter_dir=root / "in", max_seq_length=2048) as engine:
        engine.adapters.load("a", "all")
        matrices = engine._model.runner.decoder.adapted_matrices
        held = [weakref.ref(one.weights) for each in matrices for one in each.updates[0].loaded.values()]
        generate(engine, request(PROMPT, adapter_id="a"))
        engine.add(unread := request(PROMPT, 1000, adapter_id="a"))  # it pauses, so it cannot end first
        engine.adapters.unload("a")
        assert held and not any(weights() is not None for weights in held)
        assert collect(engine, [unread])[0].finish[:2] == ("error", "The request's adapter was unloaded.")


def test_a_refused_adapter_changes_nothing_and_a_good_one_ignores_anothers_whole_modules(made):
    root, expected = made
    file = "adapter_model.safetensors"
    for name in ("cut", "nan", "misfit", "bare"):
        shutil.copytree(root / "in/all", root / "in" / name)
    tensors = load_file(root / "in/all" / file)
    last = max(tensors)
    (root / "in/cut" / file).write_bytes((root / "in/all" / file).read_bytes()[:-100])
    save_file(tensors | {last: tensors[last] * torch.nan}, root / "in/nan" / file)
    save_file(tensors | {last: tensors[last][1:].clone()}, root / "in/misfit" / file)
    (root / "in/bare/adapter_config.json").unlink()
    problems = {"cut": "cut short", "nan": "not finite", "misfit": "made for this model", "bare": "An adapter needs"}
    problems |= {"saved": "Name it in --lora-adapters", "embedding": "Name it in --lora-adapters", "no": "There is no"}
    with running_engine(root / "base", lora_adapter_dir=root / "in", lora_adapters={"s": root / "in/saved"}) as engine:
        for path, problem in problems.items():
            with pytest.raises(LoadError, match=problem):
                engine.adapters.load("a", path)
        digest = engine.adapters.load("a", "all").digest
        assert engine.adapters.load("a", "all", digest).digest == digest
        with pytest.raises(LoadError, match="have changed"):
            engine.adapters.load("b", "some", digest)
        assert_serves(engine, {None: expected[None], "s": expected["saved"], "a": expected["all"]})


def test_one_ranks_objection_is_enough():
    good = adapters.Reading("a", "1")
    assert _objection([good, good], "") is None
    assert "different files" in str(_objection([good, adapters.Reading("a", "2")], ""))
    assert str(_objection([good, adapters.Reading(problem="No room.")], "")) == "On shard 1: No room."


def test_no_path_leads_out_of_the_folder(tmp_path):
    root, outside = tmp_path / "in", tmp_path / "in-not"
    for folder in (root / "good", root / "linked file", outside):
        folder.mkdir(parents=True)
    links = {"out": outside, "latest": "good", "loop": "loop", "linked file/adapter_model.bin": outside / "weights"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (tmp_path / "alias").symlink_to(root)
    for path in ("good", "latest", "good/../good/", str(root / "good"), str(tmp_path / "alias/good")):
        assert locate_adapter(str(tmp_path / "alias"), path) == (root / "good", "good")
    for path in ("..", "../in-not", "../missing", str(outside), "out", "linked file", "loop/../out", "a\0"):
        with pytest.raises(LoadError, match=r"leads out|loop of links|null character"):
            locate_adapter(str(root), path)
    with pytest.raises(AdapterNotFound):
        locate_adapter(str(root), "x" * 300)


def test_a_missing_folder_stops_the_start(made):
    [problem] = check_model(Kvargs(str(made[0] / "base"), lora_adapter_dir=str(made[0] / "typo"))).problems
    assert "typo is not a folder" in problem


def test_latent_attention_takes_a_loaded_adapter(tmp_path):
    model_type, config = MODELS["deepseek-v3"]
    base = make_model(tmp_path, model_type, **config)
    adapted = make_adapter(base, tmp_path / "a", target_modules=r".*self_attn\.\w*proj\w*")
    with running_engine(tmp_path, lora_adapter_dir=tmp_path) as engine:
        engine.adapters.load("a", "a")
        assert_serves(engine, {"a": greedy(adapted, PROMPT, 6)})


def test_on_a_quantised_base_it_equals_one_given_at_the_start(made):
    root, expected = made
    given = {"quantize": "eetq", "lora_adapters": {"first": root / "in/all"}, "lora_adapter_dir": root / "in"}
    with running_engine(root / "base", **given) as engine:
        engine.adapters.load("a", "all")
        first, loaded = generate(engine, *(request(PROMPT, 6, adapter_id=name) for name in ("first", "a")))
    assert_like(loaded, (ids(first), logprobs(first)))
    assert logprobs(loaded)[0] == pytest.approx(expected["all"][1][0], abs=0.1)


def test_cuda_graphs_are_captured_again_between_steps(made, monkeypatch):
    root, _ = made
    monkeypatch.setattr(adapters, "_is_finite", lambda _: True)  # fake tensors have no values
    with fake_gpu() as gpu:
        server = Server(root / "base", lora_adapter_dir=root / "in")
        loaded, graphs = server.model.loaded_adapters, gpu.events.count("capture")
        # Only this thread has the fake GPU, and only a step must not wait for a copy.
        gpu.events.clear()
        reading, packed = adapters.Future(), []
        reading.set_result(loaded._read("all", 1, packed))
        loaded._pending = adapters._Pending(1, reading, packed)
        gpu.clear()
        loaded.commit("a")
        assert gpu.events.count("capture") == graphs and "_multiply_by_adapter" in gpu.launches
        assert server.count_tokens(request([1, 2, 3], 3, adapter_id="a")) == [3]
        assert gpu.events.count("capture") == graphs
        gpu.clear()
        loaded.remove("a")
        assert gpu.events.count("capture") == 2 * graphs and "_multiply_by_adapter" not in gpu.launches
