"""Writing GGUF files with the gguf package."""

import gguf
import numpy as np

from tests.backends.checkpoints.folders import FIXTURES

FIXTURE = FIXTURES / "gguf-llama3-tied" / "model-Q8_0.gguf"


def read_fixture():
    reader = gguf.GGUFReader(FIXTURE)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def write_gguf(path, metadata, tensors=None, **options):
    """`tensors` maps names to (array, type); a quantised array holds each row's bytes."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# Where a block's float16 factors lie, and a size for them that gives weights of about 0.1.
_FACTORS = {
    "Q2_K": (slice(80, 84), (0.007, 0.01)),
    "Q3_K": (slice(108, 110), (0.002,)),
    "IQ4_NL": (slice(0, 2), (0.001,)),
    "IQ4_XS": (slice(0, 2), (0.00007,)),
}


def random_blocks(shape, kind, seed=0):
    """Random codes and scales, for the types that the gguf package cannot quantise to."""
    generator, (place, sizes) = np.random.default_rng(seed), _FACTORS[kind]
    weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = generator.integers(0, 256, (*shape[:-1], shape[-1] // weights, length), np.uint8)
    blocks[..., place] = (generator.uniform(0.5, 1.5, (*blocks.shape[:-1], 1)) * sizes).astype("f2").view(np.uint8)
    return blocks.reshape(*shape[:-1], -1), gguf.GGMLQuantizationType[kind]
