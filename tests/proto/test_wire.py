"""Our schemas against the record of what each TGI release puts on the wire."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from tgi_proto.v1 import generate_pb2 as v1
from tgi_proto.v2 import generate_pb2 as v2
from tgi_proto.v3 import generate_pb2 as v3

ROOT = Path(__file__).parents[2]
DIALECTS = json.loads((ROOT / "tests/fixtures/wire.json").read_text())["dialects"]
NEWEST = {dialect["package"]: dialect for dialect in DIALECTS}
SCHEMAS = {
    stub.DESCRIPTOR.package: FileDescriptorProto.FromString(stub.DESCRIPTOR.serialized_pb) for stub in (v1, v2, v3)
}
FIRST_OWN_NUMBER = 1000


def short(type_name):
    return type_name.rpartition(".")[2]


def describe(message, field):
    kind = short(field.type_name) or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.proto3_optional:
        label = "optional"
    elif field.HasField("oneof_index"):
        label = f"oneof:{message.oneof_decl[field.oneof_index].name}"
    else:
        label = "repeated" if field.label == Field.LABEL_REPEATED else "single"
    return [field.number, field.name, kind, label]


def messages(schema):
    return {message.name: [describe(message, field) for field in message.field] for message in schema.message_type}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: f"{dialect['tags'][0]}-{dialect['package']}")
def test_every_release_is_understood(dialect):
    schema = SCHEMAS[dialect["package"]]
    (service,) = schema.service
    methods = {method.name: [short(method.input_type), short(method.output_type)] for method in service.method}
    assert service.name == "TextGenerationService"
    assert {name: methods[name] for name in dialect["methods"]} == dialect["methods"]

    ours = messages(schema)
    for name, fields in dialect["messages"].items():
        by_number = {number: (kind, label == "repeated") for number, _, kind, label in ours[name]}
        for number, field, kind, label in fields:
            assert by_number[number] == (kind, label == "repeated"), f"{name}.{field}"

    enums = {enum.name: {value.name: value.number for value in enum.value} for enum in schema.enum_type}
    for name, values in dialect["enums"].items():
        assert values.items() <= enums[name].items()


@pytest.mark.parametrize("package", SCHEMAS)
def test_numbers_below_ours_are_exactly_the_newest_release(package):
    ours = messages(SCHEMAS[package])
    for name, fields in NEWEST[package]["messages"].items():
        assert [field for field in ours[name] if field[0] < FIRST_OWN_NUMBER] == fields


def test_stubs_were_generated_from_the_proto_files(tmp_path):
    files = sorted((ROOT / "proto").rglob("*.proto"))
    command = ["-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", f"--descriptor_set_out={tmp_path / 'set'}", *files]
    subprocess.run([sys.executable, *command], check=True)
    compiled = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    assert {schema.package for schema in compiled} == set(SCHEMAS)
    for schema in compiled:
        committed = SCHEMAS[schema.package]
        assert messages(schema) == messages(committed)
        assert (schema.service, schema.enum_type) == (committed.service, committed.enum_type)
