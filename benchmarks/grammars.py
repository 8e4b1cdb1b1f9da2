"""What drafting a grammar's forced tokens saves: the same requests with and without it, on one offline engine."""

import argparse
import json
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.rounds import table
from tgi_backends import LLM, SamplingParams
from tgi_backends.engine.speculation.forced import ForcedTokens
from tgi_backends.hub.locate import locate_model
from tgi_backends.options.sampling import Grammar
from tgi_backends.text.chat import load_chat
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_router.api.openai.chat import read_conversation
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.chat.rendering import render_conversation
from tgi_router.chat.tools import plan_tools

_TEXT = {"type": "string", "maxLength": 40}
_CITIES = [
    "Oslo",
    "Lima",
    "Cairo",
    "Paris",
    "Tokyo",
    "Quito",
    "Dublin",
    "Accra",
    "Delhi",
    "Perth",
    "Rome",
    "Seoul",
    "Boston",
    "Hanoi",
    "Lisbon",
    "Nairobi",
]


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_PERSON = _object(
    first_name=_TEXT,
    last_name=_TEXT,
    age={"type": "integer", "minimum": 0, "maximum": 120},
    is_student={"type": "boolean"},
    occupation=_TEXT,
    address=_object(street=_TEXT, city=_TEXT),
)
_FORECAST = _object(city=_TEXT, days_ahead={"enum": [1, 2, 3]}, temperature_unit={"enum": ["celsius", "fahrenheit"]})
_TOOLS = [{"type": "function", "function": {"name": "get_weather_forecast", "parameters": _FORECAST}}]
_SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": _PERSON}}
# A question about a city, and the rest of its request's body.
_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "JSON schema": (
        f"Invent a person who lives in CITY. Use this schema: {json.dumps(_PERSON)}",
        {"response_format": _SCHEMA_FORMAT},
    ),
    "Tool call": (
        "What will the weather be in CITY tomorrow?",
        {"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ),
    "Text that may call a tool": ("Describe CITY.", {"tools": _TOOLS, "max_tokens": 32}),
}


def _requests(model: Path, question: str, body: dict[str, Any]) -> tuple[list[list[int]], SamplingParams]:
    """Prompts and a grammar as the router makes them."""
    chat, prompts = load_chat(model, load_tokenizer(model)), []
    for city in _CITIES:
        messages = [{"role": "user", "content": question.replace("CITY", city)}]
        conversation = read_conversation(ChatRequest.model_validate({"messages": messages} | body))
        plan = plan_tools(chat, conversation)
        prompts.append(render_conversation(chat, conversation, plan)[0].ids)
    grammar: Grammar | None = plan.grammar() if plan else conversation.answer_grammar
    return prompts, SamplingParams(max_new_tokens=body.get("max_tokens", 96), grammar=grammar)


def _run(
    llm: LLM, batches: list[list[list[int]]], params: SamplingParams, drafts: bool
) -> tuple[list[Any], int, float]:
    """Every answer's tokens and logprobs, the steps and the processor's seconds."""
    guess = ForcedTokens.guess if drafts else lambda *_: []
    llm._running.take_step_times()
    with patch.object(ForcedTokens, "guess", guess):
        started = time.process_time()
        answers = [one.tokens for batch in batches for one in llm.generate(batch, params, use_tqdm=False)]
        return answers, len(llm._running.take_step_times()), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    os.environ.setdefault("LIGHTSHARD_THREADS", "1")  # with more, the time that they spend waiting would count
    arguments = parser.parse_args()
    model, rows = locate_model(arguments.model, report=print), []
    with LLM(model, max_total_token_num=8192) as llm:
        for case, (question, body) in _CASES.items():
            prompts, params = _requests(model, question, body)
            llm.generate(prompts, replace(params, max_new_tokens=1), use_tqdm=False)  # caches them and the grammar
            loads = {"first request": [prompts[:1]], "next 3": [[one] for one in prompts[1:4]], "16 at once": [prompts]}
            for load, batches in loads.items():
                answers, steps, seconds = _run(llm, batches, params, drafts=True)
                plain, plain_steps, plain_seconds = _run(llm, batches, params, drafts=False)
                speed, is_same = f"{plain_seconds / seconds:.2f}x", "yes" if answers == plain else "NO"
                rows.append([f"{case}, {load}", sum(map(len, plain)), plain_steps, steps, speed, is_same])
    print(
        table(["Case", "Tokens", "Steps without", "Steps with", "Speed, by CPU time", "Same tokens and logprobs"], rows)
    )


if __name__ == "__main__":
    main()
