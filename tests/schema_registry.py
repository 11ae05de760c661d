"""A small schema registry on loopback, and confluent-kafka's serializers for one event in each format."""

import json
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format, timestamp_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from harness import LOOPBACK

FORMATS = ("avro", "protobuf", "json-schema")
SALE_FIELDS = {"user": "customer.id", "item": "product", "timestamp": "at", "id": "number"}
SALE_TIME = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
CUSTOMER_PROTO = """
    name: "shop/customer.proto" package: "shop" syntax: "proto3"
    message_type { name: "Customer" field { name: "id" number: 1 type: TYPE_STRING } }
"""
SALE_PROTO = """
    name: "shop/sale.proto" package: "shop" syntax: "proto3"
    dependency: ["shop/customer.proto", "google/protobuf/timestamp.proto"]
    message_type { name: "Unused" }
    message_type { name: "Events" nested_type { name: "Sale"
        field { name: "customer" number: 1 type_name: ".shop.Customer" type: TYPE_MESSAGE }
        field { name: "product" number: 2 type: TYPE_INT64 }
        field { name: "at" number: 3 type_name: ".google.protobuf.Timestamp" type: TYPE_MESSAGE }
        field { name: "number" number: 4 type: TYPE_INT64 }
    } }
"""


class SourceRecord(NamedTuple):
    value: bytes | None
    key: bytes | None = None
    headers: list | tuple = ()
    timestamp: int = 0
    partition: int = 0
    offset: int = 0


class Registry(ThreadingHTTPServer):
    """The routes of Confluent's registry that serializers and deserializers use.

    Attributes:
        failure_statuses: The status to answer with, by the start of a path.
        authorization: If set, the Authorization header that each request needs.
        requested_paths: The path of each request so far.
    """

    def __init__(self, ssl_context=None):
        super().__init__((LOOPBACK, 0), _RegistryHandler)
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if ssl_context else 'http'}://{LOOPBACK}:{self.server_port}"
        self.entries = []
        self.failure_statuses = {}
        self.authorization = None
        self.requested_paths = []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception_info):
        self.shutdown()
        super().__exit__(*exception_info)

    def register_schema(self, subject, body):
        """Add the schema in the request `body` to `subject`, unless it is there. Return its entry."""
        versions = [entry for entry in self.entries if entry["subject"] == subject]
        for entry in versions:
            if entry["schema"] == body["schema"]:
                return entry
        ids = {"id": len(self.entries) + 1, "guid": str(uuid.uuid4())}
        self.entries.append(body | ids | {"subject": subject, "version": len(versions) + 1})
        return self.entries[-1]

    def create_client(self):
        return SchemaRegistryClient({"url": self.url})


class _RegistryHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject = unquote(urlsplit(self.path).path.split("/")[2])
        self._send_json(200, self.server.register_schema(subject, body))

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requested_paths.append(url.path)
        if self.server.authorization not in (None, self.headers["Authorization"]):
            return self._send_json(401, {"error_code": 401, "message": "Unauthorized"})
        for prefix, status in self.server.failure_statuses.items():
            if url.path.startswith(prefix):
                return self._send_json(status, {"error_code": status, "message": "Failure"})
        if url.path == "/schemas/types":
            return self._send_json(200, ["AVRO", "JSON", "PROTOBUF"])
        for entry in self.server.entries:
            version_path = f"/subjects/{entry['subject']}/versions/{entry['version']}"
            if unquote(url.path) in (
                f"/schemas/ids/{entry['id']}",
                f"/schemas/guids/{entry['guid']}",
                version_path,
            ):
                is_serialized = parse_qs(url.query).get("format") == ["serialized"]
                is_text = entry.get("schemaType") == "PROTOBUF" and not is_serialized
                return self._send_json(200, entry | {"schema": 'syntax = "proto3";'} if is_text else entry)
        return self._send_json(404, {"error_code": 40403, "message": "Schema not found"})

    def log_message(self, *_):
        pass

    def _send_json(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def build_serializer_config(*, id_in_header=False):
    config = {"subject.name.strategy.type": "TOPIC"}
    return config | {"schema.id.serializer": header_schema_id_serializer} if id_in_header else config


def serialize_value(serializer, value, subject):
    """Return the SourceRecord that `serializer` makes of `value`, with a schema under `subject`."""
    context = SerializationContext(subject, MessageField.VALUE, [])
    return SourceRecord(serializer(value, context), headers=context.headers)


def serialize_avro(registry, schema, value, *, id_in_header=False):
    """Return `value` as a SourceRecord, with the Avro `schema` under a new subject."""
    with registry.create_client() as client:
        config = build_serializer_config(id_in_header=id_in_header)
        return serialize_value(
            AvroSerializer(client, json.dumps(schema), conf=config), value, uuid.uuid4().hex
        )


def serialize_sale(registry, source_format, user, *, id_in_header=False):
    """Return a sale of the item 5 to `user`, for SALE_FIELDS. Its new schema refers to another."""
    build_serializer = {
        "avro": _build_avro_sale,
        "protobuf": _build_protobuf_sale,
        "json-schema": _build_json_sale,
    }[source_format]
    with registry.create_client() as client:
        serializer, sale = build_serializer(client, build_serializer_config(id_in_header=id_in_header), user)
        return serialize_value(serializer, sale, uuid.uuid4().hex)


def _build_avro_sale(client, config, user):
    customer = {"type": "record", "name": "shop.Customer", "fields": [{"name": "id", "type": "string"}]}
    client.register_schema("avro/customer", Schema(json.dumps(customer), "AVRO"))
    fields = [
        {"name": "customer", "type": "shop.Customer"},
        {"name": "product", "type": "long"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    ]
    definition = json.dumps({"type": "record", "name": "shop.Sale", "fields": fields})
    schema = Schema(definition, "AVRO", [SchemaReference("shop.Customer", "avro/customer", 1)])
    return AvroSerializer(client, schema, conf=config), {
        "customer": {"id": user},
        "product": 5,
        "at": SALE_TIME,
    }


def _build_protobuf_sale(client, config, user):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in (CUSTOMER_PROTO, SALE_PROTO):
        pool.Add(text_format.Parse(text, FileDescriptorProto()))
    sale_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Events.Sale"))
    sale = sale_class(customer={"id": user}, product=5, at={"seconds": int(SALE_TIME.timestamp())})
    return ProtobufSerializer(sale_class, client, config), sale


def _build_json_sale(client, config, user):
    client.register_schema("json-customer", Schema(json.dumps({"type": "object"}), "JSON"))
    definition = json.dumps({"title": "Sale", "properties": {"customer": {"$ref": "customer.json"}}})
    schema = Schema(definition, "JSON", [SchemaReference("customer.json", "json-customer", 1)])
    sale = {"customer": {"id": user}, "product": 5, "at": SALE_TIME.isoformat()}
    return JSONSerializer(schema, client, conf=config), sale
