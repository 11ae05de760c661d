"""Finding the latest dead letters of each error code, however many of other codes came after them."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from hybridrec.domain.responses import DeadLetter
from hybridrec.ingest.dlq import decode_dead_letters
from hybridrec.ops.lag import Watermarks, fetch_watermarks
from hybridrec.runtime import kafka
from hybridrec.runtime.clock import Clock
from hybridrec.settings import Settings

EXAMPLES_PER_CODE = 3
EXAMPLE_VALUE_BYTES = 300
PAGE_SIZE = 500  # records
SCAN_TIMEOUT_SECONDS = 2  # of one call; the next call resumes the scan
MAX_UNREAD_RANGES = 1000


class _OffsetRange(NamedTuple):
    partition: TopicPartition
    start: int
    end: int  # exclusive


class _Example(NamedTuple):
    """A dead letter, and its record's timestamp and position in the dead-letter topic."""

    timestamp: int
    partition: TopicPartition
    offset: int
    letter: DeadLetter


class DeadLetterSampler:
    """Reads the dead-letter topic backwards, only as far as needed, and caches the examples that it finds."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._lock = asyncio.Lock()
        self._known_counts: dict[str, int] = {}
        self._missing_counts = Counter[str]()  # of the examples still to be found, by code
        self._reset_cache()

    async def sample_dead_letters(self, counts: Mapping[str, int]) -> list[DeadLetter]:
        """Return up to EXAMPLES_PER_CODE of the latest dead letters of each code, latest first.

        Values and keys are truncated. Headers are left out, since they may hold credentials.

        Args:
            counts: The store's number of dead letters by code. The scan seeks those that have increased.
        """
        settings = self._settings
        async with self._lock, kafka.open_consumer(settings, fetch_max_wait_ms=0) as consumer:
            partitions = await kafka.list_partitions(consumer, [settings.topic("dead-letters")])
            if not partitions:
                return []
            watermarks = await fetch_watermarks(consumer, partitions)
            new_range_count = self._add_unread_ranges(watermarks)
            for code, count in counts.items():
                increase = max(count - self._known_counts.get(code, 0), 0)
                self._missing_counts[code] = min(self._missing_counts[code] + increase, EXAMPLES_PER_CODE)
            self._known_counts = dict(counts)
            await self._scan_ranges(consumer, watermarks, min_page_count=new_range_count)
        examples = [example for examples in self._examples.values() for example in examples]
        return [
            example.letter
            for example in sorted(examples, key=_get_sort_key, reverse=True)
            if example.offset >= watermarks[example.partition].low
        ]

    def _reset_cache(self) -> None:
        self._examples: dict[str, list[_Example]] = defaultdict(list)  # by code
        self._end_offsets: dict[TopicPartition, int] = {}
        self._unread_ranges: deque[_OffsetRange] = deque(maxlen=MAX_UNREAD_RANGES)  # the latest last

    def _add_unread_ranges(self, watermarks: Mapping[TopicPartition, Watermarks]) -> int:
        """Queue the offsets that are new since the previous call. Return the number of ranges added."""
        if any(
            partition not in watermarks or watermarks[partition].high < end_offset
            for partition, end_offset in self._end_offsets.items()
        ):
            self._reset_cache()  # the topic was recreated
        ranges = [
            _OffsetRange(partition, self._end_offsets.get(partition, low), high)
            for partition, (low, high) in watermarks.items()
        ]
        new_ranges = [offsets for offsets in ranges if offsets.start < offsets.end]
        self._unread_ranges += new_ranges
        self._end_offsets = {offsets.partition: offsets.end for offsets in ranges}
        return len(new_ranges)

    async def _scan_ranges(
        self, consumer: AIOKafkaConsumer, watermarks: Mapping[TopicPartition, Watermarks], min_page_count: int
    ) -> None:
        """Read `min_page_count` pages, latest first, then more until no example is missing or time is up."""
        deadline = self._clock.get_monotonic_seconds() + SCAN_TIMEOUT_SECONDS
        page_count = 0
        while self._unread_ranges and self._clock.get_monotonic_seconds() < deadline:
            if page_count >= min_page_count and not self._missing_counts.total():
                return
            partition, start, end = self._unread_ranges[-1]
            start = max(start, watermarks[partition].low)
            page_start = max(start, end - PAGE_SIZE)
            if page_start < end:
                self._add_examples(await kafka.fetch_record_range(consumer, partition, page_start, end))
            self._unread_ranges.pop()  # only after the fetch, which may be cancelled
            if start < page_start:
                self._unread_ranges.append(_OffsetRange(partition, start, page_start))
            page_count += 1
        if not self._unread_ranges:
            self._missing_counts.clear()  # they have expired

    def _add_examples(self, records: list[ConsumerRecord]) -> None:
        """Cache those of `records` that are among the latest of their code."""
        for record in reversed(records):
            for letter in decode_dead_letters([record]):
                self._missing_counts[letter.code] = max(self._missing_counts[letter.code] - 1, 0)
                partition = TopicPartition(record.topic, record.partition)
                examples = self._examples[letter.code]
                examples.append(_Example(record.timestamp, partition, record.offset, _shorten_letter(letter)))
                examples.sort(key=_get_sort_key, reverse=True)
                del examples[EXAMPLES_PER_CODE:]


def _get_sort_key(example: _Example) -> tuple[int, int]:
    return example.timestamp, example.offset


def _shorten_letter(letter: DeadLetter) -> DeadLetter:
    """Return `letter` without headers, and with at most EXAMPLE_VALUE_BYTES of its key and of its value."""
    longest_size = max(len(letter.value_base64), len(letter.key_base64 or b""))
    return msgspec.structs.replace(
        letter,
        value_base64=letter.value_base64[:EXAMPLE_VALUE_BYTES],
        key_base64=letter.key_base64 and letter.key_base64[:EXAMPLE_VALUE_BYTES],
        headers=[],
        truncated=letter.truncated or longest_size > EXAMPLE_VALUE_BYTES,
    )
