"""The changelogs, which say which users and items have changed, and the log of item ids.

Each shard has the changelogs `users`, `enrolled` and `catalogue`. A changelog holds each id once, at the
sequence number of its latest change, so a reader needs only a cursor, and a burst of changes to one id costs
it one read. A sequence number is the time of the change in epoch microseconds.
"""

from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import chain
from typing import Literal, NamedTuple

import msgspec

from hybridrec.store.connection import Store, hash_id
from hybridrec.store.state import ChangelogName, StoreState
lazy from hybridrec.store.histories import join_histories

TOMBSTONE_PREFIX = b"\xff"  # not valid UTF-8, so no id starts with it
PAGE_SIZE = 250
# A cursor past the head means that Redis has lost writes. If its new primary's clock is behind, changes since
# then may have sequence numbers below the cursor, so a reader goes back this far before the head.
REWIND_MICROSECONDS = 60_000_000

# What a page's values are. With `joined`, a user has the events of all their ids, and a merged visitor none.
type PageContent = Literal["joined", "stored", "ids"]


class ChangelogPage(NamedTuple):
    """Consecutive entries of one shard's changelog."""

    cursor: int  # the sequence number to continue after
    sequence_numbers: list[int]
    values: dict[str, bytes]  # by id: a packed history (empty once erased), or an item's packed hash
    erased_hashes: list[int]  # of the erased users whose ids have been replaced by tombstones
    visitor_counts: dict[str, int]  # for each user whose history is joined: the number of their other ids


class ChangeBlock(NamedTuple):
    """Entries of several shards, as in `ChangelogPage`. The erasures precede the values."""

    values: dict[str, bytes]
    erased_hashes: list[int]


def build_tombstone(user: str) -> bytes:
    """Return the entry that replaces an erased `user`'s id in the changelog."""
    return TOMBSTONE_PREFIX + hash_id(user).to_bytes(8)


async def read_pages(
    store: Store,
    changelog: ChangelogName,
    cursors: Mapping[int, int],
    page_size: int,
    content: PageContent = "joined",
) -> dict[int, ChangelogPage]:
    """Return, for each shard in `cursors`, up to `page_size` entries of `changelog` after its cursor."""
    arguments = {shard: (changelog, cursor, page_size, content) for shard, cursor in cursors.items()}
    replies = await store.run_script("read_changelog", arguments)
    pages = {shard: _decode_page(cursors[shard], *lists) for shard, (*lists, _) in replies.items()}
    if aliased_users := [user.decode() for *_, users in replies.values() for user in users]:
        for user, joined in (await join_histories(store, aliased_users)).items():
            page = pages[store.get_shard(user)]
            page.values[user] = joined.history if joined.root == user else b""
            page.visitor_counts[user] = joined.visitor_count
    return pages


def _decode_page(
    cursor: int, sequence_numbers: list[int], members: list[bytes], values: list[bytes]
) -> ChangelogPage:
    """Build the page after `cursor` from the three parallel lists that read_changelog.lua returns."""
    page = ChangelogPage(sequence_numbers[-1] if sequence_numbers else cursor, sequence_numbers, {}, [], {})
    for member, value in zip(members, values, strict=True):
        if member.startswith(TOMBSTONE_PREFIX):
            page.erased_hashes.append(int.from_bytes(member.removeprefix(TOMBSTONE_PREFIX)))
        else:
            page.values[member.decode()] = value
    return page


class ChangelogReader:
    """Reads one changelog of some shards from its start, and keeps a cursor for each."""

    def __init__(
        self, changelog: ChangelogName, shards: Iterable[int], content: PageContent = "joined"
    ) -> None:
        self.changelog = changelog
        self._content = content
        self._cursors = dict.fromkeys(shards, 0)

    def skip_pages(self, store_state: StoreState) -> None:
        """Move every cursor to its head in `store_state`."""
        heads = store_state.get_changelog_heads(self.changelog)
        self._cursors = {shard: heads[shard] for shard in self._cursors}

    async def poll_pages(self, store: Store, store_state: StoreState) -> AsyncIterator[ChangelogPage]:
        """Yield the unread pages up to the heads in `store_state`.

        A cursor advances only when the caller asks for the next page, so a page whose processing
        fails is yielded again by the next call. `store_state` must have been read after the previous call.
        """
        async for pages in self._poll_rounds(store, store_state):
            for shard, page in pages.items():
                yield page
                self._cursors[shard] = page.cursor

    async def poll_blocks(
        self, store: Store, store_state: StoreState, max_bytes: int
    ) -> AsyncIterator[ChangeBlock]:
        """As `poll_pages`, but regroup the entries of all shards into blocks of about `max_bytes` of values.

        After a failure, some blocks before the one that failed may be yielded again too.
        """
        async for pages in self._poll_rounds(store, store_state):
            block = ChangeBlock({}, [id_hash for page in pages.values() for id_hash in page.erased_hashes])
            byte_count = 0
            for identifier, value in chain.from_iterable(page.values.items() for page in pages.values()):
                if byte_count > max_bytes or len(block.values) == PAGE_SIZE:
                    yield block
                    block = ChangeBlock({}, [])
                    byte_count = 0
                block.values[identifier] = value
                byte_count += len(value)
            yield block
            self._cursors.update((shard, page.cursor) for shard, page in pages.items())

    async def _poll_rounds(
        self, store: Store, store_state: StoreState
    ) -> AsyncIterator[dict[int, ChangelogPage]]:
        """Yield the next page of each lagging shard, until the caller has moved every cursor to its head."""
        heads = store_state.get_changelog_heads(self.changelog)
        for shard, cursor in self._cursors.items():
            if cursor > heads[shard]:
                self._cursors[shard] = max(heads[shard] - REWIND_MICROSECONDS, 0)
        while lagging := {shard: cursor for shard, cursor in self._cursors.items() if cursor < heads[shard]}:
            pages = await read_pages(store, self.changelog, lagging, PAGE_SIZE, self._content)
            # An empty page means that the changed ids have since been removed from the changelog.
            yield {
                shard: page if page.sequence_numbers else page._replace(cursor=heads[shard])
                for shard, page in pages.items()
            }


class ItemIdReader:
    """Reads the log of ids of all items that were ever bought, tagged or described.

    Attributes:
        item_ids: The ids read so far.
    """

    def __init__(self, store: Store) -> None:
        self.item_ids: set[str] = set()
        self._store = store
        self._cursors = ["0-0"] * len(store.shards)

    async def poll_ids(self, store_state: StoreState) -> set[str]:
        """Read the log up to the heads in `store_state`, and return the ids that were not read before."""
        cursors = self._cursors.copy()
        item_ids = set()
        for shard, fields in enumerate(store_state.shards):
            head = fields.get("named", "0-0")
            if _parse_entry_id(cursors[shard]) > _parse_entry_id(head):  # Redis has lost writes
                cursors[shard] = "0-0"
            while cursors[shard] != head:
                entries = await self._store.execute_command(
                    "XRANGE", shard, "names", f"({cursors[shard]}", head, "COUNT", 100
                )
                for _, entry in entries:
                    item_ids.update(msgspec.msgpack.decode(entry[b"ids"]))
                cursors[shard] = entries[-1][0].decode() if entries else head
        new_ids = item_ids - self.item_ids
        self._cursors = cursors
        self.item_ids |= new_ids
        return new_ids


def _parse_entry_id(entry_id: str) -> list[int]:
    """Return the two numbers of a stream entry's id, by which entries are ordered."""
    return list(map(int, entry_id.split("-")))
