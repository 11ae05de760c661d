"""Kafka clients, and the topics that hybridrec owns. Every Kafka error leaves this package as a `Problem`."""

from hybridrec.runtime.kafka.admin import list_partitions, open_admin
from hybridrec.runtime.kafka.connections import REQUEST_TIMEOUT_SECONDS, await_with_timeout
from hybridrec.runtime.kafka.consumers import (
    build_topic_pattern,
    fetch_latest_records,
    fetch_record_range,
    follow_topic,
    open_consumer,
)
from hybridrec.runtime.kafka.errors import translate_kafka_errors
from hybridrec.runtime.kafka.hanging import end_hanging_transaction
from hybridrec.runtime.kafka.inspection import prepare_topics
from hybridrec.runtime.kafka.producers import Producer, open_producer
from hybridrec.runtime.kafka.security import create_ssl_context
from hybridrec.runtime.kafka.topics import create_topics
from hybridrec.runtime.kafka.transactions import open_transactional_producer, write_markers, write_transaction
from hybridrec_core.data.columns.timestamps import DAY_MS

__all__ = [
    "DAY_MS",
    "REQUEST_TIMEOUT_SECONDS",
    "Producer",
    "await_with_timeout",
    "build_topic_pattern",
    "create_ssl_context",
    "create_topics",
    "end_hanging_transaction",
    "fetch_latest_records",
    "fetch_record_range",
    "follow_topic",
    "list_partitions",
    "open_admin",
    "open_consumer",
    "open_producer",
    "open_transactional_producer",
    "prepare_topics",
    "translate_kafka_errors",
    "write_markers",
    "write_transaction",
]
