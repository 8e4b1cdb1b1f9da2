"""The mapping that a model is built from, which LightLLM calls kvargs."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from tgi_backends.common.errors import LoadError
from tgi_backends.options import kinds
from tgi_backends.options.modes import leading_mode
from tgi_backends.options.option import is_blank, option, options_of
from tgi_backends.options.schema import OPTIONS, ModelOptions, Options
from tgi_backends.options.schemes import Scheme, check_scheme, chosen_scheme
from tgi_backends.specs.model import DtypeName

_SIZE = kinds.count(1, 2**40)
# The option of the command line that gives each key.
OPTION_OF_KEY = {name: name for name in options_of(ModelOptions)} | {
    "weight_dir": "model_id",
    "tp_rank": "rank",
    "world_size": "num_shard",
    "master_port": "master_port",
    "max_total_token_num": "max_batch_total_tokens",
    "max_seq_length": "max_total_tokens",
    "max_req_num": "max_batch_size",
    "max_step_tokens": "max_batch_prefill_tokens",
    "data_type": "dtype",
    "mem_fraction": "cuda_memory_fraction",
}


@dataclass(frozen=True)
class Kvargs(ModelOptions):
    """The keys below have another name or default than on the command line, or are only for Python callers."""

    weight_dir: str
    tp_rank: int = option(0, kind=kinds.count(0))
    world_size: int = option(1)
    master_port: int = option(29500, kind=OPTIONS["master_port"].kind)
    max_total_token_num: int | None = option(None, "KV slots. None fits them to memory.", kind=_SIZE)
    max_seq_length: int | None = option(5120, "None fits it to the model and to memory.", kind=_SIZE)
    max_req_num: int = option(1000, kind=_SIZE)
    max_step_tokens: int | None = option(None, kind=_SIZE)
    data_type: DtypeName | None = option(None, "None keeps the stored type.", kind=kinds.DTYPE)
    mem_fraction: float = option(Options.cuda_memory_fraction, kind=kinds.FRACTION)
    lora_adapters: tuple[tuple[str, str], ...] = option((), "Each one's id and folder.", kind=kinds.FOLDERS)
    vocab_size: int | None = option(None, kind=_SIZE)
    return_all_prompt_logprobs: bool = option(False)
    device: Literal["cpu", "cuda"] | None = option(None)
    overlap: bool | None = option(None)
    load_way: str = "HF"
    weight_dict: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    _: KW_ONLY
    speculate: int = option(0, kind=OPTIONS["speculate"].kind)
    may_draft: bool = field(default=True, repr=False)  # unless `speculate` was given as 0, and not merely left out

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
        """Unknown keys are ignored. None or blank text gives a key its default, except for `max_seq_length`."""
        given = dict(mapping)
        if (finetune := given.get("finetune_config")) is not None:
            is_mapping = isinstance(finetune, Mapping)
            given["vocab_size"] = finetune.get("vocab_size") if is_mapping else getattr(finetune, "vocab_size", None)
        if is_blank(given.get("weight_dir")):
            raise LoadError(f"{_label('weight_dir')} is missing: set it to the model's folder.")
        if not is_blank(given.get("load_way")) and kinds.WORD.read(given["load_way"]) != "hf":
            raise LoadError('load_way must be "HF": convert the checkpoint to safetensors.')
        if not is_blank(tensors := given.get("weight_dict")) and not isinstance(tensors, Mapping):
            raise LoadError("weight_dict must be a mapping from tensor names to tensors.")
        values = {key: each.read(given.get(key), _label(key)) for key, each in options_of(cls).items()}
        if is_blank(given.get("max_seq_length", cls.max_seq_length)):
            values["max_seq_length"] = None
        values["may_draft"] = values["speculate"] > 0 or is_blank(given.get("speculate"))
        kvargs = cls(str(given["weight_dir"]), weight_dict=None if is_blank(tensors) else tensors or None, **values)
        kvargs._check()
        return kvargs

    def _check(self) -> None:
        if self.tp_rank >= self.world_size:
            raise LoadError(f"{_label('tp_rank')} must be below the number of shards, {self.world_size}.")
        if self.world_size % self.nnodes:
            raise LoadError(
                f"{_label('world_size')} is {self.world_size}, but counts the shards of all hosts: "
                f"set it to a multiple of --nnodes ({self.nnodes})."
            )
        if self.kv_cache_dtype and self.kv_format == "int8":
            raise LoadError("--mode asks for an int8 KV cache and --kv-cache-dtype for another. Leave out one of them.")
        check_scheme(self.quantize, self.mode)


def kvargs_of(options: Options) -> dict[str, Any]:
    """What a shard builds its model from. A limit that was not set is None, and so is fitted to memory."""
    return {key: getattr(options, name) for key, name in OPTION_OF_KEY.items()}


def _label(key: str) -> str:
    source = OPTIONS.get(OPTION_OF_KEY.get(key, ""))
    return f"{key} ({source.flag if source.takers.flag else source.variable})" if source else key
