"""A draft model changes no answer, and guesses what transformers says that it should."""

import copy
import shutil

import httpx
import pytest
import torch

from tests.support.adapters import make_adapter
from tests.support.engines import generate, ids, request, running_engine
from tests.support.fixtures import FIXTURES, cases
from tests.support.server import Server
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends import LLM, SamplingParams
from tgi_backends.common.errors import LoadError
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

PROMPTS = [random_prompt(30) + random_prompt(length, length) for length in (1, 9, 40)] + [random_prompt(3, 1)]
NEW = 24
GGUF = FIXTURES / "gguf-llama3-tied"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("drafts")


@pytest.fixture(scope="module")
def served(root):
    return make_model(root / "served")


@pytest.fixture(scope="module")
def answers(served):
    return [greedy(served, prompt, NEW)[0] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def similar(root, served):
    """It is often right, and its vocabulary is padded further, with tokens that it sometimes picks."""
    model = copy.deepcopy(served)
    torch.manual_seed(1)
    model.resize_token_embeddings(640, mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[577:].normal_(0, 0.15)
        for weight in model.parameters():
            weight += 0.006 * torch.randn_like(weight)
    shutil.copytree(root / "served", root / "similar")
    model.save_pretrained(root / "similar")
    return model


def drafted(root, draft, **kvargs):
    return running_engine(root / "served", draft_model=root / draft, **{"draft_quantize": "none", **kvargs})


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"max_step_tokens": 16},
        {"max_total_token_num": 100, "prefix_caching": False},
        {"max_total_token_num": 100},
        {"kernels": "reference", "cuda_graphs": [1, 4], "overlap": True, "max_step_tokens": 50},
    ],
    ids=str,
)
def test_a_model_that_drafts_for_itself_is_always_right(root, answers, setting):
    """Any flaw in the draft's own cache, or in its random draws, would be a wrong guess."""
    with drafted(root, "served", speculate=3, **setting) as engine:
        for _ in range(2):
            assert list(map(ids, generate(engine, *(request(prompt, NEW) for prompt in PROMPTS)))) == answers
        generate(engine, *(request(one, NEW, temperature=1.2, top_k=50, seed=len(one)) for one in PROMPTS))
        stats = engine.stats()
    assert stats.accepted_draft_tokens == stats.draft_tokens > 3 * len(PROMPTS) * NEW / 2
    assert stats.slots_in_use == 0
    assert stats.preemptions or "max_total_token_num" not in setting


@torch.no_grad()
def test_the_guesses_are_those_of_transformers(root, answers, similar):
    with drafted(root, "similar", speculate=3) as engine:
        assert list(map(ids, generate(engine, *(request(prompt, NEW) for prompt in PROMPTS)))) == answers
        stats = engine.stats()
    guessed = accepted = 0
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        done = 1
        while done < NEW - 1:
            guesses = []
            while len(guesses) < min(3, NEW - done - 1):
                if (
                    token := int(similar(torch.tensor([prompt + answer[:done] + guesses])).logits[0, -1].argmax())
                ) >= 577:
                    break
                guesses.append(token)
            right = next((at for at, token in enumerate(guesses) if token != answer[done + at]), len(guesses))
            guessed, accepted, done = guessed + len(guesses), accepted + right, done + right + 1
    assert 0.2 * guessed < accepted < 0.9 * guessed
    assert (stats.draft_tokens, stats.accepted_draft_tokens) == (guessed, accepted)


@pytest.mark.parametrize("adapts", [False, True])
def test_seeded_answers_and_an_adapters_are_unchanged(root, served, similar, adapts):
    adapted = make_adapter(served, root / "lora")

    def sampled(engine):
        requests = (request(one, NEW, temperature=0.7, top_p=0.9, seed=len(one)) for one in PROMPTS)
        return list(map(ids, generate(engine, *requests)))

    with running_engine(root / "served") as engine:
        expected = sampled(engine)
    options = {"lora_adapters": {"a": root / "lora"}, "draft_quantize": None, "overlap": adapts}
    with drafted(root, "similar", adaptive_speculation=adapts, **options) as engine:
        assert engine.info.speculate == 8
        assert sampled(engine) == expected
        assert ids(*generate(engine, request(PROMPTS[0], NEW, adapter_id="a"))) == greedy(adapted, PROMPTS[0], NEW)[0]
        assert adapts or engine.stats().accepted_draft_tokens


def test_a_gguf_file_drafts_for_llm():
    case = cases(GGUF.name)[0]
    options = {"data_type": "float32", "adaptive_speculation": False}
    with LLM(GGUF, draft_model=GGUF, **options) as llm:
        params = SamplingParams(max_new_tokens=len(case["generated_ids"]), temperature=0, ignore_eos=True)
        assert llm.generate([case["input_ids"]], params, use_tqdm=False)[0].token_ids == case["generated_ids"]
        assert llm._engine.stats().accepted_draft_tokens


def test_a_draft_with_few_positions_stops_where_they_end(root, answers):
    make_model(root / "short", max_position_embeddings=40)
    with drafted(root, "short") as engine:
        assert list(map(ids, generate(engine, *(request(prompt, NEW) for prompt in PROMPTS)))) == answers
        assert engine.stats().accepted_draft_tokens


def test_rank_0_counts_the_drafts_memory(root, served):
    def ranks(**kvargs):
        return check_model(Kvargs.parse({"weight_dir": root / "served", "max_seq_length": None, **kvargs})).ranks

    (whole,), plain = ranks(), ranks(world_size=2)
    first, second = ranks(world_size=2, draft_model=root / "served", draft_quantize=" None")
    assert (first.weights, first.per_slot) == (plain[0].weights + whole.weights, plain[0].per_slot + whole.per_slot)
    assert second == plain[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_model": FIXTURES / "qwen2-moe"}, "has another tokenizer.*Set --draft-model"),
        ({"draft_model": FIXTURES / "mistral-embedding"}, "not a plain decoder"),
        ({"draft_model": FIXTURES / "no such folder"}, "The draft model cannot be used.*--draft-model"),
        ({"draft_model": GGUF, "draft_quantize": "fp8"}, "Leave out --draft-quantize fp8"),
    ],
)
def test_an_unusable_draft_is_refused_by_name(options, message):
    with pytest.raises(LoadError, match=message):
        LLM(FIXTURES / "llama3-tied", **options)


@pytest.mark.slow
def test_the_launcher_serves_shards_with_a_draft():
    case = cases("llama3-tied")[0]
    flags = ("--num-shard", 2, "--dtype", "float32", "--adaptive-speculation", "false")
    with Server(FIXTURES / "llama3-tied", "--draft-model", FIXTURES / "llama3-tied", *flags) as server:
        body = {"prompt": case["input_ids"], "max_tokens": len(case["generated_ids"]), "temperature": 0}
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == case["text"]
            metrics = dict(line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines() if line)
    assert float(metrics["tgi_accepted_draft_tokens"]) > 0


def test_a_draft_model_that_fails_harms_no_request(root, answers, monkeypatch):
    def fail(self, drafts):
        raise RuntimeError("out of memory")

    monkeypatch.setattr("tgi_backends.engine.speculation.draft_model.DraftModel.propose", fail)
    with drafted(root, "served") as engine:
        assert list(map(ids, generate(engine, *(request(prompt, NEW) for prompt in PROMPTS)))) == answers
        assert engine.stats().draft_tokens == 0
