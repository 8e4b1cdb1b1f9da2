"""The mapping that a model is built from, parsed once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tgi_backends.common.settings import Settings
from tgi_backends.options.modes import MODES, known_modes, leading_mode, normalise_mode
from tgi_backends.options.schemes import Scheme, chosen_scheme, read_quantize
from tgi_backends.specs.model import DtypeName

__all__ = ["MODES", "Kvargs", "normalise_mode"]

_DTYPES: dict[str, DtypeName | None] = {
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "auto": None,
}
_FLAGS = {
    "world_size": "--num-shard",
    "weight_dir": "--model-id",
    "max_total_token_num": "--max-batch-total-tokens",
    "max_seq_length": "--max-total-tokens",
    "max_step_tokens": "--max-batch-prefill-tokens",
    "nnodes": "--nnodes",
    "quantize": "--quantize",
    "data_type": "--dtype",
    "mem_fraction": "--cuda-memory-fraction",
    "kernels": "--kernels",
    "kv_cache_dtype": "--kv-cache-dtype",
    "cuda_graphs": "--cuda-graphs",
    "rope_scaling": "--rope-scaling",
    "rope_factor": "--rope-factor",
    "speculate": "--speculate",
    "watermark_gamma": "--watermark-gamma",
    "watermark_delta": "--watermark-delta",
    "master_port": "--master-port",
}


@dataclass(frozen=True)
class Kvargs:
    weight_dir: str
    tp_rank: int = 0
    world_size: int = 1
    nnodes: int = 1  # hosts, which share the ranks equally and in order
    max_total_token_num: int | None = None  # KV slots; None fits them to memory
    max_seq_length: int | None = 5120  # None fits it to the model and to memory
    max_req_num: int = 1000
    load_way: str = "HF"
    mode: tuple[str, ...] = ()
    quantize: str | None = None
    weight_dict: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    lora_adapters: tuple[tuple[str, str], ...] = ()  # each one's id and folder
    trust_remote_code: bool = False
    vocab_size: int | None = None
    return_all_prompt_logprobs: bool = False
    data_type: DtypeName | None = None  # None keeps the stored type
    kernels: Literal["auto", "reference", "cpu", "triton"] = "auto"
    kv_cache_dtype: Literal["fp8_e4m3fn", "fp8_e5m2"] | None = None
    max_step_tokens: int | None = None
    cuda_graphs: tuple[int, ...] | None = None  # None takes the default sizes; empty captures none
    mem_fraction: float = 0.95
    rope_scaling: Literal["linear", "dynamic"] | None = None
    rope_factor: float | None = None
    speculate: int = 0
    prefix_caching: bool = True
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    master_addr: str = "localhost"
    master_port: int = 29500
    device: Literal["cpu", "cuda"] | None = None
    overlap: bool | None = None

    @property
    def local_size(self) -> int:
        """The ranks on each host."""
        return self.world_size // self.nnodes

    @property
    def scheme(self) -> Scheme | None:
        """What `quantize` or `mode` asks float weights to be rounded to."""
        return chosen_scheme(self.quantize, self.mode)

    @property
    def kv_format(self) -> str | None:
        """How the KV cache is stored, if not in the model's own type."""
        return "int8" if leading_mode(self.mode).endswith("int8kv") else self.kv_cache_dtype

    @classmethod
    def parse(cls, mapping: Mapping[str, Any]) -> "Kvargs":
        """Unknown keys are ignored."""
        labels = {key: f"{key} ({flag})" for key, flag in _FLAGS.items()}
        values = {"max_seq_length": cls.max_seq_length, **mapping, **_respelled(mapping)}
        given = Settings(values, "the kvargs", labels)
        if not given.has("weight_dir"):
            given.refuse("weight_dir", "set it to the model's folder")
        if given.word("load_way", "hf") != "hf":
            given.refuse("load_way", 'only "HF" is supported, so convert the checkpoint to safetensors')
        if given.has("weight_dict") and not isinstance(values["weight_dict"], Mapping):
            given.refuse("weight_dict", "set it to a mapping from tensor names to tensors")
        world_size = given.integer("world_size", cls.world_size)
        nnodes = given.integer("nnodes", cls.nnodes)
        if world_size % nnodes:
            given.refuse("nnodes", f"it must divide the number of shards, {world_size}")
        modes = known_modes(values.get("mode"))
        kvargs = cls(
            weight_dir=str(values["weight_dir"]),
            tp_rank=given.integer("tp_rank", cls.tp_rank, least=0, most=world_size - 1),
            world_size=world_size,
            nnodes=nnodes,
            max_total_token_num=given.optional_integer("max_total_token_num"),
            max_seq_length=given.optional_integer("max_seq_length"),
            max_req_num=given.integer("max_req_num", cls.max_req_num),
            mode=modes,
            quantize=read_quantize(given, modes),
            weight_dict=values.get("weight_dict") or None,
            lora_adapters=tuple((str(id), str(path)) for id, path in given.section("lora_adapters").values.items()),
            trust_remote_code=given.flag("trust_remote_code"),
            vocab_size=given.optional_integer("vocab_size"),
            return_all_prompt_logprobs=given.flag("return_all_prompt_logprobs"),
            data_type=_DTYPES[given.choice("data_type", _DTYPES, "auto")],
            kernels=given.choice("kernels", ("auto", "reference", "cpu", "triton"), cls.kernels),
            kv_cache_dtype=given.choice("kv_cache_dtype", ("fp8_e4m3fn", "fp8_e5m2")),
            max_step_tokens=given.optional_integer("max_step_tokens"),
            cuda_graphs=tuple(sorted(set(given.integers("cuda_graphs")) - {0})) if given.has("cuda_graphs") else None,
            mem_fraction=given.number("mem_fraction", cls.mem_fraction, most=1),
            rope_scaling=given.choice("rope_scaling", ("linear", "dynamic")),
            rope_factor=given.number("rope_factor") if given.has("rope_factor") else None,
            speculate=given.integer("speculate", cls.speculate, least=0),
            prefix_caching=given.flag("prefix_caching", cls.prefix_caching),
            watermark_gamma=given.number("watermark_gamma", cls.watermark_gamma, most=1),
            watermark_delta=given.number("watermark_delta", cls.watermark_delta, above=-math.inf),
            master_addr=given.word("master_addr", cls.master_addr),
            master_port=given.integer("master_port", cls.master_port, least=0, most=65535),
            device=given.choice("device", ("cpu", "cuda")),
            overlap=given.flag("overlap") if given.has("overlap") else None,
        )
        if kvargs.kv_cache_dtype and kvargs.kv_format == "int8":
            given.refuse("kv_cache_dtype", "--mode asks for an int8 KV cache, so leave out one of the two")
        return kvargs


def _respelled(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Values that callers give in more than one form."""
    values: dict[str, Any] = {}
    if (finetune := mapping.get("finetune_config")) is not None:
        is_mapping = isinstance(finetune, Mapping)
        values["vocab_size"] = finetune.get("vocab_size") if is_mapping else getattr(finetune, "vocab_size", None)
    if (dtype := mapping.get("data_type")) is not None:
        values["data_type"] = str(dtype).removeprefix("torch.")
    if isinstance(sizes := mapping.get("cuda_graphs"), str):
        values["cuda_graphs"] = sizes.replace(",", " ").split() or None
    return values
