"""Three requests of Kafka's protocol that aiokafka lacks, each in its version 0.

They are sent on aiokafka's connections, so that TLS, SASL and failover are configured once.
"""

# mypy: allow-subclassing-any

from typing import Any

from aiokafka import errors
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
)

_STRING = String("utf-8")
_COMPACT_STRING = CompactString("utf-8")


class _SingleVersionRequest:
    """Lets a connection send a `RequestStruct` as it is, without negotiating a version."""

    API_KEY: int

    def prepare(self, versions: dict[int, tuple[int, int]]) -> Any:
        if self.API_KEY not in versions or versions[self.API_KEY][0] > 0:
            raise errors.UnsupportedVersionError(type(self).__name__)
        return self


class IncrementalAlterConfigsResponse(Response):
    API_KEY = 44
    API_VERSION = 0
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        (
            "responses",
            Array(
                ("error_code", Int16),
                ("error_message", _STRING),
                ("resource_type", Int8),
                ("resource_name", _STRING),
            ),
        ),
    )


class IncrementalAlterConfigsRequest(_SingleVersionRequest, RequestStruct):
    API_KEY = 44
    API_VERSION = 0
    RESPONSE_TYPE = IncrementalAlterConfigsResponse
    SCHEMA = Schema(
        (
            "resources",
            Array(
                ("resource_type", Int8),
                ("resource_name", _STRING),
                ("configs", Array(("name", _STRING), ("operation", Int8), ("value", _STRING))),
            ),
        ),
        ("validate_only", Boolean),
    )


class DescribeProducersResponse(Response):
    API_KEY = 61
    API_VERSION = 0
    _PRODUCERS = CompactArray(
        ("producer_id", Int64),
        ("producer_epoch", Int32),
        ("last_sequence", Int32),
        ("last_timestamp", Int64),
        ("coordinator_epoch", Int32),
        ("transaction_start_offset", Int64),
        tagged_fields=(),
    )
    _PARTITIONS = CompactArray(
        ("partition", Int32),
        ("error_code", Int16),
        ("error_message", _COMPACT_STRING),
        ("producers", _PRODUCERS),
        tagged_fields=(),
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("topics", CompactArray(("name", _COMPACT_STRING), ("partitions", _PARTITIONS), tagged_fields=())),
        tagged_fields=(),
    )


class DescribeProducersRequest(_SingleVersionRequest, RequestStruct):
    API_KEY = 61
    API_VERSION = 0
    RESPONSE_TYPE = DescribeProducersResponse
    SCHEMA = Schema(
        (
            "topics",
            CompactArray(("name", _COMPACT_STRING), ("partitions", CompactArray(Int32)), tagged_fields=()),
        ),
        tagged_fields=(),
    )


class ListTransactionsResponse(Response):
    API_KEY = 66
    API_VERSION = 0
    _TRANSACTIONS = CompactArray(
        ("transactional_id", _COMPACT_STRING),
        ("producer_id", Int64),
        ("state", _COMPACT_STRING),
        tagged_fields=(),
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("error_code", Int16),
        ("unknown_state_filters", CompactArray(_COMPACT_STRING)),
        ("transactions", _TRANSACTIONS),
        tagged_fields=(),
    )


class ListTransactionsRequest(_SingleVersionRequest, RequestStruct):
    API_KEY = 66
    API_VERSION = 0
    RESPONSE_TYPE = ListTransactionsResponse
    SCHEMA = Schema(
        ("state_filters", CompactArray(_COMPACT_STRING)),
        ("producer_id_filters", CompactArray(Int64)),
        tagged_fields=(),
    )
