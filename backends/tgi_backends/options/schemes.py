"""What each name of `--quantize`, and each of LightLLM's weight modes, gives here."""

import re
from collections.abc import Sequence
from typing import Literal

from tgi_backends.common.errors import LoadError
from tgi_backends.options.kinds import WORD, choice

Scheme = Literal["int8", "int4", "fp8"]

AT_LOAD: dict[str, Scheme] = {
    "eetq": "int8",
    "bitsandbytes": "int8",
    "bitsandbytes-nf4": "int4",
    "bitsandbytes-fp4": "int4",
    "fp8": "fp8",
}
STORED = ("gptq", "marlin", "awq", "compressed-tensors")
WEIGHT_MODES: dict[str, Scheme] = {
    "triton_int8weight": "int8",
    "ppl_int8_activation_weight": "int8",
    "triton_int4weight": "int4",
    "lmdeploy_int4weight": "int4",
    "ppl_int4weight": "int4",
}
GROUP_MODE = re.compile(r"g[1-9]\d{0,5}")
DESCRIPTIONS: dict[Scheme, str] = {
    "int8": "8-bit integers with a scale for every 32 (GGUF's Q8_0)",
    "int4": "4-bit integers with a scale and a minimum for every 32, whatever group size is named (GGUF's Q4_K), and "
    "as in Q4_K_M more bits for the head, some value and down matrices, and rows that do not fill blocks of 256",
    "fp8": "8-bit floats (E4M3) with a scale for every 128, and an int8 embedding and head",
}
ALTERNATIVES = (
    "serve a GPTQ, AWQ, FP8, bitsandbytes, compressed-tensors or GGUF version of the model, or its 16-bit weights "
    f"with --quantize {', '.join(AT_LOAD)}"
)


def _read_quantize(value: object) -> str:
    if WORD.read(value) == "exl2":
        raise LoadError(f"--quantize exl2: EXL2 files are not supported. Instead, {ALTERNATIVES}.")
    return str(_NAMES.read(value))


_NAMES = choice(*AT_LOAD, *STORED)
QUANTIZE = _NAMES._replace(read=_read_quantize)


def check_scheme(quantize: str | None, modes: Sequence[str]) -> None:
    """`--quantize` and `--mode` must ask for the same weights."""
    asked = {f"--mode {mode}": WEIGHT_MODES[mode] for mode in modes if mode in WEIGHT_MODES}
    kinds = set(asked.values())
    if len(kinds) > 1:
        raise LoadError(f"{' and '.join(asked)} ask for different weights. Leave out all but one.")
    if kinds and quantize and {AT_LOAD.get(quantize)} != kinds:
        raise LoadError(f"--quantize {quantize} and {next(iter(asked))} ask for different weights. Leave out one.")
    size = next(filter(GROUP_MODE.fullmatch, modes), None)
    if size and not kinds and not quantize:
        raise LoadError(f"--mode {size} is a group size for quantised weights. Add triton_int4weight, or leave it out.")


def chosen_scheme(quantize: str | None, modes: Sequence[str]) -> Scheme | None:
    return next((WEIGHT_MODES[mode] for mode in modes if mode in WEIGHT_MODES), AT_LOAD.get(quantize or ""))
