"""Checks a model that none of our families covers, and that transformers will run. Only then is that imported."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tgi_backends.architectures.registry import FAMILIES, VISION_FAMILIES, has_family
from tgi_backends.checkpoints.layout import find_gguf
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.common.errors import Inexpressible, LoadError
from tgi_backends.common.files import is_present, read_json
from tgi_backends.common.settings import Settings
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.specs.model import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec
from tgi_backends.specs.positions import Learned, Rope
from tgi_backends.specs.weights import Weights, WeightSpec

FAMILY = "transformers"
_OTHER_SENSES = ("vision_config", "visual", "vision_tower", "mm_vision_tower", "img_processor", "audio_config")
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length", "context_length")
_LEARNED_POSITIONS = ("opt", "gpt_neo", "biogpt")  # besides those that have `n_positions`
_UNSTATED_LENGTH = 2048
_MOST_LAYERS = 1024


def needs_transformers(model: Path) -> bool:
    path = model / "config.json"
    return find_gguf(model) is None and is_present(path) and not has_family(Settings(read_json(path), str(path)))


def transformers_spec(settings: Settings, kvargs: Kvargs, reason: Inexpressible) -> ModelSpec:
    """Only what the engine and the memory estimate need to know. `reason` is why no family serves it."""
    try:
        _refuse_options(settings, kvargs)
        config, _ = transformers_classes(settings, kvargs.trust_remote_code)
    except LoadError as error:
        if settings.word("model_type") in VISION_FAMILIES and settings.has("vision_config"):
            raise LoadError(f"{reason} This vision model cannot be served.") from None
        raise LoadError(f"{reason} {error}" if settings.word("model_type") in FAMILIES else str(error)) from None

    def number(*keys: str, default: int) -> int:
        values = (getattr(config, key, None) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), default)

    hidden_size, heads = number("hidden_size", "d_model", default=1), number("num_attention_heads", default=1)
    positions = number(*_LENGTH_KEYS, default=_UNSTATED_LENGTH)
    has_table = hasattr(config, "n_positions") or settings.word("model_type") in _LEARNED_POSITIONS
    attention = AttentionSpec(
        heads=heads,
        kv_heads=min(number("num_key_value_heads", default=1 if getattr(config, "multi_query", 0) else heads), heads),
        head_dim=number("head_dim", default=max(hidden_size // heads, 1)),
        positions=_length_dependence(config, positions) or (Learned(positions) if has_table else None),
        scale=1,
    )
    layer = LayerSpec(attention, MlpSpec(number("intermediate_size", default=4 * hidden_size)), NormSpec(0))
    return ModelSpec(
        family=FAMILY,
        variant=settings.word("model_type"),
        hidden_size=hidden_size,
        vocab_size=number("vocab_size", default=0) or settings.integer("vocab_size"),
        max_positions=positions,
        layers=(layer,) * min(number("num_hidden_layers", "num_layers", "n_layers", default=1), _MOST_LAYERS),
        final_norm=layer.norm,
    )


def float_weights(tensors: dict[str, StoredTensor]) -> tuple[Weights, dict[str, StoredTensor]]:
    """Only transformers can tell which tensors belong, when it loads them. Until then each counts as a weight."""
    floats = {name: one for name, one in tensors.items() if one.dtype in FLOAT_TYPES.values() and one.size > 1}
    return {
        name: WeightSpec(name, (one.size // one.columns, one.columns), packed_shape=one.shape)
        for name, one in floats.items()
    }, floats


def transformers_classes(settings: Settings, trusts_code: bool) -> tuple[Any, Any]:
    """The model's config, and its class. Transformers' own is preferred to the repository's."""
    _refuse_other_kinds(settings)
    kind = settings.word("model_type")
    if find_spec("transformers") is None:
        settings.refuse(
            "model_type",
            f"only {', '.join(FAMILIES)} are built in. Other decoders need the transformers extra: "
            "run `pip install '.[transformers]'` in Lightshard's folder",
        )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    built_in = _built_in_class(kind)
    classes = [str(name) for name in settings.items("architectures")]
    own = settings.section("auto_map").values
    # Repositories spell some names in other letter cases, and BLOOM's name the class without its tied head.
    spelled = {name.lower().replace("bloommodel", "bloomforcausallm") for name in classes}
    is_built_in = bool(built_in) and (not classes or built_in.lower() in spelled)
    if kind == "mpt":  # it is here for an option that our family lacks, and transformers' class would ignore that too
        is_built_in = False
        if "AutoModelForCausalLM" not in own:
            settings.refuse("auto_map", "only MPT's own code computes that option. Add it to the folder")
    if not is_built_in and "AutoModelForCausalLM" not in own:
        named = f"{classes[0]} is" if classes else "it is"
        settings.refuse(
            "model_type", f"{named} not a decoder that generates text, here or in the installed transformers"
        )
    if not is_built_in and not trusts_code:
        settings.refuse("auto_map", "this model needs its repository's code. If you trust it, pass --trust-remote-code")

    with explained(settings.origin):
        transformers, folder = import_module("transformers"), str(Path(settings.origin).parent)
        load_class = import_module("transformers.dynamic_module_utils").get_class_from_dynamic_module
        has_own_config = not is_built_in and "AutoConfig" in own
        config_class = load_class(own["AutoConfig"], folder) if has_own_config else transformers.CONFIG_MAPPING[kind]
        model_class = (
            getattr(transformers, built_in) if is_built_in else load_class(own["AutoModelForCausalLM"], folder)
        )
        return config_class.from_dict(deepcopy(dict(settings.values))), model_class


@contextmanager
def explained(origin: str) -> Iterator[None]:
    """Transformers, and a repository's code, raise errors of every type."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise LoadError(
            f"transformers cannot run {origin}: {type(error).__name__}: {cause} "
            "Check that the model loads in transformers alone, in the installed release."
        ) from None


def _built_in_class(model_type: str) -> str:
    """Importing transformers takes seconds, which a type that its tables never mention need not wait."""
    spec = find_spec("transformers")
    tables = list(Path(spec.origin).parent.glob("models/auto/*.py")) if spec and spec.origin else []
    if tables and not any(f'"{model_type}"' in path.read_text("utf-8") for path in tables):
        return ""
    return import_module("transformers.models.auto.modeling_auto").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "")


def _refuse_other_kinds(settings: Settings) -> None:
    name = (settings.items("architectures") or [settings.word("model_type")])[0]
    for key in filter(settings.has, _OTHER_SENSES):
        settings.refuse(key, f"{name} takes images or sound, and has no family here. Choose one that has")
    if settings.flag("is_encoder_decoder"):
        settings.refuse("is_encoder_decoder", f"{name} is an encoder-decoder model. Of those, choose T5 or mT5")


def _refuse_options(settings: Settings, kvargs: Kvargs) -> None:
    if settings.section("quantization_config").values:
        settings.refuse("quantization_config", "this architecture is served only from unquantised weights")
    given = {
        "--quantize or a weight --mode": kvargs.quantize or kvargs.scheme,
        "--lora-adapters": kvargs.lora_adapters,
        "--lora-adapter-dir": kvargs.lora_adapter_dir,
        "--rope-scaling or --rope-factor": kvargs.rope_scaling or kvargs.rope_factor,
        "weight_dict": kvargs.weight_dict,
        "more than one shard": kvargs.world_size > 1,
    }
    if option := next(filter(given.get, given), None):
        settings.refuse("model_type", f"it has no family here, so it cannot have {option}. Leave that out")


def _length_dependence(config: Any, positions: int) -> Rope | None:
    """The model applies RoPE itself. The prefix cache need only know past which length the angles change."""
    rope = getattr(config, "rope_parameters", None)
    kind = rope.get("rope_type") if isinstance(rope, dict) else None
    if not isinstance(rope, dict) or kind not in ("dynamic", "longrope"):
        return None
    original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
    return Rope(scaling="longrope", original_positions=original or positions)
