"""Merging concurrent calls into batches."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager


class Batcher[Key: Hashable, Item, Result]:
    """Processes together the items that are submitted under one key before their batch starts.

    A batch runs in a task of its own, with the context variables of its first submission.
    """

    def __init__(
        self,
        process_items: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        admit_batch: Callable[[Key], AbstractAsyncContextManager[object]],
        max_size: int,
    ) -> None:
        """A batch takes up to `max_size` items until it has entered `admit_batch(key)`, and then runs in it.

        `process_items` returns one result for each item. If it raises, every item of the batch fails.
        """
        self.tasks: set[asyncio.Task[None]] = set()  # of the batches that have not ended
        self._process_items = process_items
        self._admit_batch = admit_batch
        self._max_size = max_size
        self._open_batches: dict[Key, list[tuple[Item, asyncio.Future[Result]]]] = {}

    def submit_item(self, key: Key, item: Item) -> asyncio.Future[Result]:
        """Add `item` to the open batch of `key`, and return its result. Cancelling that affects no other."""
        batch = self._open_batches.get(key)
        if batch is None or len(batch) == self._max_size:
            batch = self._open_batches[key] = []
            task = asyncio.create_task(self._run_batch(key, batch))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        batch.append((item, future))
        return future

    async def _run_batch(self, key: Key, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        async with self._admit_batch(key):
            if self._open_batches.get(key) is batch:
                del self._open_batches[key]
            try:
                results = await self._process_items([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
                return
        for (_, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)
