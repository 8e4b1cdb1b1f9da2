"""Writes the fixture of matrices that each format's own library packed. No test imports this.

Run it with `python -m`, and with bitsandbytes, auto-gptq, autoawq and nvidia-modelopt on `PYTHONPATH`.
"""

import json
import sys
from importlib.util import find_spec, module_from_spec

import torch
from safetensors.torch import save_file

from tests.backends.checkpoints.quantised_files import LIBRARY_MATRICES

KEPT_ROWS = 8


def by_bitsandbytes(kind, rows, columns, **options):
    from bitsandbytes import functional, nn

    layer = nn.Linear4bit(columns, rows, bias=False, quant_type=kind)
    layer.weight = nn.Params4bit(torch.randn(rows, columns), False, quant_type=kind, module=layer, **options)
    weight = layer.to("cpu").weight
    return layer.state_dict(), functional.dequantize_4bit(weight.data, weight.quant_state), {}


def by_llm_int8():
    from bitsandbytes import functional, nn

    layer = nn.Linear8bitLt(40, 8, bias=False, has_fp16_weights=False).to("cpu")
    return layer.state_dict(), functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB), {}


def on_a_grid(bits, groups):
    """A layer of 32 outputs whose weights are exact in float16, with its scales and zero points."""
    layer, shape = torch.nn.Linear(len(groups), 32, bias=False).half(), (32, int(groups.max()) + 1)
    scales, zeros = (torch.randint(1, 8, shape) / 512).half(), torch.randint(1, 1 << bits, shape).half()
    layer.weight.data = (torch.randint(1 << bits, layer.weight.shape) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def by_autogptq(bits):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    groups, packed = (torch.arange(64) // 32)[torch.randperm(64)], QuantLinear(bits, 32, 64, 32, False)
    packed.pack(*on_a_grid(bits, groups), groups.int())
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True}
    return packed.state_dict(), packed(torch.eye(64).half()).T, settings


def by_autoawq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = on_a_grid(4, torch.arange(64) // 32)
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T, settings


def by_modelopt(algorithm, rows, columns, scale_shape, **options):
    from modelopt.torch.quantization.qtensor.fp8_tensor import FP8QTensor

    weight = torch.randn(rows, columns)
    packed, scales = FP8QTensor.quantize(weight, **options)
    values = packed.dequantize(scale=scales, block_sizes=options.get("block_sizes"))
    parts = {"weight": packed._quantized_data, "weight_scale": scales.view(scale_shape), "input_scale": torch.ones(())}
    return parts, values, {"quant_method": "modelopt", "quant_algo": algorithm}


def main():
    # These packages' own `__init__` import much that needs an older transformers or torch.
    quantization = "modelopt.torch.quantization"
    for package in ("auto_gptq", "awq", "modelopt.torch", quantization, f"{quantization}.qtensor"):
        sys.modules[package] = module_from_spec(find_spec(package))
    torch.manual_seed(0)
    cases = {
        "nf4": by_bitsandbytes("nf4", 8, 64, compress_statistics=False, quant_storage=torch.bfloat16),
        "nf4-nested": by_bitsandbytes("nf4", 260, 64, compress_statistics=True),
        "fp4": by_bitsandbytes("fp4", 8, 64, compress_statistics=False, blocksize=128),
        "fp4-nested": by_bitsandbytes("fp4", 9, 35, compress_statistics=True),
        "llm-int8": by_llm_int8(),
        "gptq-4": by_autogptq(4),
        "gptq-8": by_autogptq(8),
        "awq": by_autoawq(),
        "modelopt": by_modelopt("FP8", 8, 32, ()),
        "modelopt-rows": by_modelopt("FP8_PER_CHANNEL_PER_TOKEN", 8, 32, (8,), axis=0),
        "modelopt-blocks": by_modelopt("FP8_PB_WO", 132, 32, (2, 1, 1, 1), block_sizes={-1: 128, -2: 128}),
    }
    tensors, notes = {}, {}
    for name, (parts, values, settings) in cases.items():
        parts = {**parts, "expected": values[-KEPT_ROWS:]}
        tensors |= {f"{name}.{part}": tensor.detach().contiguous().clone() for part, tensor in parts.items()}
        notes[name] = json.dumps({"shape": values.shape, "settings": settings})
    save_file(tensors, LIBRARY_MATRICES, notes)


if __name__ == "__main__":
    main()
