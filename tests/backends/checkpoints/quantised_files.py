"""Random quantised checkpoints, laid out as AutoGPTQ, AutoAWQ, compressed-tensors and bitsandbytes do it."""

import json
from dataclasses import dataclass
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from tests.backends.checkpoints.folders import FIXTURES, edit_json

LIBRARY_MATRICES = FIXTURES / "library-matrices.safetensors"


@cache
def library_matrices():
    return load_file(LIBRARY_MATRICES)


def pack_rows(codes, bits, places=None):
    """Each row's unsigned codes in int32 words, lowest bits first unless `places` lists which goes where."""
    per_word = 32 // bits
    runs = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % per_word)).unflatten(1, (-1, per_word))
    return (runs[..., places or slice(None)] << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


@dataclass(frozen=True)
class Form:
    method: str
    bits: int = 4
    group: int = -1  # -1 is a whole row, and 0 the whole matrix
    symmetric: bool = False
    act_order: bool = False
    height: int = 1  # rows that share a scale
    layout: str = ""
    scale_dtype: torch.dtype = torch.float16
    by_gptqmodel: bool = False

    def draw(self, rows, columns):
        """Codes, scales, zero points and each column's group, and the float32 matrix that they stand for."""
        size, height = self.group if self.group > 0 else columns, self.height if self.group else rows
        groups, bands = torch.arange(columns) // size, torch.arange(rows) // height
        groups = groups[torch.randperm(columns)] if self.act_order else groups
        shape, top = (-(-rows // height), -(-columns // size)), 1 << self.bits
        zeros = torch.full(shape, top // 2) if self.symmetric else torch.randint(top, shape)
        if self.layout == "float-quantized":
            codes = (torch.randn(rows, columns) * 10 ** (4.3 * torch.rand(rows, columns) - 2.3)).to(torch.float8_e4m3fn)
            steps = codes.float().nan_to_num()
            codes = steps.to(codes.dtype)
        else:
            codes = torch.randint(top, (rows, columns))
            steps = (codes - zeros[bands][:, groups]).float()
        scales = ((0.5 + torch.rand(shape)) * 0.1 / steps.std()).to(self.scale_dtype)
        return codes, scales, zeros, groups, steps * scales.float()[bands][:, groups]

    def store(self, codes, scales, zeros, groups):
        bits, middle = self.bits, 1 << (self.bits - 1)
        if self.method == "gptq":
            stored_zeros = zeros if self.layout == "gptq_v2" else (zeros - 1) % (1 << bits)
            words = {"qweight": pack_rows(codes, bits).T, "qzeros": pack_rows(stored_zeros.T, bits)}
            if self.by_gptqmodel:
                words["qzeros"] = pack_rows(zeros.T, bits) - 0x11111111
            return words | {"scales": scales.T, "g_idx": groups.int(), "bias": torch.zeros(len(codes)).half()}
        if self.method == "awq":
            qweight, qzeros = (pack_rows(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
            return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
        if self.method == "fp8":
            return {"weight": codes, "weight_scale_inv": scales}
        parts = {"weight_scale": scales if self.group else scales.view(1), "input_scale": torch.ones(1)}
        if self.layout == "pack-quantized":
            parts |= {"weight_packed": pack_rows(codes, bits), "weight_shape": torch.tensor(codes.shape)}
            stored_zeros = pack_rows(zeros.T, bits).T
        else:
            parts["weight"] = codes if codes.is_floating_point() else (codes - middle).to(torch.int8)
            stored_zeros = (zeros - middle).to(torch.int8).view(parts["weight_scale"].shape)
        parts |= {} if self.symmetric else {"weight_zero_point": stored_zeros}
        return parts | ({"weight_g_idx": groups.int()} if self.act_order else {})

    def settings(self):
        if self.method == "fp8":
            return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [self.height, self.group]}
        common = {"quant_method": self.method, "bits": self.bits, "group_size": self.group}
        if self.method == "gptq":
            layout = self.layout or "gptq"
            common |= {"meta": {"quantizer": ["gptqmodel:4.0.0"]}} if self.by_gptqmodel else {}
            return common | {"sym": self.symmetric, "desc_act": self.act_order, "checkpoint_format": layout}
        if self.method == "awq":
            return common | {"version": "GEMM", "zero_point": True}
        strategy = "block" if self.height > 1 else {0: "tensor", -1: "channel"}.get(self.group, "group")
        weights = {
            "type": "float" if self.layout == "float-quantized" else "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "strategy": strategy,
            "group_size": self.group if strategy == "group" else None,
            "block_structure": [self.height, self.group] if strategy == "block" else None,
            "actorder": "group" if self.act_order else None,
        }
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": self.method, "format": self.layout, "config_groups": groups}


@dataclass(frozen=True)
class FourBits:
    """Its tables of values are those that bitsandbytes saved beside a matrix."""

    kind: str
    nested: bool = False
    storage: torch.dtype = torch.uint8

    def draw(self, rows, columns):
        saved, count, blocks = library_matrices(), rows * columns, -(-rows * columns // 64)
        codes, scales = torch.randint(16, (count,)), 0.1 + 0.2 * torch.rand(blocks)
        state = {"quant_type": self.kind, "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]}
        parts = {"absmax": scales, "quant_map": saved[f"{self.kind}.weight.quant_map"]}
        if self.nested:
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.2}
            parts["absmax"] = torch.randint(256, (blocks,), dtype=torch.uint8)
            parts["nested_quant_map"] = table = saved["nf4-nested.weight.nested_quant_map"]
            parts["nested_absmax"] = outer = 0.1 * torch.rand(-(-blocks // 256))
            scales = table[parts["absmax"].long()] * outer.repeat_interleave(256)[:blocks] + 0.2
        parts[f"quant_state.bitsandbytes__{self.kind}"] = torch.tensor(list(json.dumps(state).encode())).byte()
        values = parts["quant_map"][codes] * scales.repeat_interleave(64)[:count]
        return codes, parts, values.view(rows, columns)

    def store(self, codes, parts):
        packed = (codes[::2] << 4 | codes[1::2]).byte().view(self.storage)[:, None]
        return {"weight": packed} | {f"weight.{name}": part.clone() for name, part in parts.items()}

    def settings(self):
        own = {"bnb_4bit_quant_type": self.kind, "bnb_4bit_use_double_quant": self.nested}
        return {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False, **own}


class LlmInt8:
    def draw(self, rows, columns):
        codes, steps = torch.randint(-127, 128, (rows, columns)).to(torch.int8), torch.randint(5, 16, (rows,)) / 8192
        return codes, 127 * steps, codes * steps[:, None]

    def store(self, codes, peaks):
        return {"weight": codes, "SCB": peaks, "weight_format": torch.tensor(0, dtype=torch.uint8)}

    def settings(self):
        return {"load_in_8bit": True, "llm_int8_threshold": 6.0}  # as transformers 4.28 wrote them


def compressed(layout, bits, group, **more):
    return Form("compressed-tensors", bits, group, layout=f"{layout}-quantized", **more)


FORMS = {
    "gptq by gptqmodel": Form("gptq", 4, 32, by_gptqmodel=True),
    "gptq": Form("gptq", 4, 128, symmetric=True),
    "gptq act-order": Form("gptq", 4, 64, act_order=True),
    "gptq 8 bits": Form("gptq", 8, 32, act_order=True),
    "gptq v2 by row": Form("gptq", 4, -1, layout="gptq_v2"),
    "gptq groups of 16": Form("gptq", 4, 16),
    "awq": Form("awq", 4, 32),
    "packed int4": compressed("pack", 4, 32, symmetric=True, scale_dtype=torch.bfloat16),
    "packed int4 act-order": compressed("pack", 4, 64, act_order=True),
    "packed int8": compressed("pack", 8, 128),
    "int8 by row": compressed("int", 8, -1, symmetric=True, scale_dtype=torch.float32),
    "int8 by matrix": compressed("int", 8, 0),
    "fp8 by matrix": compressed("float", 8, 0, symmetric=True, scale_dtype=torch.float32),
    "fp8 by row": compressed("float", 8, -1, symmetric=True, scale_dtype=torch.bfloat16),
    "fp8 blocks": compressed("float", 8, 32, symmetric=True, height=48),
    "fp8 of Qwen": Form("fp8", 8, 128, height=128, layout="float-quantized", scale_dtype=torch.float32),
    "nf4 nested": FourBits("nf4", nested=True),
    "fp4 viewed as floats": FourBits("fp4", storage=torch.bfloat16),
    "llm.int8": LlmInt8(),
}


def quantise_folder(folder, form, chosen=lambda name: ".layers." in name and "gate." not in name):
    """Replace the chosen matrices by random ones in that form. Gives all the tensors as they then stand for floats."""
    torch.manual_seed(1)
    files = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    floats, stored = {}, {}
    for path in files:
        floats |= load_file(path) if path.suffix == ".safetensors" else torch.load(path)
    for name, tensor in floats.items():
        if tensor.ndim == 2 and chosen(name):
            *fields, floats[name] = form.draw(*tensor.shape)
            parts = {name.removesuffix("weight") + part: value for part, value in form.store(*fields).items()}
            stored = parts | stored
        else:
            stored[name] = tensor
    for path in [*files, *folder.glob("*.index.json")]:
        path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=form.settings())
    return floats
