"""Decoding Protobuf with message classes that are built from the registry's descriptors."""

import base64
import io
from datetime import date
from decimal import Decimal
from typing import Any

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto

ROOT_FILE_NAME = "hybridrec/root.proto"
WRAPPERS_FILE_NAME = "google/protobuf/wrappers.proto"
JSON_MAPPED_TYPES = {f"google.protobuf.{name}" for name in ("Timestamp", "Struct", "Value", "ListValue")}


class ProtobufDecoder:
    """Decodes the framed payloads of every message type in one schema."""

    def __init__(self, schema: Schema, client: SchemaRegistryClient) -> None:
        """Build the descriptors of `schema`, in the `serialized` format. `client` fetches its imports."""
        self._pool = descriptor_pool.DescriptorPool()
        self._file_names: set[str] = set()
        self._add_registry_file(ROOT_FILE_NAME, schema, client)
        self._deserializers: dict[tuple[int, ...], ProtobufDeserializer] = {}

    def decode_payload(self, framed: bytes) -> Any:
        """Return the message in `framed` as JSON types, with the field names of the .proto file."""
        schema_id = SchemaId("PROTOBUF")
        schema_id.from_bytes(io.BytesIO(framed))
        message_indexes = tuple(schema_id.message_indexes or ())
        if message_indexes not in self._deserializers:
            self._deserializers[message_indexes] = ProtobufDeserializer(self._build_class(message_indexes))
        return _convert_message(self._deserializers[message_indexes](framed))

    def _build_class(self, message_indexes: tuple[int, ...]) -> Any:
        """Return the class of the message type at `message_indexes`: one index for each level of nesting."""
        file = FileDescriptorProto.FromString(self._pool.FindFileByName(ROOT_FILE_NAME).serialized_pb)
        names = [file.package] if file.package else []
        message_types = file.message_type
        for index in message_indexes:
            if not 0 <= index < len(message_types):
                raise ValueError(f"the schema has no message type at the index {index}")
            names.append(message_types[index].name)
            message_types = message_types[index].nested_type
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(".".join(names)))

    def _add_registry_file(self, name: str, schema: Schema, client: SchemaRegistryClient) -> None:
        """Add `schema` to the pool as the file `name`, after the files that it imports."""
        self._file_names.add(name)
        file = FileDescriptorProto.FromString(base64.b64decode(schema.schema_str or "", validate=True))
        file.name = name
        references = {reference.name: reference for reference in schema.references or ()}
        for imported_name in file.dependency:
            if imported_name in self._file_names:
                continue
            reference = references.get(imported_name)
            if reference and reference.subject and reference.version:
                registered = client.get_version(reference.subject, reference.version, True, "serialized")
                self._add_registry_file(imported_name, registered.schema, client)
            else:  # confluent-kafka has imported Google's and Confluent's well-known types
                self._add_builtin_file(descriptor_pool.Default().FindFileByName(imported_name))
        self._pool.Add(file)

    def _add_builtin_file(self, file: FileDescriptor) -> None:
        if file.name not in self._file_names:
            self._file_names.add(file.name)
            for dependency in file.dependencies:
                self._add_builtin_file(dependency)
            self._pool.AddSerializedFile(file.serialized_pb)


def _convert_message(message: Any) -> Any:
    """Return `message` as JSON types. An unset field is None if it has presence, and else its default.

    Unlike Protobuf's JSON mapping, this keeps 64-bit integers as numbers, and accepts an unknown `Any`.
    """
    descriptor = message.DESCRIPTOR
    if descriptor.full_name in JSON_MAPPED_TYPES:
        return json_format.MessageToDict(message)
    if descriptor.full_name == "google.type.Date" and message.year and message.month and message.day:
        return date(message.year, message.month, message.day).isoformat()
    if descriptor.full_name == "confluent.type.Decimal":
        return str(Decimal(f"{int.from_bytes(message.value, signed=True)}e{-message.scale}"))
    fields = {field.name: _convert_field(message, field) for field in descriptor.fields}
    return fields["value"] if descriptor.file.name == WRAPPERS_FILE_NAME else fields


def _convert_field(message: Any, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    value = getattr(message, field.name)
    if not field.is_repeated:
        return _convert_value(value, field)
    if field.message_type and field.message_type.GetOptions().map_entry:
        value_field = field.message_type.fields_by_name["value"]
        return {str(key): _convert_value(element, value_field) for key, element in value.items()}
    return [_convert_value(element, field) for element in value]


def _convert_value(value: Any, field: Any) -> Any:
    if field.message_type:
        return _convert_message(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return base64.b64encode(value).decode() if field.type == FieldDescriptor.TYPE_BYTES else value
