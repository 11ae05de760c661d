"""The connection to Redis: commands and Lua scripts, addressed by shard.

While a cluster migrates a shard's slot, the shard's keys are divided between two nodes:

- A command has one key, so the cluster redirects it to the node that has that key, and it keeps working.
- A script finds its keys as it runs, so it must not run on either node. It declares two keys that never
  exist. The source redirects such a call with ASK, and the target refuses it with TRYAGAIN, because it has
  several keys and they are missing. The client repeats it until the migration ends.
"""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import Any, Final, Literal

from xxhash import xxh3_64_intdigest
lazy import numpy as np

from hybridrec.errors import Problem
from hybridrec.settings import Settings
from hybridrec.store.client.calls import RedisClient, Script, open_client
from hybridrec.store.client.server_info import ConfigAccess, ServerInfo, read_config_access, read_server_info
lazy from hybridrec_core.numeric.arrays import Array

STORE_FORMAT = 1
RESTORING_FORMAT = 0  # stored in place of the format until a restore is complete
META: Final = "meta"  # the shard for data that belongs to no user or item
MIGRATION_GUARD_KEY = "guard"  # never written: with the shard's prefix, the keys that a script declares
SCAN_PAGE_SIZE = 1000
type Shard = int | Literal["meta"]
type Command = tuple[str, Shard, str, *tuple[Any, ...]]  # command, shard, key name, arguments


def hash_id(identifier: str) -> int:
    """Return the stored 64-bit hash of a user's or an item's id."""
    return xxh3_64_intdigest(identifier.encode())


def hash_ids(identifiers: Sequence[Any]) -> Array:
    """Return `hash_id` of each of the strings `identifiers` as uint64, without a Python call for each."""
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, identifiers)), np.uint64, len(identifiers))


class Store:
    """One deployment's keys in Redis. Each call raises `UnreachableError` in an outage.

    Attributes:
        shards: The numbers of the data shards.
        epoch: The store's creation time when it was first verified. It changes if Redis is emptied.
    """

    def __init__(self, settings: Settings, client: RedisClient) -> None:
        self.settings = settings
        self.shards = range(settings.shards)
        self.epoch = 0
        self._client = client

    def get_shard(self, identifier: str) -> int:
        """Return the shard that holds the user or item with this id."""
        return hash_id(identifier) % len(self.shards)

    def get_node_name(self, shard: Shard) -> str:
        """Return the address of the cluster node that serves `shard`; "" outside a cluster."""
        return self._client.get_node_name(self._build_key(shard))

    def group_by_shard(self, identifiers: Iterable[str]) -> dict[int, list[str]]:
        """Return `identifiers` by shard, in their order. A shard that holds none is omitted."""
        groups = defaultdict(list)
        for identifier in identifiers:
            groups[self.get_shard(identifier)].append(identifier)
        return dict(groups)

    async def execute_command(self, command: str, shard: Shard, key: str, *arguments: Any) -> Any:
        """Run `command` on the `key` of `shard`, and return the reply."""
        full_key = self._build_key(shard, key)
        return await self._client.run_operation(
            lambda redis: redis.execute_command(command, full_key, *arguments), full_key
        )

    async def execute_commands(self, commands: Iterable[Command]) -> list[Any]:
        """Run `commands` in one round trip, not atomically, and return their replies."""
        return await self._client.execute_pipeline(self._add_key_prefixes(commands))

    async def execute_node_commands(self, commands: Sequence[Command]) -> list[Any]:
        """As `execute_commands`, for `commands` whose shards have the same `get_node_name`."""
        _, shard, *_ = commands[0]
        return await self._client.execute_pipeline(self._add_key_prefixes(commands), self._build_key(shard))

    async def execute_control_command(self, command: str, key: str, *arguments: Any) -> Any:
        """Run `command` on the meta `key` even if Redis is at `maxmemory`, and return the raw reply.

        It is for writes of bounded size, which workers need in order to report and relieve a full Redis.
        """
        return await self.run_meta_script("run_control_command", command, key, *arguments)

    async def run_script[ShardT: Shard](
        self, script: str, arguments: Mapping[ShardT, Sequence[Any]]
    ) -> dict[ShardT, Any]:
        """Run lua/`script`.lua on each shard in `arguments`, in one round trip. Each run is atomic.

        A run waits while its shard's slot is migrating.

        Returns:
            Each shard's reply.
        """
        calls = [
            (2, self._build_key(shard), self._build_key(shard, MIGRATION_GUARD_KEY), *shard_arguments)
            for shard, shard_arguments in arguments.items()
        ]
        replies = await self._client.evaluate_script(Script(*_load_script(script)), calls)
        return dict(zip(arguments, replies, strict=True))

    async def run_meta_script(self, script: str, *arguments: Any) -> Any:
        """Run lua/`script`.lua on the meta shard, and return its reply."""
        shard: Shard = META
        return (await self.run_script(script, {shard: arguments}))[shard]

    async def read_hashes(self, key: str, shards: Sequence[Shard]) -> list[dict[str, str]]:
        """Return the text fields of the hash `key` in each of `shards`."""
        replies = await self.execute_commands(("HGETALL", shard, key) for shard in shards)
        return [{name.decode(): value.decode() for name, value in reply.items()} for reply in replies]

    async def read_fields(self, key: str, identifiers: Iterable[str]) -> dict[str, bytes]:
        """Return the value of each of `identifiers` that is a field of the hash `key` in its shard."""
        groups = self.group_by_shard(identifiers)
        replies = await self.execute_commands(
            ("HMGET", shard, key, *group) for shard, group in groups.items()
        )
        return {
            identifier: value
            for group, values in zip(groups.values(), replies, strict=True)
            for identifier, value in zip(group, values, strict=True)
            if value
        }

    async def scan_pages(
        self, command: Literal["HSCAN", "SSCAN"], shard: Shard, key: str
    ) -> AsyncIterator[Any]:
        """Yield the hash or set `key` of `shard` in pages: dicts for HSCAN, lists for SSCAN.

        An entry may be yielded more than once. A cursor is valid only in the server process that returned
        it, so the scan starts again after a migration or an outage.
        """
        full_key = self._build_key(shard, key)
        server_token = self._client.get_server_token(full_key)
        cursor = b"0"
        while True:
            arguments = {shard: (command, key, cursor, SCAN_PAGE_SIZE)}
            cursor, page = (await self.run_script("scan_page", arguments))[shard]
            if (latest_token := self._client.get_server_token(full_key)) != server_token:
                server_token = latest_token
                cursor = b"0"
                continue
            yield dict(zip(page[::2], page[1::2], strict=True)) if command == "HSCAN" else page
            if cursor == b"0":
                return

    async def wait_for_stream_entry(self, key: str, last_id: bytes, timeout_seconds: float) -> bytes:
        """Block until the meta stream `key` has an entry after `last_id`, and return that entry's id.

        Returns `last_id` after `timeout_seconds`.
        """
        last_ids = {self._build_key(META, key): last_id}
        streams = await self._client.run_operation(
            lambda redis: redis.xread(last_ids, block=int(timeout_seconds * 1000) + 1)
        )
        if not streams:
            return last_id
        _, entries = streams[0]
        entry_id, _ = entries[0]
        return bytes(entry_id)

    async def read_server_info(self) -> ServerInfo:
        """Return the memory use and durability settings of Redis."""
        return await self._client.run_operation(read_server_info)

    async def read_config_access(self) -> ConfigAccess:
        """Return whether Redis's configuration can be read."""
        return await self._client.run_operation(read_config_access)

    async def delete_all_keys(self) -> None:
        """Delete every key of this deployment, whatever its number of shards."""

        async def list_keys(redis: Any) -> list[bytes]:
            return [key async for key in redis.scan_iter(f"{self.settings.name}:{{*", count=5000)]

        while keys := await self._client.run_operation(list_keys):  # one scan may miss a migrating key
            for start in range(0, len(keys), SCAN_PAGE_SIZE):
                page = keys[start : start + SCAN_PAGE_SIZE]
                await self._client.execute_pipeline([("UNLINK", key) for key in page])

    async def verify_format(self) -> None:
        """Initialize an empty store. Raise `Problem` if it has another format or number of shards."""
        reply = await self.run_meta_script("initialize_store", STORE_FORMAT, len(self.shards))
        stored_format, shard_count, epoch = map(int, reply)
        name = f"the store {self.settings.name!r} in Redis at {self.settings.redis_address}"
        if stored_format == RESTORING_FORMAT:
            raise Problem(f"{name} is half restored: wait, or run `hybridrec restore --replace` again")
        if stored_format != STORE_FORMAT:
            raise Problem(
                f"{name} has format {stored_format}, and this hybridrec reads {STORE_FORMAT}: upgrade it"
            )
        if shard_count != len(self.shards):
            raise Problem(f"{name} has {shard_count} shards: start with --shards {shard_count}")
        self.epoch = self.epoch or epoch

    def _add_key_prefixes(self, commands: Iterable[Command]) -> list[tuple[Any, ...]]:
        """Return `commands` with the full key in place of the shard and the key name."""
        return [
            (command, self._build_key(shard, key), *arguments) for command, shard, key, *arguments in commands
        ]

    def _build_key(self, shard: Shard, key: str = "") -> str:
        """Return the full Redis key. Its hash tag keeps all of a shard's keys on one cluster node."""
        return f"{self.settings.name}:{{{shard}}}:{key}"


@asynccontextmanager
async def open_store(settings: Settings, *, verify: bool = True) -> AsyncIterator[Store]:
    """Connect to the Redis of `settings`, in any topology, and `verify` the store's format."""
    async with open_client(settings.redis_url) as client:
        store = Store(settings, client)
        if verify:
            await store.verify_format()
        yield store


@cache
def _load_script(name: str) -> tuple[str, str]:
    """Return the source of lua/`name`.lua after the prelude, and its SHA-1 digest.

    A first line that declares the script's flags (`#!lua flags=...`) stays first.
    """
    prelude = _read_lua_file("prelude", set())
    body = _read_lua_file(name, set())
    first_line, _, other_lines = body.partition("\n")
    source = f"{first_line}\n{prelude}{other_lines}" if first_line.startswith("#!") else prelude + body
    return source, sha1(source.encode(), usedforsecurity=False).hexdigest()


def _read_lua_file(name: str, included_names: set[str]) -> str:
    """Return lua/`name`.lua with each line `--#include NAME` expanded, or "" if it is in `included_names`."""
    if name in included_names:
        return ""
    included_names.add(name)
    source = (files("hybridrec.store") / "lua" / f"{name}.lua").read_text()
    return re.sub(r"(?m)^--#include (\w+)$", lambda match: _read_lua_file(match[1], included_names), source)
