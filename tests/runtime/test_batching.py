"""Merging concurrent calls into batches."""

import asyncio
from collections import defaultdict

from hybridrec.runtime.batching import Batcher


def make_batcher(batches, max_size=3):
    async def double_items(items):
        batches.append(items)
        await asyncio.sleep(0)
        if 0 in items:
            raise ZeroDivisionError
        return [2 * item for item in items]

    return Batcher(double_items, defaultdict(asyncio.Lock).__getitem__, max_size)


async def test_items_are_batched_by_key_up_to_the_maximum_size():
    batches = []
    batcher = make_batcher(batches)
    results = await asyncio.gather(*(batcher.submit_item(item % 2, item) for item in range(1, 9)))
    assert results == [2, 4, 6, 8, 10, 12, 14, 16]
    assert sorted(batches) == [[1, 3, 5], [2, 4, 6], [7], [8]]


async def test_an_item_never_joins_a_batch_that_has_started():
    batches = []
    batcher = make_batcher(batches)
    first = batcher.submit_item("key", 1)
    await asyncio.sleep(0)
    assert await asyncio.gather(first, batcher.submit_item("key", 2), batcher.submit_item("key", 3)) == [
        2,
        4,
        6,
    ]
    assert batches == [[1], [2, 3]]


async def test_a_failure_reaches_only_its_batch_and_a_cancellation_only_its_item():
    batcher = make_batcher([], max_size=2)
    futures = [batcher.submit_item("key", item) for item in range(4)]
    futures[2].cancel()
    results = await asyncio.gather(*futures, return_exceptions=True)
    assert [type(result) for result in results[:3]] == [
        ZeroDivisionError,
        ZeroDivisionError,
        asyncio.CancelledError,
    ]
    assert results[3] == 6
