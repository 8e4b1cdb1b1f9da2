"""Writing GGUF files with the gguf package."""

import gguf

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
