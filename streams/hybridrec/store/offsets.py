"""Offset checkpoints: how far each shard has read each Kafka partition.

A shard's checkpoints and its data change in one atomic script, which is what makes ingest exactly-once.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from aiokafka import ConsumerRecord, TopicPartition
from xxhash import xxh3_64_intdigest

from hybridrec.settings import InputKind
from hybridrec.store.connection import Store


class Checkpoint(NamedTuple):
    """How far one shard has read one partition. Checkpoints compare by their offsets."""

    next_offset: int = 0  # the first offset not yet read
    last_offset: int = -1  # of the last record read; transaction markers leave a gap after it
    last_checksum: int = 0  # of that record, which exposes a recreated topic

    def to_text(self) -> str:
        """Return the stored form, which is "" for a partition that was never read."""
        return f"{self.next_offset}:{self.last_offset}:{self.last_checksum}" if self.next_offset else ""


type PartitionCheckpoints = dict[TopicPartition, list[Checkpoint]]  # each partition's, indexed by shard


def compute_checksum(record: ConsumerRecord) -> int:
    """Return a hash of the value and timestamp of `record`."""
    return xxh3_64_intdigest(record.value or b"", seed=max(record.timestamp, 0))


def build_checkpoint_field(kind: InputKind, partition: TopicPartition) -> str:
    """Return the hash field that holds the checkpoint of `partition`, read for events of `kind`."""
    return f"{kind}:{partition.topic}:{partition.partition}"


async def read_checkpoint_hashes(store: Store) -> list[dict[str, str]]:
    """Return each shard's checkpoints in their stored form, by field."""
    return await store.read_hashes("positions", store.shards)


def parse_checkpoints(
    hashes: Sequence[Mapping[str, str]], kind: InputKind, partition: TopicPartition
) -> list[Checkpoint]:
    """Return each shard's checkpoint of `partition`, from the result of `read_checkpoint_hashes`."""
    texts = (fields.get(build_checkpoint_field(kind, partition)) for fields in hashes)
    return [Checkpoint(*map(int, text.split(":"))) if text else Checkpoint() for text in texts]


async def read_checkpoints(
    store: Store, kind: InputKind, partitions: Iterable[TopicPartition]
) -> PartitionCheckpoints:
    """Return every shard's checkpoint of each of `partitions`, read for events of `kind`."""
    hashes = await read_checkpoint_hashes(store)
    return {partition: parse_checkpoints(hashes, kind, partition) for partition in partitions}


async def overwrite_checkpoints(
    store: Store, kind: InputKind, partition: TopicPartition, checkpoints: Sequence[Checkpoint]
) -> None:
    """Set each shard's checkpoint of `partition`, without applying any event."""
    field = build_checkpoint_field(kind, partition)
    await store.execute_commands(
        ("HSET", shard, "positions", field, checkpoint.to_text())
        for shard, checkpoint in enumerate(checkpoints)
    )
