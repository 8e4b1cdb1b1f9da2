"""An engine in this process."""

import itertools
from contextlib import contextmanager

from tests.support.fixtures import FIXTURES
from tgi_backends.engine.rank import load_rank
from tgi_backends.engine.requests import Output, Request
from tgi_backends.options.sampling import FIELDS, SamplingParams

_ids = itertools.count()


@contextmanager
def running_engine(model, **kvargs):
    """`model` is a fixture's name or a path."""
    defaults = {"data_type": "float32", "max_total_token_num": 4096, "max_seq_length": None, "device": "cpu"}
    defaults["adaptive_speculation"] = False  # or what is drafted would depend on timings
    rank = load_rank({"weight_dir": str(FIXTURES / model), **defaults, **kvargs})
    try:
        yield rank.engine
    finally:
        rank.close()


def request(prompt_ids, max_new_tokens=12, ignore_eos=True, **options):
    """Takes the fields of `Request` and of `SamplingParams` alike."""
    given = {"seed": 0} | {key: options.pop(key) for key in FIELDS if key in options}
    sampling = SamplingParams(max_new_tokens=max_new_tokens, ignore_eos=ignore_eos, **given)
    return Request(next(_ids), tuple(prompt_ids), sampling, **options)


def collect(engine, requests):
    """The whole output of each of the requests, which have been added."""
    outputs = {one.id: Output() for one in requests}
    while open_ids := [key for key, output in outputs.items() if not output.finish]:
        taken = engine.take(open_ids, 120)
        assert taken, "the engine gave no output"
        for key, part in taken.items():
            outputs[key].tokens += part.tokens
            outputs[key].prompt_tokens = outputs[key].prompt_tokens or part.prompt_tokens
            outputs[key].prefill = outputs[key].prefill or part.prefill
            outputs[key].finish = part.finish
    return list(outputs.values())


def generate(engine, *requests):
    for one in requests:
        engine.add(one)
    return collect(engine, requests)


def ids(output):
    return [token.id for token in output.tokens]


def logprobs(output):
    return [token.logprob for token in output.tokens]
