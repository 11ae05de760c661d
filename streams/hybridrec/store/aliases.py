"""Aliases: which ids are one person. Histories stay under the ids that made them, and are joined on reading.

A `merge` is written to the shards of both of its users, each under its own offset checkpoints. The hash
`aliases` holds an `AliasRecord` for each. Which merges count is decided on reading, so their order of arrival
does not matter. The user whom a visitor's events finally count for is their root.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from hybridrec.domain.aliases import Merge, find_root, select_parents
from hybridrec.store.connection import Store

ALIASES_KEY = "aliases"
MAX_VISITORS_PER_USER = 1000  # as in lua/alias_records.lua


class Link(NamedTuple):
    """The other end of a merge."""

    time_ms: int
    user: str
    idempotency_hash: int = 0


class AliasRecord(msgspec.Struct, array_like=True, frozen=True):
    """One id's merges. The order of the fields is the stored format."""

    merges: list[Link] = []  # into others: the earliest few, since an erasure may remove the winner
    visitors: list[Link] = []  # each id with a merge into this one, at its latest such merge
    erased_merges: list[Link] = []  # whose other ends have yet to be removed
    user_count_offset: int = 0  # what the counter `users` holds for this id, beyond 1 for a history
    limit_ms: int = 0  # the `visitor_limit_ms` of this id's latest erasure
    is_unannounced: bool = False  # this id has inherited an erasure, which is not yet in Kafka


_decode_record = msgspec.msgpack.Decoder(AliasRecord).decode
_NO_ALIASES = AliasRecord()


class AliasGraph:
    """The part of a store's aliases that has been loaded. It is for one operation, and is never refreshed.

    Attributes:
        records: The record of each loaded id, which is empty if it has none.
        parents: The user that each loaded visitor is directly merged into.
    """

    def __init__(self, store: Store) -> None:
        self.records: dict[str, AliasRecord] = {}
        self.parents: dict[str, str] = {}
        self._store = store
        self._shortcuts: dict[str, str] = {}
        self._visitor_sets: dict[str, set[str]] = {}

    async def load_ancestors(self, users: Iterable[str]) -> None:
        """Load `users`, and every id that their merges lead to."""
        new_users: list[str] = []
        while unread_users := {user for user in users if user not in self.records}:
            values = await self._store.read_fields(ALIASES_KEY, unread_users)
            for user in unread_users:
                self.records[user] = _decode_record(values[user]) if user in values else _NO_ALIASES
            new_users += values
            users = [link.user for user in values for link in self.records[user].merges]
        # No merge leads from an id that was loaded before to a new one, so no cycle has both.
        new_parents = select_parents(
            Merge(link.time_ms, user, link.user)
            for user in new_users
            for link in self.records[user].merges
            if len(self.records[link.user].visitors) < MAX_VISITORS_PER_USER
            or self.has_visitor(link.user, user)
        )
        self.parents |= new_parents
        self._shortcuts |= new_parents

    async def load_groups(self, users: Iterable[str]) -> dict[str, list[str]]:
        """Return, by root, the ids of each person who has one of `users` as an id. The root comes first."""
        users = list(users)
        await self.load_ancestors(users)
        groups = {root: [root] for root in map(self.find_root, users)}
        members = list(groups)
        while members:
            links = [(link.user, member) for member in members for link in self.records[member].visitors]
            await self.load_ancestors([visitor for visitor, _ in links])
            members = sorted(visitor for visitor, member in links if self.parents.get(visitor) == member)
            for member in members:
                groups[self.find_root(member)].append(member)
        return groups

    def find_root(self, user: str) -> str:
        """Return the id that the events of `user` count for. An id that is not loaded is its own root."""
        return find_root(self._shortcuts, user)

    def has_visitor(self, user: str, visitor: str) -> bool:
        """Return whether the record of `user`, who is loaded, lists `visitor`."""
        if user not in self._visitor_sets:
            self._visitor_sets[user] = {link.user for link in self.records[user].visitors}
        return visitor in self._visitor_sets[user]
