"""Ending a hanging transaction: one that its coordinator has completed without a marker in some partition.

Kafka 4.4 skips the marker of a partition that has no leader at that moment (KAFKA-20734). The partition's
last stable offset then stays where the transaction began, and `read_committed` consumers stop there. Any
later marker of the same producer ends it, and the publishers' own ACLs suffice to write one.
"""

from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition, errors

from hybridrec.runtime.kafka.admin import fetch_metadata, open_admin
from hybridrec.runtime.kafka.connections import await_with_timeout, get_pool
from hybridrec.runtime.kafka.protocol import DescribeProducersRequest, ListTransactionsRequest
from hybridrec.runtime.kafka.transactions import open_transactional_producer, write_markers
from hybridrec.runtime.logs import warn_rate_limited
from hybridrec.settings import Settings


async def end_hanging_transaction(settings: Settings, partition: TopicPartition, start_offset: int) -> None:
    """Commit the transaction that is open at `start_offset` of `partition`, if a publisher of ours began it.

    Its publisher, if it still runs, is fenced. The coordinator's decision is no longer known, and an abort
    could lose lists that the store has recorded as published. A commit leaves what a crash just after one
    does: records that were current when written, before those of the publisher's successor.
    """
    async with open_admin(settings) as admin:
        transactional_id = await _find_transactional_id(admin, partition, start_offset)
    if not transactional_id or not transactional_id.startswith(settings.publisher_id_prefix):
        return
    async with open_transactional_producer(settings, transactional_id) as producer:
        with suppress(errors.ProducerFenced):  # by another worker, which is doing the same
            await write_markers(producer, [partition.topic])
            warn_rate_limited(
                f"ended a hanging transaction in {partition.topic}, partition {partition.partition}"
            )


async def _find_transactional_id(admin: Any, partition: TopicPartition, start_offset: int) -> str | None:
    """Return the id of the transaction open at `start_offset`; None if there is none, or it has expired."""

    async def send_to_broker(node_id: int, request: Any) -> Any:
        return (await await_with_timeout(get_pool(admin).send(node_id, request), admin)).to_object()

    metadata = await fetch_metadata(admin, [partition.topic])
    node_ids = [broker["node_id"] for broker in metadata["brokers"]]
    producer_ids = []
    for node_id in node_ids:  # a broker without a replica describes no producers
        response = await send_to_broker(
            node_id, DescribeProducersRequest([(partition.topic, [partition.partition])])
        )
        for producer in response["topics"][0]["partitions"][0]["producers"]:
            if producer["transaction_start_offset"] == start_offset:
                producer_ids.append(producer["producer_id"])
    if not producer_ids:
        return None
    for node_id in node_ids:
        response = await send_to_broker(node_id, ListTransactionsRequest([], producer_ids[:1]))
        if transactions := response["transactions"]:
            return str(transactions[0]["transactional_id"])
    return None
