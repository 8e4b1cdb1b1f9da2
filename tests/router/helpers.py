"""Small tools for talking to a running router."""

import json
import time

from prometheus_client.parser import text_string_to_metric_families

HELLO = [{"role": "user", "content": "Hello"}]
KEY = "Secret-Key"


def generate(http, inputs="The ferry leaves", path="/generate", **parameters):
    return http.post(path, json={"inputs": inputs, "parameters": {"max_new_tokens": 4, **parameters}})


def events(response):
    """The JSON events of a stream."""
    lines = response.text.split("\n\n")
    return [json.loads(line[5:]) for line in lines if line.startswith("data:") and line != "data: [DONE]"]


def forcing(text):
    """A regex that leaves a model no other text than this."""
    return {"type": "regex", "value": "".join(f"\\x{{{ord(character):x}}}" for character in text)}


def metric(http, name, **labels):
    lines = [line for line in http.get("/metrics").text.splitlines() if line.startswith(name)]
    samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
