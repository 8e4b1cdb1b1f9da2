"""The soak's requests, each with the answer that transformers, or the API's manual, says it must get."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.soak.large import refused_requests

MODEL = Path(__file__).parents[2] / "tests/fixtures/llama3-tied"
_PROMPTS = 300
_NEW_TOKENS = 16
_LARGE_EVERY = 125  # requests
_CLEAR_MARGIN = 0.01  # between the two best logits; past a closer call, rounding could choose either
_INVALID = (
    (b'{"inputs": "a", ', 400),
    (b"\xff\xfe", 400),
    (b'{"inputs": 5}', 422),
    (b'{"inputs": ""}', 422),
    (b'{"inputs": "a", "parameters": {"temperature": -1}}', 422),
    (b'{"inputs": "a", "parameters": {"max_new_tokens": 1000000}}', 422),
    (b'{"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "(["}}}', 422),
)


@dataclass(frozen=True)
class Trial:
    kind: str
    path: str
    body: bytes
    status: int = 200
    read: Callable[[list[Any]], object] | None = None  # from the answer's JSON, or its events, to `expected`
    expected: object = None
    leaves_after: int | None = None  # lines of the answer


class Trials:
    def __init__(self) -> None:
        self._cases = json.loads((MODEL / "expected.json").read_text())["cases"]
        self._cases = [case for case in self._cases if len(case["input_ids"]) < 200]
        self._continuations = _continuations(" ".join(case["prompt"] for case in self._cases if "messages" not in case))
        text = "The ferry leaves at 9, é. " * 4000
        ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
        self._large = [Trial("large", *request) for request in refused_requests()]
        self._large.append(Trial("large", "/tokenize", _body(text), 200, lambda got: _ids(got[0]), ids))

    def draw(self, number: int) -> Trial:
        if number % _LARGE_EVERY == 0:  # in turn, so that each has been sent before memory is first measured
            return self._large[number // _LARGE_EVERY % len(self._large)]
        chance = random.Random(number)
        kinds = (self._native, self._stream, self._openai, self._stop, self._grammar, self._leaver, self._invalid)
        return chance.choices(kinds, (30, 25, 15, 5, 5, 10, 10))[0](chance)

    def _native(self, chance: random.Random) -> Trial:
        prompt, ids, parameters = self._known_tokens(chance)
        body = _body(prompt, details=True, decoder_input_details=chance.random() < 0.1, **parameters)
        return Trial("generate", "/generate", body, 200, lambda got: _ids(got[0]["details"]["tokens"]), ids)

    def _stream(self, chance: random.Random) -> Trial:
        prompt, ids, parameters = self._known_tokens(chance)
        body = _body(prompt, **parameters)
        return Trial("stream", "/generate_stream", body, 200, lambda got: _ids([one["token"] for one in got]), ids)

    def _known_tokens(self, chance: random.Random) -> tuple[str, list[int], dict[str, object]]:
        prompt, ids = chance.choice(self._continuations)
        ids = ids[: chance.randint(1, len(ids))]
        sampling = {"top_k": 1, "temperature": 0.7} if chance.random() < 0.3 else {}  # which can draw only the best
        return prompt, ids, {"max_new_tokens": len(ids), "ignore_eos": True, **sampling}

    def _openai(self, chance: random.Random) -> Trial:
        case, streams = chance.choice(self._cases), chance.random() < 0.5
        field, path = ("messages", "/v1/chat/completions") if "messages" in case else ("prompt", "/v1/completions")
        body = {field: case[field], "max_tokens": len(case["generated_ids"]), "temperature": 0, "stream": streams}
        return Trial("openai", path, json.dumps(body).encode(), 200, _openai_text, case["text"])

    def _stop(self, chance: random.Random) -> Trial:
        case = chance.choice([case for case in self._cases if "messages" not in case])
        text, start = case["text"], chance.randrange(len(case["text"]) - 3)
        stop = text[start : start + 3]
        body = _body(case["prompt"], max_new_tokens=len(case["generated_ids"]), stop=[stop])
        return Trial("stop", "/generate", body, 200, _text, text[: text.index(stop) + len(stop)])

    def _grammar(self, chance: random.Random) -> Trial:
        text = f"語{chance.randrange(10**4)}é"
        grammar = {"type": "regex", "value": text}
        body = _body(f"Order {chance.random()}", max_new_tokens=20, grammar=grammar, repetition_penalty=1.3)
        return Trial("grammar", "/generate_stream", body, 200, _text, text)

    def _leaver(self, chance: random.Random) -> Trial:
        body = _body(f"Leaving {chance.random()}", max_new_tokens=200, ignore_eos=True)
        lines = chance.randrange(4)
        return Trial("disconnect", "/generate_stream" if lines else "/generate", body, leaves_after=lines)

    def _invalid(self, chance: random.Random) -> Trial:
        return Trial("invalid", "/generate", *chance.choice(_INVALID))


def _continuations(text: str) -> list[tuple[str, list[int]]]:
    """Random prompts of the text's words, with transformers' greedy tokens for as long as those are clear."""
    chance, words = random.Random(0), text.split()
    prompts = [" ".join(chance.choices(words, k=chance.randint(1, 20))) for _ in range(_PROMPTS)]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()
    model.generation_config.eos_token_id = None
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    best = torch.stack(model.generate(**inputs, max_new_tokens=_NEW_TOKENS, **options).logits, 1).topk(2)
    clear = (best.values[..., 0] - best.values[..., 1] > _CLEAR_MARGIN).cumprod(1).sum(1).tolist()
    rows = zip(prompts, best.indices[..., 0].tolist(), clear, strict=True)
    return [(prompt, ids[:count]) for prompt, ids, count in rows if count]


def _body(prompt: str, **parameters: object) -> bytes:
    return json.dumps({"inputs": prompt, "parameters": parameters}).encode()


def _ids(tokens: list[Any]) -> list[int]:
    return [token["id"] for token in tokens]


def _text(answers: list[Any]) -> str:
    return answers[-1]["generated_text"]


def _openai_text(answers: list[Any]) -> str:
    choices = [choice for answer in answers for choice in answer["choices"]]
    parts = [choice.get("message") or choice.get("delta") or choice for choice in choices]
    return "".join(part.get("content") or part.get("text") or "" for part in parts)
