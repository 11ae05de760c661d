"""Reading and trimming users' packed histories, whose layout records.py describes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched, compress
from typing import NamedTuple

from hybridrec.store.aliases import ALIASES_KEY, AliasGraph
from hybridrec.store.connection import SCAN_PAGE_SIZE, Command, Store, hash_id
from hybridrec.store.records import join_entries


class JoinedHistory(NamedTuple):
    """The events of all the ids of one person."""

    root: str  # the id that they count for
    history: bytes
    visitor_count: int = 0  # of the other ids


async def read_histories(store: Store, users: Sequence[str]) -> list[bytes]:
    """Return the packed history of each of `users`, joined with their aliases'; b"" for an unknown user."""
    return [joined.history for joined in await read_joined_histories(store, users)]


async def read_joined_histories(store: Store, users: Sequence[str]) -> list[JoinedHistory]:
    """Return the joined history of each of `users`. It takes one round trip if none has aliases."""
    if len(users) == 1:
        return await _read_with_commands(store, users)
    histories: dict[str, bytes] = {}
    aliased_users: list[str] = []
    users_by_shard = store.group_by_shard(users)
    for shard, (values, aliased) in (await store.run_script("read_histories", users_by_shard)).items():
        histories.update(zip(users_by_shard[shard], values, strict=True))
        aliased_users += map(bytes.decode, aliased)
    joined = await join_histories(store, aliased_users) if aliased_users else {}
    return [joined.get(user) or JoinedHistory(user, histories[user]) for user in users]


async def read_node_histories(store: Store, users: Sequence[str]) -> list[bytes]:
    """As `read_histories`, for a few `users` on one Redis node. It does not wait for a slot migration."""
    return [joined.history for joined in await _read_with_commands(store, users)]


async def _read_with_commands(store: Store, users: Sequence[str]) -> list[JoinedHistory]:
    """As `read_joined_histories`, for `users` on one node, and without a script."""
    commands: list[Command] = []
    for user in users:
        shard = store.get_shard(user)
        commands += [("GET", shard, f"history:{user}"), ("HEXISTS", shard, ALIASES_KEY, user)]
    replies = await store.execute_node_commands(commands)
    aliased_users = list(compress(users, replies[1::2]))
    joined = await join_histories(store, aliased_users) if aliased_users else {}
    return [
        joined.get(user) or JoinedHistory(user, history or b"")
        for user, history in zip(users, replies[::2], strict=True)
    ]


async def join_histories(store: Store, users: Sequence[str]) -> dict[str, JoinedHistory]:
    """Return the joined history of each of `users`, in a few round trips for each step of their aliases."""
    graph = AliasGraph(store)
    groups = await graph.load_groups(users)
    members = [member for group in groups.values() for member in group]
    replies = await store.execute_commands(
        ("GET", store.get_shard(user), f"history:{user}") for user in members
    )
    histories = dict(zip(members, replies, strict=True))
    joined_by_root = {
        root: JoinedHistory(root, join_entries([histories[member] for member in group]), len(group) - 1)
        for root, group in groups.items()
    }
    return {user: joined_by_root[graph.find_root(user)] for user in users}


async def trim_histories(store: Store, users: Iterable[str], until_ms: int) -> None:
    """Delete the events and revenue of `users` and their aliases up to `until_ms`, other than dismissals."""
    for batch in batched(users, SCAN_PAGE_SIZE, strict=False):
        groups = await AliasGraph(store).load_groups(batch)
        for user in (member for group in groups.values() for member in group):
            # One call each, so that no call blocks Redis for long.
            arguments = (until_ms, user, f"{hash_id(user):x}")
            await store.run_script("trim_histories", {store.get_shard(user): arguments})


async def read_sales(store: Store) -> Counter[int]:
    """Return the number of purchases of each item, by item key."""
    sales: Counter[int] = Counter()
    for shard in store.shards:
        counts: dict[bytes, bytes] = {}  # a scan may repeat an entry
        async for page in store.scan_pages("HSCAN", shard, "sold"):
            counts.update(page)
        sales.update({int.from_bytes(item_key): int(count) for item_key, count in counts.items()})
    return sales
