"""The trainer's in-memory replica of users' histories: one for each partition, here or on a Dask worker."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybridrec.settings import Settings
from hybridrec.store.changelog import ChangelogReader
from hybridrec.store.connection import hash_id, open_store
from hybridrec.store.histories import read_joined_histories
from hybridrec.store.records import HistoryDecoder, count_events
from hybridrec.store.state import read_store_state
from hybridrec_core.data.dataset import Item, Shop


class HistorySplit(NamedTuple):
    """A packed history, split where the latest model's training data ended."""

    trained: bytes
    held_out: bytes


class HistoryReplica:
    """The histories of some shards. It rereads only those that have changed. Every method blocks."""

    def __init__(self, _partition: None, shards: Sequence[int], settings: Settings) -> None:
        self._settings = settings
        self._reader = ChangelogReader("users", shards)
        self._histories: dict[str, bytes] = {}
        self._trained_histories: dict[str, bytes] = {}  # of users who changed: what the latest model saw
        self._holdout: dict[str, HistorySplit] = {}

    def sync_histories(self) -> None:
        """Catch up with the store. It runs an event loop of its own."""
        asyncio.run(self._read_changes())

    def select_holdout(self, min_users: int, max_users: int) -> dict[str, HistorySplit]:
        """Hold out the new events of every second user who has some, and return those users' splits.

        The holdout has at most `max_users`, and is empty if it would have fewer than `min_users`.
        """
        splits = []
        for user, trained in self._trained_histories.items():
            history = self._histories.get(user, b"")
            if len(history) > len(trained) and history.startswith(trained):
                splits.append((user, HistorySplit(trained, history[len(trained) :])))
        selected = splits[::2][:max_users]
        self._holdout = dict(selected) if len(selected) >= min_users else {}
        return self._holdout

    def count_training_events(self) -> int:
        """Return the number of events outside the holdout."""
        held_out_count = sum(count_events(split.held_out) for split in self._holdout.values())
        return sum(map(count_events, self._histories.values())) - held_out_count

    def build_shop(self, decoder: HistoryDecoder, item_count: int) -> Shop:
        """Return this partition's training data, with `item_count` placeholders for the catalogue."""
        users = sorted(self._histories)
        histories = [
            self._holdout[user].trained if user in self._holdout else self._histories[user] for user in users
        ]
        return Shop(users, [Item("")] * item_count, decoder.decode_histories(histories))

    def mark_trained(self) -> None:
        """Record that the latest model has been fitted to every event of this replica."""
        self._trained_histories = {}

    async def _read_changes(self) -> None:
        erased_hashes: set[int] = set()
        async with open_store(self._settings) as store:
            async for page in self._reader.poll_pages(store, await read_store_state(store)):
                erased_hashes.update(page.erased_hashes)
                for user, history in page.values.items():
                    if old_history := self._histories.pop(user, None):
                        self._trained_histories.setdefault(user, old_history)
                    if history:
                        self._histories[user] = history
            if erased_hashes:
                # A tombstone stays in the changelog, so its user may have a new history by now.
                users = [user for user in self._histories if hash_id(user) in erased_hashes]
                for user, joined in zip(users, await read_joined_histories(store, users), strict=True):
                    if not joined.history or joined.root != user:
                        del self._histories[user]
        self._trained_histories = {
            user: history for user, history in self._trained_histories.items() if user in self._histories
        }


def find_users_with_events_until(shop: Shop, time_ms: float) -> list[str]:
    """Return the users of `shop` who have an event at or before `time_ms`."""
    histories = shop.histories
    return [shop.users[user] for user in np.unique(histories.users[histories.times <= time_ms])]
