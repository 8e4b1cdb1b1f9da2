"""A damaged model is either loaded or refused with a LoadError."""

import json
import re
import struct
import zipfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import gguf
import safetensors
import torch  # noqa: F401 (or the first .bin file would seem to take all of its time and memory)

import tgi_backends.architectures
import tgi_backends.text
from tests.backends.checkpoints.folders import FIXTURES, kvargs
from tests.backends.checkpoints.gguf_files import FIXTURE, read_fixture
from tests.fuzz.damage import damaged_bytes, damaged_value
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.checkpoints.sources.folder import read_folder
from tgi_backends.checkpoints.sources.stored import BLOCKS
from tgi_backends.common.errors import LoadError
from tgi_backends.planning.check import check_model
from tgi_backends.planning.shares import share_of
from tgi_backends.text.chat import TemplateError, load_chat
from tgi_backends.text.tokenizer import load_tokenizer

SAMPLE = "The ferry 12 <s>é😀\n"
QUANTISATIONS = [
    {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}},
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
    {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8, "type": "int"}}}},
]


@cache
def words_of(*paths):
    """The short strings in source files, which are the keys and values that they look for."""
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return sorted({word for file in files for word in re.findall(r'"([\w.-]{2,40})"', file.read_text())})


def words(package):
    return words_of(Path(package.__file__).parent)


@contextmanager
def model_with(folder, fixture, name, content):
    """A fixture's files as links, but for one."""
    for path in (FIXTURES / fixture).iterdir():
        if path.name != name:
            (folder / path.name).symlink_to(path)
    (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    try:
        with suppress(LoadError):
            yield
    finally:
        for path in folder.iterdir():
            path.unlink()


def damaged_json(dice, path, vocabulary, **more):
    value = (json.loads(path.read_text()) if path.exists() else {}) | more
    if dice.below(8) == 7:
        return damaged_bytes(dice, json.dumps(value).encode())
    return damaged_value(dice, value, vocabulary)


def read_weights(folder):
    report = check_model(kvargs(folder, device="cpu"))
    assert report.to_text() and json.loads(report.to_json())
    if not report.problems:
        checkpoint = open_checkpoint(kvargs(folder))
        for role in checkpoint.weights:
            part = checkpoint.slice(role, share_of(checkpoint, 0, 1))
            part.read(part.rows - 1, part.rows)


def read_text(folder):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.encode(SAMPLE)
    assert [span[0] for span in tokenizer.encode_with_offsets(SAMPLE)] == ids
    tokenizer.decode([*ids, *tokenizer.eos_ids, tokenizer.vocab_size - 1])
    with suppress(TemplateError):
        assert isinstance(load_chat(folder, tokenizer).render([{"role": "user", "content": SAMPLE}]).ids, list)


def safetensors_file(dice, folder):
    data = (FIXTURES / "mistral-embedding/model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    if dice.below(2):
        data = damaged_bytes(dice, data, [range(8), range(end)])
    else:
        header = json.dumps(damaged_value(dice, json.loads(data[8:end]), [*BLOCKS, "I32", "F64"])).encode()
        data = len(header).to_bytes(8, "little") + header + data[end:]
    try:
        expected = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError:
        expected = {}
    with model_with(folder, "mistral-embedding", "model.safetensors", data):
        for name, tensor in read_folder(folder).items():
            if name in expected and tensor.dtype in BLOCKS and tensor.size:
                assert tensor.read(0, tensor.size // tensor.columns).tobytes() == expected[name]["data"]
        read_weights(folder)


def torch_file(dice, folder):
    path = FIXTURES / "baichuan-7b/pytorch_model.bin"
    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        spans = [range(archive.infolist()[1].header_offset), range(archive.start_dir, len(data))]
    with model_with(folder, "baichuan-7b", path.name, damaged_bytes(dice, data, spans)):
        read_weights(folder)


def index_file(dice, folder):
    path = FIXTURES / "baichuan-13b/pytorch_model.bin.index.json"
    names = ["config.json", "./pytorch_model-00001-of-00003.bin", "config.json/a.bin", "a.safetensors", path.name]
    with model_with(folder, "baichuan-13b", path.name, damaged_json(dice, path, names)):
        read_weights(folder)


def config_file(dice, folder):
    fixture = dice.pick(["llama3-tied", "qwen2-moe", "beacon-llama", "mistral-embedding", "baichuan-7b"])
    more = {"quantization_config": dice.pick(QUANTISATIONS)} if dice.below(3) == 0 else {}
    content = damaged_json(dice, FIXTURES / fixture / "config.json", words(tgi_backends.architectures), **more)
    with model_with(folder, fixture, "config.json", content):
        read_weights(folder)


def tokenizer_files(dice, folder):
    fixture = dice.pick(["llama3-tied", "qwen2-moe", "beacon-llama", "baichuan2-13b"])
    own = "tokenizer.model" if "baichuan" in fixture else "tokenizer.json"
    others = ["generation_config.json", "config.json", "special_tokens_map.json", "added_tokens.json"]
    path = FIXTURES / fixture / dice.pick([own, own, *["tokenizer_config.json"] * 3, *others])
    if path.suffix == ".model":
        content = damaged_bytes(dice, path.read_bytes())
    else:
        content = damaged_json(dice, path, words(tgi_backends.text))
    with model_with(folder, fixture, path.name, content):
        read_text(folder)


def chat_template(dice, folder):
    pieces = ["{{", "}}", "{%", "%}", " for m in messages ", " endfor ", " if ", " endif ", " set x = ", " break "]
    pieces += [
        " generation ",
        " endgeneration ",
        "{% break %}",
        "messages",
        "|",
        "tojson",
        "(",
        ")",
        "[",
        "]",
        "1",
        "'",
    ]
    pieces += ["{% if x %}" * 120, "{% endif %}" * 120, "{{" + "(" * 900, "9" * 5000, "{{ '\\ud800' }}", "\0", "\\"]
    with model_with(folder, "llama3-tied", "chat_template.jinja", dice.text(pieces, 8).encode()):
        read_text(folder)


@cache
def gguf_parts():
    """The metadata, the table of tensors, and their data."""
    reader, data = gguf.GGUFReader(FIXTURE), FIXTURE.read_bytes()
    last = reader.tensors[-1].field
    table = data[reader.tensors[0].field.offset : last.offset + sum(part.nbytes for part in last.parts)]
    return read_fixture()[0], len(reader.tensors), table, data[reader.data_offset :]


def gguf_value(value):
    """Its type and its bytes. A list takes the type of its last item, and what has no type becomes text."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        kind = items[-1][0] if items else 8
        items = [data for each, data in items if each == kind]
        return 9, struct.pack("<IQ", kind, len(items)) + b"".join(items)
    for kind, layout, fits in ((7, "<?", bool), (11, "<q", int), (10, "<Q", int), (12, "<d", float)):
        with suppress(struct.error):
            if isinstance(value, fits):
                return kind, struct.pack(layout, value)
    text = str(value).encode(errors="surrogatepass")
    return 8, struct.pack("<Q", len(text)) + text


def gguf_file(dice, folder):
    metadata, count, table, weights = gguf_parts()
    if in_bytes := dice.below(2) == 0:
        entries = metadata
    else:
        keys = [prefix + word for prefix in ("llama.", "tokenizer.ggml.") for word in gguf_words()]
        entries = damaged_value(dice, metadata, [*keys, "llama", "general.alignment", "split.no", "split.count"])
    entries = entries if isinstance(entries, dict) else {}
    head = b"GGUF" + struct.pack("<IQQ", 3, count, len(entries))
    for key, value in entries.items():
        kind, data = gguf_value(value)
        head += gguf_value(key)[1] + struct.pack("<I", kind) + data
    spans = [range(1200), range(len(head)), range(len(head), len(head) + len(table))]
    data = (head := head + table) + bytes(-len(head) % 32) + weights
    with model_with(folder, FIXTURE.parent.name, FIXTURE.name, damaged_bytes(dice, data, spans) if in_bytes else data):
        read_weights(folder)
        read_text(folder)


def gguf_words():
    source = Path(tgi_backends.text.__file__).parents[1]
    return words_of(source / "text/gguf_vocabulary.py", *sorted(source.glob("checkpoints/gguf_*.py")))


TARGETS = [safetensors_file, torch_file, index_file, gguf_file, config_file, tokenizer_files, chat_template]
