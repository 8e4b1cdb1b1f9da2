"""`tgi_backends.models`: its names, kvargs, signatures, and the attributes of loaded models with their values."""

import inspect
import json
from types import SimpleNamespace

import torch

from tgi_backends import models

FIXTURES = "tests/fixtures"
CLASSES = {
    "baichuan-13b": "Baichuan13bTpPartModel",
    "baichuan-7b": "Baichuan7bTpPartModel",
    "baichuan2-13b": "Baichuan2_13bTpPartModel",
    "beacon-llama": "TpPartModel",
    "gguf-llama3-tied/model-Q8_0.gguf": "LlamaTpPartModel",
    "llama3-tied": "LlamaTpPartModel",
    "mistral-embedding": "MistralTpPartModel",
    "qwen2-moe": "TpPartModel",
}
# Other values than the defaults, to show that each key is read.
KVARGS = {
    "cuda_graphs": [1, 2],
    "data_type": "float32",
    "device": "cpu",
    "finetune_config": SimpleNamespace(vocab_size=576),
    "kernels": "reference",
    "kv_cache_dtype": "fp8_e5m2",
    "master_addr": "127.0.0.1",
    "master_port": 1234,
    "max_req_num": 3,
    "max_seq_length": 32,
    "max_step_tokens": 16,
    "max_total_token_num": 64,
    "mem_fraction": 0.5,
    "mode": "triton_flashdecoding,",
    "overlap": False,
    "prefix_caching": False,
    "quantize": "eetq",
    "return_all_prompt_logprobs": True,
    "rope_factor": 2.0,
    "rope_scaling": "linear",
    "speculate": 2,
    "trust_remote_code": True,
    "watermark_delta": 3.0,
    "watermark_gamma": 0.25,
}
KVARGS_HELPERS = ("kv_format", "local_size", "parse", "scheme")  # attributes of `model.kvargs` that are not keys
NESTED = ("rope", "moe", "beacon", "limits", "mem_manager", "req_manager")


def facts(tree):
    yield from (f"tgi_backends.models.{name}" for name in models.__all__ if hasattr(models, name))
    llama = {"weight_dir": f"{FIXTURES}/llama3-tied"}
    yield from attributes(models.TpPartModel(llama).kvargs, "default kvargs", KVARGS_HELPERS)
    given = models.TpPartModel(llama | KVARGS)
    yield from attributes(given.kvargs, "given kvargs", KVARGS_HELPERS)
    yield f"given model.mode = {show(given.mode)}"
    yield f"given model.forward gives {show(prefill(given))}"

    small = {"kernels": "reference", "max_total_token_num": 256, "max_seq_length": 128, "max_req_num": 2}
    for fixture, class_name in CLASSES.items():
        model = getattr(models, class_name)({"weight_dir": f"{FIXTURES}/{fixture}", **small})
        yield from attributes(model.config, f"{fixture.partition('/')[0]} config")
        if fixture == "llama3-tied":
            yield from attributes(model, "model")
            yield f"model.forward gives {show(prefill(model))}"
    for class_name in models.__all__:
        if class_name.endswith("TpPartModel") and class_name != "TpPartModel":
            try:
                getattr(models, class_name)({"weight_dir": f"{FIXTURES}/qwen2-moe", **small})
            except models.LoadError:
                yield f"{class_name} raises LoadError for another family"


def prefill(model):
    prompt, rows = torch.tensor([570, 294, 516, 528]), model.req_manager.alloc(1)
    return model.forward(1, 4, 4, prompt, rows, torch.tensor([0]), torch.tensor([4]), is_prefill=True)


def attributes(owner, path, skipped=()):
    for name in dir(owner):
        if name.startswith("_") or name in skipped:
            continue
        value = getattr(owner, name)
        if inspect.isroutine(value):
            yield from signature(value, f"{path}.{name}")
        elif (shown := show(value)) is not None:
            yield f"{path}.{name} = {shown}"
        elif name in NESTED and not path.endswith("_manager"):
            yield from attributes(value, f"{path}.{name}")
        else:
            yield f"{path}.{name}"


def signature(method, path):
    """An optional parameter may be added at the end."""
    parameters = list(inspect.signature(method).parameters.values())
    yield f"{path}({', '.join(each.name for each in parameters if each.default is each.empty)})"
    for position, each in enumerate(parameters):
        if each.default is not each.empty:
            yield f"{path} parameter {position}: {each.name} = {each.default!r}"


def show(value):
    """Plain data as text, and None for any other object."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple | set | frozenset):
        items = [show(item) for item in (value if isinstance(value, list | tuple) else sorted(value))]
        return None if None in items else f"[{', '.join(items)}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return json.dumps(value) if value is None or isinstance(value, str | int) else None
