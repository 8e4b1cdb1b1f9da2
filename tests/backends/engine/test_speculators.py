"""Medusa, MLP and EAGLE-3 speculators: each guess against plain torch, and the answers against transformers."""

import json
import shutil
from functools import cache

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.checkpoints.folders import edit_json
from tests.support import speculators
from tests.support.engines import generate, ids, request, running_engine
from tests.support.server import Server
from tests.support.speculators import HEADS
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends import LLM, SamplingParams
from tgi_backends.common.errors import LoadError
from tgi_backends.engine.speculation.proposer import Draft
from tgi_backends.hub.identity import Fingerprint
from tgi_backends.hub.locate import locate_model
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

LEARNT, OTHER, NEW_TOKENS = random_prompt(9), random_prompt(21, seed=1), 17
KINDS = {
    "medusa": lambda base, text: speculators.Medusa(base, blocks=2, file="medusa_lm_head.pt"),
    "medusa-v2": lambda base, text: speculators.Medusa(base, version=2),
    "mlp": lambda base, text: speculators.Mlp(base),
    "mlp-tied": lambda base, text: speculators.Mlp(base, tied=True),
    "eagle": speculators.Eagle,
    "eagle-vllm": lambda base, text: speculators.Eagle(base, text, vllm=True),
}


class Made:
    def __init__(self, root):
        self.base = root / "base"
        self.model = make_model(self.base, num_hidden_layers=8)
        self.answers = [greedy(self.model, prompt, NEW_TOKENS)[0] for prompt in (LEARNT, OTHER)]
        self.speculator = cache(self._speculator)

    def _speculator(self, kind):
        text = LEARNT + self.answers[0]
        reference = KINDS[kind](self.model, text).fit(text)
        return reference, reference.save(self.base.with_name(kind), self.base)

    def folder(self, kind):
        return self.speculator(kind)[1]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return Made(tmp_path_factory.mktemp("speculators"))


@pytest.fixture
def guesses(monkeypatch):
    """Each one's text so far, its draft so far, its token and its probability."""
    seen, add = [], Draft.add

    def record(draft, token, confidence=None):
        seen.append((draft.sequence.tokens[:], draft.tokens[:], token, confidence))
        return add(draft, token, confidence)

    monkeypatch.setattr(Draft, "add", record)
    return seen


def assert_as_reference(guesses, reference):
    drafts = {(tuple(text), len(earlier)): earlier for text, earlier, *_ in guesses}
    longest = {text: earlier for (text, _), earlier in drafts.items()}
    logits = {text: reference.logits([*text, *earlier])[:, len(text) - 2] for text, earlier in longest.items()}
    assert {len(earlier) for earlier in drafts.values()} == set(range(HEADS))
    for text, earlier, token, confidence in guesses:
        expected = logits[tuple(text)][len(earlier)].softmax(-1)
        assert [confidence, confidence] == pytest.approx([expected.max().item(), expected[token].item()], rel=2e-3)


def served(folder):
    return locate_model(str(folder), with_base=True)


def report(folder, **kvargs):
    return check_model(Kvargs.parse({"weight_dir": served(folder), "max_seq_length": None, "device": "cpu", **kvargs}))


@pytest.mark.parametrize("kind", KINDS)
def test_guesses_are_the_references_and_save_steps(made, guesses, kind):
    reference, folder = made.speculator(kind)
    with running_engine(served(folder), max_step_tokens=16, speculate=HEADS) as engine:
        (alone,) = generate(engine, request(LEARNT, NEW_TOKENS))
        assert engine.stats().accepted_draft_tokens >= 10  # each is a step less, of 17
        # A hit in the prefix cache, beside a prompt in chunks whose guesses fail.
        together = generate(engine, request(OTHER, NEW_TOKENS), request(LEARNT, NEW_TOKENS))
        stats = engine.stats()
    assert [ids(output) for output in (alone, *together)] == [made.answers[index] for index in (0, 1, 0)]
    assert stats.prefix_hit_tokens and stats.draft_tokens > stats.accepted_draft_tokens
    assert_as_reference(guesses, reference)


@pytest.mark.parametrize("kind", ["medusa-v2", "mlp-tied", "eagle"])
@pytest.mark.parametrize(
    "kvargs",
    [
        {"quantize": "eetq", "data_type": "bfloat16"},
        pytest.param({"kernels": "reference", "cuda_graphs": [1, 2, 4]}, marks=pytest.mark.slow),
    ],
    ids=["quantised", "padded"],
)
def test_greedy_and_seeded_answers_are_the_same_without_it(made, tmp_path, kind, kvargs):
    def answers(folder, speculate):
        with running_engine(served(folder), speculate=speculate, **kvargs) as engine:
            outputs = generate(engine, request(LEARNT), request(LEARNT, do_sample=True, temperature=0.3, seed=5))
            return list(map(ids, outputs)), engine.stats().accepted_draft_tokens

    plain, none = answers(made.folder(kind), 0)
    text = LEARNT + plain[0]  # which rounding changes
    drafted, accepted = answers(KINDS[kind](made.model, text).fit(text).save(tmp_path / kind, made.base), None)
    assert drafted == plain and none == 0 < accepted


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["medusa", "mlp-tied", "eagle-vllm"])
def test_on_triton(made, guesses, kind):
    reference, folder = made.speculator(kind)
    with running_engine(served(folder), kernels="triton", cuda_graphs=0, speculate=HEADS) as engine:
        assert ids(generate(engine, request(LEARNT, 8))[0]) == made.answers[0][:8]
    assert_as_reference(guesses, reference)


@pytest.mark.slow
def test_rank_0_holds_the_whole_of_the_embedding_that_eagle_shares(made, guesses):
    reference, folder = made.speculator("eagle")
    with LLM(folder, world_size=2, speculate=HEADS, adaptive_speculation=False) as llm:
        (answer,) = llm.generate([LEARNT], SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True), use_tqdm=False)
    assert answer.token_ids == made.answers[0]
    assert_as_reference(guesses, reference)


@pytest.mark.slow
def test_the_launcher_serves_medusa_on_two_shards(made):
    folder = made.folder("medusa-v2")
    body = {"inputs": LEARNT, "parameters": {"max_new_tokens": NEW_TOKENS, "details": True, "ignore_eos": True}}
    flags = ("--num-shard", 2, "--adaptive-speculation", "false")
    with Server(folder, *flags) as server, httpx.Client(base_url=server.url, trust_env=False) as client:
        tokens = client.post("/generate", json=body, timeout=300).json()["details"]["tokens"]
        assert [token["id"] for token in tokens] == made.answers[0]
        assert client.get("/info").json()["model_id"] == str(folder)
        counts = [line for line in client.get("/metrics").text.splitlines() if "accepted" in line and line[0] != "#"]
        assert float(counts[0].split()[-1]) > 0


def test_a_head_that_names_no_base_is_given_as_the_draft_model(made, tmp_path, guesses):
    folder = edited(made, "eagle", tmp_path, base_model_name_or_path=None)
    with LLM(made.base, draft_model=folder, speculate=HEADS, adaptive_speculation=False) as llm:
        (answer,) = llm.generate([LEARNT], SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True), use_tqdm=False)
    assert answer.token_ids == made.answers[0]
    assert_as_reference(guesses, made.speculator("eagle")[0])
    plain, floats, rounded = (
        report(made.base, draft_model=folder, **kvargs).ranks[0].weights
        for kvargs in ({"speculate": 0}, {}, {"draft_quantize": "eetq"})
    )
    assert report(made.base).ranks[0].weights == plain < rounded < floats
    assert "a speculator already" in report(made.folder("mlp"), draft_model=folder).problems[0]


def test_eagle_follows_pre_emption(made, guesses):
    reference, folder = made.speculator("eagle")
    with running_engine(served(folder), max_total_token_num=48, prefix_caching=False, speculate=HEADS) as engine:
        outputs = generate(engine, request(LEARNT, NEW_TOKENS), request(OTHER, NEW_TOKENS))
        assert list(map(ids, outputs)) == made.answers and engine.stats().preemptions
    assert_as_reference(guesses, reference)


def test_speculate_defaults_to_the_heads_and_cannot_exceed_them(made):
    for kind in ("medusa", "mlp"):
        with running_engine(served(made.folder(kind))) as engine:
            assert engine.info.speculate == HEADS
        assert "--speculate is 4, but" in report(made.folder(kind), speculate=4).problems[0]


@pytest.mark.parametrize(
    ("kind", "borrows"), [("medusa", False), ("medusa-v2", True), ("mlp-tied", False), ("eagle", True)]
)
def test_its_memory_counts_on_rank_0(made, kind, borrows):
    reference, folder = made.speculator(kind)
    own = sum(weight.nbytes for weight in reference.weights.values())
    for shards in (1, 2):
        (first, *others), (plain, *plain_others) = (report(one, world_size=shards).ranks for one in (folder, made.base))
        assert first.weights - plain.weights == own + (borrows and shards > 1) * made.model.lm_head.weight.nbytes
        assert first.per_slot - plain.per_slot == (2 * 4 * reference.KEYS * reference.SIZE if kind == "eagle" else 0)
        assert others == plain_others


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [{"hidden_size": 48}, {"vocab_size": 600}], ids=["hidden", "vocab"])
def test_another_base_is_refused(made, tmp_path, kind, change):
    make_model(tmp_path / "base", num_hidden_layers=8, **change)
    problems = report(made.speculator(kind)[0].save(tmp_path / "heads", "base")).problems
    if kind == "medusa-v2" and "vocab_size" in change:  # it has no tensor of that size
        assert not problems
    else:
        assert "a hidden size of 72 and" in problems[0] and "the model that it was trained on" in problems[0]


def edited(made, kind, tmp_path, tensors=None, **config):
    folder = shutil.copytree(made.folder(kind), tmp_path / "heads")
    edit_json(folder / "config.json", **config)
    if tensors:
        (file,) = folder.glob("*.safetensors")
        save_file({name: one for name, one in (load_file(file) | tensors).items() if one is not None}, file)
    return folder


@pytest.mark.parametrize(
    ("kind", "tensors", "config", "problem"),
    [
        ("medusa-v2", None, {"medusa_num_heads": 2}, None),
        ("medusa-v2", None, {"medusa_num_heads": 4}, "lacks tensors that its config calls for: 3.0.linear"),
        ("medusa-v2", None, {"medusa_num_heads": "many"}, "medusa_num_heads in"),
        ("medusa-v2", {"0.7.linear.bias": torch.ones(3)}, {}, "has no use for: 0.7.linear.bias"),
        ("mlp-tied", {"speculator.head.2.weight": torch.ones(3)}, {}, None),
        ("mlp-tied", None, {"tie_weights": False}, "lacks tensors"),
        ("mlp", None, {"inner_dim": 0}, "of the wrong shape"),
        ("eagle-vllm", {"d2t": None}, {}, "no tensor d2t"),
        ("eagle-vllm", None, {"norm_before_fc": False}, "has no use for: input_norm.weight"),
        ("eagle-vllm", None, {"speculators_model_type": "dflash"}, "the supported values are eagle3"),
        ("eagle-vllm", None, {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "its base has 8 layers"),
    ],
)
def test_every_tensor_is_accounted_for(made, tmp_path, kind, tensors, config, problem):
    problems = report(edited(made, kind, tmp_path, tensors, **config)).problems
    assert problem in problems[0] if problem else not problems


@pytest.mark.parametrize(("base", "problem"), [(None, "--draft-model"), ("/no/such/base", "does not exist")])
def test_it_needs_a_base(made, tmp_path, base, problem):
    with pytest.raises(LoadError, match=problem):
        served(edited(made, "mlp", tmp_path, base_model_name_or_path=base))


def test_a_model_that_kept_medusas_keys_is_a_model(made, tmp_path):
    folder = shutil.copytree(made.base, tmp_path / "base")
    edit_json(folder / "config.json", medusa_num_heads=5)
    assert served(folder) == folder


def test_its_chat_template_is_used_and_its_files_are_watched(made, tmp_path):
    folder = edited(made, "mlp", tmp_path)
    config = json.loads((made.base / "tokenizer_config.json").read_text()) | {"chat_template": "abc"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with LLM(folder) as llm:
        answers = llm.chat([[{"role": "user", "content": "x"}]], SamplingParams(max_new_tokens=1), use_tqdm=False)
        assert llm.tokenizer.decode(answers[0].prompt_ids) == "abc"
    fingerprint = Fingerprint.take(served(folder))
    edit_json(folder / "config.json", scale_input=True)
    assert fingerprint.changes() == ["the weights"]
