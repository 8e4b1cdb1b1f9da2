"""Every message, field, enum and method of the three gRPC protocols."""

import importlib

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

VERSIONS = ("v1", "v2", "v3")


def modules(version):
    return [importlib.import_module(f"tgi_proto.{version}.generate_{kind}") for kind in ("pb2", "pb2_grpc")]


def facts(tree):
    for version in VERSIONS:
        messages, stubs = modules(version)
        file = FileDescriptorProto.FromString(messages.DESCRIPTOR.serialized_pb)
        found = [f"package {file.package}", *declarations(file.message_type, file.enum_type)]
        for service in file.service:
            for method in service.method:
                request = "stream " * method.client_streaming + method.input_type
                response = "stream " * method.server_streaming + method.output_type
                found.append(f"rpc {service.name}.{method.name}({request}) returns ({response})")
        found += [f"generate_pb2_grpc.{name}" for name in dir(stubs) if "Service" in name]
        yield from (f"{version} {fact.replace(f'.{file.package}.', '')}" for fact in found)


def declarations(messages, enums, scope=""):
    for enum in enums:
        yield from (f"enum {scope}{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = scope + message.name
        yield f"message {name}"
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"message {name}.{field.name} = {field.number}: {kind}"
        yield from declarations(message.nested_type, message.enum_type, f"{name}.")
