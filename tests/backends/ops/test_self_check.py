"""Each op and option is sabotaged in turn, and the check must name that kernel and no other."""

import inspect
from dataclasses import replace

import pytest
import torch

from tests.backends.ops.usages import usage_of
from tests.support.families import MODELS
from tests.support.tiny_models import make_model
from tgi_backends.checkpoints.sources.stored import BLOCKS, FLOAT_TYPES, GROUP_FORMATS
from tgi_backends.ops.compact import CompactOps
from tgi_backends.ops.cpu import CpuOps
from tgi_backends.ops.interface import Heads, KvCache
from tgi_backends.ops.self_check import check_ops
from tgi_backends.ops.usage import MatrixUse
from tgi_backends.specs.model import ClampedSwiglu, NormSpec, Temperature
from tgi_backends.specs.positions import Learned, RelativeBuckets, Rope

CPU = torch.device("cpu")
READERS = ("embed", "linear", "gated_linear", "mix_experts")
QUANTISED = [name for name in (*BLOCKS, *GROUP_FORMATS) if name not in FLOAT_TYPES.values()]


def failed(ops, usage):
    return {name for name, reason in check_ops(ops, usage).items() if reason}


def sabotaged(op, **changes):
    """Ops in which `op` gets changed arguments, or with no `changes` does nothing."""
    ops = CompactOps(CPU, torch.float32)
    right = getattr(ops, op)

    def wrong(*arguments):
        given = inspect.signature(right).bind(*arguments).arguments
        return (
            right(**given | {key: change(given[key]) for key, change in changes.items() if key in given})
            if changes
            else None
        )

    setattr(ops, op, wrong)
    ops.captures_buckets = True
    return ops


def nothing(_):
    return None


def but(**fields):
    return lambda given: replace(given, **fields)


def zeroed(field):
    return lambda given: replace(given, **{field: 0 * getattr(given, field)})


def without_filter(column, off):
    return lambda params: replace(params, settings=params.settings.index_fill(1, torch.tensor(column), off))


@pytest.fixture(scope="module")
def everything():
    usage = usage_of("qwen2-moe", mode="triton_int8kv")
    first, *others = usage.spec.layers
    spec = replace(usage.spec, layers=(first.with_attention(window=4096, qk_norm=NormSpec(1e-6)), *others))
    return replace(usage, spec=spec, heads=Heads(3, 2, 16, 4, 3), lora=True)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """GPT-2 and Gemma 2 with the published caps, and a model that transformers runs."""
    usages = {}
    for family in ("gpt2", "gemma2"):
        make_model(folder := tmp_path_factory.mktemp(family), family, num_key_value_heads=6)
        usages[family] = replace(usage_of(folder), lora=True)
    return usages | {"transformers": replace(usage_of(), matrices=frozenset(), heads=Heads(4, 2, 64, 2))}


@pytest.mark.parametrize(
    "op", [*READERS, "take_rows", "add_norm", "add_low_rank", "activate", "add_gated", "rope_store", "attend"]
)
def test_an_op_that_does_nothing_fails_alone(everything, op):
    assert failed(sabotaged(op), everything) == {f"{op} (floats)" if op in READERS else op}


@pytest.mark.parametrize(
    ("op", "argument", "change", "name"),
    [
        ("pack", "bias", nothing, "linear (floats)"),
        ("logits", "x", torch.neg, "linear (floats)"),
        ("embed", "first_id", lambda _: 0, "embed (floats)"),
        ("add_norm", "delta", nothing, "add_norm"),
        ("add_low_rank", "adapters", lambda adapters: adapters.clamp_max(1), "add_low_rank"),
        ("mix_experts", "routing", but(top_k=1), "mix_experts (floats)"),
        ("mix_experts", "routing", but(normalise=True), "mix_experts (floats)"),
        ("rope_store", "rotation", nothing, "rope_store"),
        ("rope_store", "norm", nothing, "rope_store"),
        ("rope_store", "slots", lambda slots: slots.flip(0), "rope_store"),
        ("attend", "scores", but(window=None), "attend"),
        ("attend", "heads", lambda heads: replace(heads, offset=0), "attend"),
        ("attend", "cache", lambda cache: KvCache(cache.data), "attend"),
        ("attend", "qkv", lambda qkv: qkv + 0 * qkv[-1], "attend"),  # only a padded step shows this
        ("sample", "params", lambda params: replace(params, noise_keys=params.noise_keys + 1), "sample"),
        *(("sample", "params", without_filter(*off), "sample") for off in ((0, 1), (1, 0), (2, 1), (3, 1), (4, 0))),
    ],
)
def test_an_option_that_is_ignored_is_caught(everything, op, argument, change, name):
    assert failed(sabotaged(op, **{argument: change}), everything) == {name}


@pytest.mark.parametrize(
    ("family", "op", "argument", "change", "name"),
    [
        ("gpt2", "add_norm", "norm", but(centred=False), "add_norm"),
        ("gpt2", "add_norm", "norm", but(bias=None), "add_norm"),
        ("gpt2", "pack", "activation", nothing, "linear (floats)"),
        ("gpt2", "pack", "activation", lambda name: name and "silu", "linear (floats)"),
        ("gpt2", "activate", "activation", lambda _: "relu", "activate"),
        ("gemma2", "pack_gated", "activation", lambda _: "silu", "gated_linear (floats)"),
        ("gemma2", "activate", "activation", lambda _: "silu", "activate"),
        ("gemma2", "add_norm", "out", torch.clone, "add_norm"),
        ("gemma2", "scale", "factor", lambda _: 1, "scale"),
        ("gemma2", "scale", "soft_cap", nothing, "scale"),
        ("gemma2", "attend", "scores", but(scale=12**-0.5), "attend"),
        ("gemma2", "attend", "scores", but(soft_cap=None), "attend"),
        ("transformers", "attend", "scores", but(scale=64**-0.5), "attend"),
        ("transformers", "attend", "scores", but(soft_cap=None), "attend"),
        ("transformers", "attend", "scores", but(window=None), "attend"),
    ],
)
def test_an_option_is_checked_where_the_model_has_it(families, family, op, argument, change, name):
    assert failed(sabotaged(op, **{argument: change}), families[family]) == {name}


def llama_with(model=(), layer=(), attention=()):
    """With these fields of its specs changed."""
    usage = usage_of()
    only = replace(usage.spec.layers[0], **dict(layer)).with_attention(**dict(attention))
    return replace(usage, spec=replace(usage.spec, layers=(only,), **dict(model)))


def first_heads_weights(norm):
    return replace(norm, query_weight=norm.query_weight[0], key_weight=norm.key_weight[0])


LAYER_NORM = NormSpec(1e-5, centred=True)
# What the model has, the op, and how that op could get it wrong.
OPTIONS = [
    ({"model": {"logit_scale": 0.0625}}, "scale", {"factor": lambda _: 1}),
    ({"model": {"embedding_norm": LAYER_NORM}}, "add_norm", {"norm": but(centred=False)}),
    ({"layer": {"residual_scale": 0.22}}, "scale", {"factor": lambda _: 1}),
    ({"layer": {"parallel": True}}, "add_gated", {}),
    ({"layer": {"norms_at": "output"}}, "add_gated", {}),
    ({"attention": {"clip": 8}}, "scale", {"clip": nothing}),
    ({"attention": {"positions": Learned(99, offset=2)}}, "embed", {"first_id": lambda first: max(first, 0)}),
    (
        {"attention": {"positions": Rope(1e4, dims=4)}},
        "rope_store",
        {"rotation": lambda x: x.repeat(1, 2) if x.shape[1] == 4 else x},
    ),
    ({"attention": {"positions": Rope(1e4, interleaved=True)}}, "rope_store", {"interleaved": lambda _: False}),
    ({"attention": {"qk_norm": LAYER_NORM}}, "rope_store", {"norm": but(centred=False)}),
    ({"attention": {"qk_norm": LAYER_NORM, "qk_norm_over": "each head"}}, "rope_store", {"norm": first_heads_weights}),
    ({"attention": {"qk_norm": LAYER_NORM, "qk_norm_over": "all heads"}}, "add_norm", {"norm": but(centred=False)}),
    ({"attention": {"chunk": 8192}}, "attend", {"scores": but(chunk=None)}),
    ({"attention": {"sinks": True}}, "attend", {"scores": but(sinks=None)}),
    ({"attention": {"temperature": Temperature(8192, 0.1)}}, "attend", {"scores": but(temperature=None)}),
    ({"attention": {"positions": RelativeBuckets(32, 128)}}, "attend", {"scores": but(relative_bias=None)}),
    ({"attention": {"memory_size": 64}}, "attend", {"scores": but(visible=None)}),
]


@pytest.mark.parametrize(("option", "op", "changes"), OPTIONS, ids=[str(option) for option, _, _ in OPTIONS])
def test_each_option_of_a_spec_is_checked_and_the_cpp_kernels_pass(option, op, changes):
    usage = llama_with(**option)
    assert failed(sabotaged(op, **changes), usage) == {f"{op} (floats)" if op in READERS else op}
    assert failed(CpuOps(torch.bfloat16, 1), usage) == set()


def with_experts(usage, **changes):
    spec = usage.spec.map_layers(lambda layer: replace(layer, mlp=replace(usage.moes[0], **changes)))
    return replace(usage, spec=spec, matrices={MatrixUse("mix_experts", None, biased="clamp" in changes)}, lora=False)


GROUPED = {"experts": 256, "experts_per_token": 8, "groups": 8, "groups_kept": 4, "normalise_top_k": True}
DEEPSEEK = GROUPED | {"scoring": "sigmoid", "corrected": True, "weight_scale": 2.5}
GPT_OSS = {"clamp": ClampedSwiglu(1.702, 7)}
LLAMA_4 = {"scoring": "sigmoid", "experts_per_token": 1, "scales_inputs": True}
PHIMOE = {"scoring": "sparsemixer", "jitter": 0.01}


@pytest.mark.parametrize(
    ("moe", "op", "argument", "change"),
    [
        (DEEPSEEK, "mix_experts", "routing", but(scoring="softmax")),
        (DEEPSEEK, "mix_experts", "routing", but(correction=None)),
        (DEEPSEEK, "mix_experts", "routing", but(groups_kept=8)),
        (DEEPSEEK, "mix_experts", "routing", but(scale=1)),
        (LLAMA_4, "mix_experts", "routing", but(scales_inputs=False)),
        (PHIMOE, "mix_experts", "routing", but(jitter=0)),
        (PHIMOE, "mix_experts", "routing", but(jitter=1)),
        (GPT_OSS, "pack_experts", "clamp", lambda clamp: clamp._replace(alpha=1)),
        (GPT_OSS, "pack_experts", "clamp", lambda clamp: clamp._replace(limit=1e9)),
        *((GPT_OSS, "pack_experts", "biases", zeroed(name)) for name in ("gate", "up", "down")),
    ],
)
def test_an_option_of_the_experts_is_checked(everything, moe, op, argument, change):
    assert failed(sabotaged(op, **{argument: change}), with_experts(everything, **moe)) == {"mix_experts (floats)"}


@pytest.mark.parametrize("moe", [DEEPSEEK, GPT_OSS, LLAMA_4, PHIMOE])
def test_the_cpp_experts_pass_with_every_option(everything, moe):
    usage = with_experts(everything, **moe)
    uses = {use._replace(block_format=name) for use in usage.matrices for name in (None, "Q4_K")}
    assert failed(CpuOps(torch.bfloat16, 1), replace(usage, matrices=uses)) == set()


def test_biases_of_routers_and_experts_are_noticed(tmp_path):
    make_model(tmp_path, "gpt_oss", num_local_experts=5)
    uses = usage_of(tmp_path).matrices
    assert {use for use in uses if use.op == "mix_experts"} == {MatrixUse("mix_experts", None, biased=True)}
    assert MatrixUse("linear", None, biased=True) in uses


def test_latent_attention_is_checked(tmp_path):
    make_model(tmp_path, "deepseek_v3", **MODELS["deepseek-v3"][1])
    usage = replace(usage_of(tmp_path), heads=Heads(2, 1, 512, 2, rotary=8), kv_format="int8")
    assert failed(CpuOps(torch.bfloat16, 1), usage) == set()
    assert failed(sabotaged("linear_by_head"), usage) == {"linear_by_head"}
    assert failed(sabotaged("rope_store", interleaved=lambda _: False), usage) == {"rope_store"}
    without_rotary = sabotaged("attend", qkv=lambda qkv: qkv * (torch.arange(qkv.shape[1]) < 3 * 512))
    assert failed(without_rotary, usage) == {"attend"}


def test_options_that_the_model_lacks_are_not_checked():
    assert failed(sabotaged("attend", scores=but(soft_cap=None, window=None)), usage_of()) == set()
    assert failed(sabotaged("scale"), usage_of()) == failed(sabotaged("add_gated"), usage_of()) == set()


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "transformers"])
@pytest.mark.parametrize("kv_format", [None, "int8"])
def test_the_cpp_kernels_pass_with_every_option(families, family, kv_format):
    assert failed(CpuOps(torch.bfloat16, 1), replace(families[family], kv_format=kv_format)) == set()


def test_alibi_is_checked_where_the_model_has_it():
    ops = sabotaged("attend", scores=but(slopes=None))
    assert (failed(ops, usage_of("baichuan-13b")), failed(ops, usage_of("baichuan-7b"))) == ({"attend"}, set())


def test_a_prompt_too_long_for_the_decoding_kernel_is_checked():
    """Where each query head has its own keys, a GPU's decoding kernel serves up to 32 tokens of a sequence."""
    ops = sabotaged("attend", qkv=lambda qkv: qkv.index_fill(0, torch.arange(len(qkv))[33:], 0))
    assert failed(ops, usage_of("baichuan-13b")) == {"attend"}


def test_formats_are_those_that_the_rank_holds():
    assert {use.block_format for use in usage_of("gguf-llama3-tied").matrices} == {"Q8_0"}
    rounded = usage_of("qwen2-moe", quantize="eetq", world_size=3, tp_rank=1).matrices
    assert {MatrixUse("mix_experts", "Q8_0"), MatrixUse("linear", None)} < rounded
    assert MatrixUse("linear", "Q8_0", reordered=True) in rounded  # its columns are cut inside a block


def test_a_format_fails_alone_when_its_order_is_ignored():
    ops = CompactOps(CPU, torch.float32)
    ops.pack = lambda parts, *others: CompactOps.pack(
        ops, [part if part.order is None else replace(part, order=part.order.sort().values) for part in parts], *others
    )
    uses = {MatrixUse("linear", "INT4_G128", reordered=True), MatrixUse("linear", "Q4_K"), MatrixUse("linear", None)}
    assert failed(ops, replace(usage_of(), matrices=uses)) == {"linear (INT4_G128)"}


def test_the_cpp_kernels_pass_in_every_format(everything):
    uses = {MatrixUse(op, name, reordered=name in GROUP_FORMATS) for op in READERS for name in QUANTISED}
    assert failed(CpuOps(torch.bfloat16, 1), replace(everything, matrices=uses)) == set()
