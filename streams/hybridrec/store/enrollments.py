"""Enrollments: the arm of each experiment that a user was given at their first request in it.

A user's field of the hash `enrollments` lists them, and the changelog `enrolled` says whose have changed.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

import msgspec

from hybridrec.store.aliases import ALIASES_KEY, AliasGraph
from hybridrec.store.connection import Store

ENROLLMENTS_KEY = "enrollments"


class Enrollment(NamedTuple):
    """The order of the fields is the stored format."""

    experiment: str
    arm: str
    time_ms: int


class Participant(NamedTuple):
    """One person."""

    users: list[str]  # their ids, with the root first
    enrollments: list[Enrollment]  # of all those ids

    def find_enrollment(self, experiment: str, arms: Container[str]) -> Enrollment | None:
        """Return the earliest enrollment in one of the `arms` of `experiment`."""
        matches = (
            entry for entry in self.enrollments if entry.experiment == experiment and entry.arm in arms
        )
        return min(matches, key=lambda entry: (entry.time_ms, entry.arm), default=None)


_decode_enrollments = msgspec.msgpack.Decoder(list[Enrollment]).decode


async def read_participant(store: Store, user: str) -> Participant:
    """Return the person with the id `user`. It takes one round trip if they have no aliases."""
    shard = store.get_shard(user)
    packed, has_aliases = await store.execute_node_commands(
        [("HGET", shard, ENROLLMENTS_KEY, user), ("HEXISTS", shard, ALIASES_KEY, user)]
    )
    if has_aliases:
        return (await read_participants(store, [user]))[0]
    return Participant([user], _decode_enrollments(packed) if packed else [])


async def read_participants(store: Store, users: Iterable[str]) -> list[Participant]:
    """Return each person who has one of `users` as an id."""
    groups = (await AliasGraph(store).load_groups(users)).values()
    values = await store.read_fields(ENROLLMENTS_KEY, [user for group in groups for user in group])
    return [
        Participant(
            group, [entry for user in group if user in values for entry in _decode_enrollments(values[user])]
        )
        for group in groups
    ]


async def write_enrollment(store: Store, user: str, enrollment: Enrollment, arms: Iterable[str]) -> str:
    """Store `enrollment` unless `user` is in one of the `arms` of its experiment. Return their arm."""
    shard = store.get_shard(user)
    replies = await store.run_script("enroll_user", {shard: (user, *enrollment, *arms)})
    return bytes(replies[shard]).decode()
