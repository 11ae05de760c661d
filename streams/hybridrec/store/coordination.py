"""Coordination among workers: the trainer's lease, group membership, ingest flags and wake-ups."""

import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from hybridrec.errors import Problem
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.store.connection import META, Store

type Group = Literal["workers", "publishers"]
LEASE_DURATION_MS = 6000
# A flag expires unless its owner sets it again, so that a crash cannot leave it set.
BACKLOG_FLAG_TTL_MS = 4000
REBUILDING_FLAG_TTL_MS = 8000
PAUSED_FLAG_TTL_MS = 3000


class TrainerLease:
    """The exclusive right to add models. A holder that has lost it may go on training, but cannot publish."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.token = f"{os.getpid()} {uuid.uuid4().hex}"

    async def try_acquire(self) -> bool:
        """Acquire or renew the lease for LEASE_DURATION_MS. Return False if another worker holds it."""
        return bool(await self.store.run_meta_script("set_lease", self.token, LEASE_DURATION_MS))

    async def release_if_held(self) -> None:
        """Release the lease, so that another worker can acquire it at once."""
        await self.store.run_meta_script("set_lease", self.token, 0)


class Flags(NamedTuple):
    """What the workers of a deployment are doing."""

    has_backlog: bool  # an ingest agent is far behind its topic
    is_rebuilding: bool  # the store has lost data, which is being read again from Kafka
    is_paused: bool  # a backup has paused ingest
    has_trainer: bool  # some worker holds the lease


async def read_flags(store: Store) -> Flags:
    """Return the deployment's current flags."""
    keys = ("backlogs", "rebuilding", "paused", "trainer")
    return Flags(*map(bool, await store.execute_commands(("EXISTS", META, key) for key in keys)))


async def set_backlog_flag(store: Store, consumer_id: str) -> None:
    """Signal for BACKLOG_FLAG_TTL_MS that the consumer `consumer_id` has a backlog."""
    await store.run_meta_script("set_backlog_flag", consumer_id, BACKLOG_FLAG_TTL_MS)


async def clear_backlog_flag(store: Store, consumer_id: str) -> None:
    """Signal that `consumer_id` has read its backlog. The flag stays set if another consumer has one."""
    await store.execute_command("SREM", META, "backlogs", consumer_id)
    await notify_workers(store)


async def set_rebuilding_flag(store: Store) -> None:
    """Signal for REBUILDING_FLAG_TTL_MS that the store is incomplete, and record for good that it was."""
    await store.execute_control_command("SET", "rebuilding", 1, "PX", REBUILDING_FLAG_TTL_MS)
    await store.execute_control_command("HSET", "state", "rebuilt", 1)


async def pause_ingest(store: Store) -> None:
    """Ask every ingest agent to pause for PAUSED_FLAG_TTL_MS."""
    await store.execute_control_command("SET", "paused", 1, "PX", PAUSED_FLAG_TTL_MS)


async def resume_ingest(store: Store) -> None:
    """End a pause at once."""
    await store.execute_command("DEL", META, "paused")


async def send_heartbeat(
    store: Store, group: Group, member_id: str, *, session_timeout_ms: int, metadata: bytes = b""
) -> dict[str, bytes]:
    """Keep `member_id` in `group` for `session_timeout_ms`. Return each live member's metadata, by id."""
    reply = await store.run_meta_script("send_heartbeat", group, member_id, metadata, session_timeout_ms)
    return dict(sorted(zip(map(bytes.decode, reply[::2]), reply[1::2], strict=True)))


async def leave_group(store: Store, group: Group, member_id: str) -> None:
    """Remove `member_id` from `group`. If Redis is unreachable, its session expires instead."""
    with suppress(Problem):
        await send_heartbeat(store, group, member_id, session_timeout_ms=0)


async def list_members(store: Store, group: Group) -> list[str]:
    """Return the ids of the live members of `group`."""
    return list(await send_heartbeat(store, group, "", session_timeout_ms=0))


async def read_publisher_ids(store: Store, shards: Iterable[int]) -> set[str]:
    """Return the ids of the publishers of `shards`, where "" stands for none."""
    replies = await store.execute_commands(("HGET", shard, "state", "publisher") for shard in shards)
    return {(reply or b"").decode() for reply in replies}


async def replace_publishers(store: Store, expected_ids: Mapping[int, str], publisher_id: str) -> None:
    """Make `publisher_id` the publisher of each shard in `expected_ids` that still has the expected one."""
    arguments = {shard: ("publisher", expected, publisher_id) for shard, expected in expected_ids.items()}
    await store.run_script("compare_and_set", arguments)


async def notify_workers(store: Store) -> None:
    """Wake all workers, because the store has changed. They also poll, so a lost wake-up is harmless."""
    await store.execute_control_command("XADD", "bell", "MAXLEN", 1, "*", "", "")


class WakeupListener:
    """Receives the wake-ups that `notify_workers` sends."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_id = b"0"

    async def poll_wakeup(self) -> bool:
        """Return at once whether a wake-up has been sent since the last call."""
        previous_id = self._last_id
        if entries := await self._store.execute_command("XRANGE", META, "bell", "-", "+"):
            self._last_id, _ = entries[-1]
        return self._last_id != previous_id

    async def wait_for_wakeup(self, timeout_seconds: float) -> bool:
        """Return True once a wake-up has been sent since the last call, or False after `timeout_seconds`."""
        previous_id = self._last_id
        self._last_id = await self._store.wait_for_stream_entry("bell", previous_id, timeout_seconds)
        return self._last_id != previous_id


async def wait_for_new_epoch(store: Store, scheduler: Scheduler) -> None:
    """Return once Redis has been emptied or restored, which invalidates all that was read from `store`.

    A replica refuses a control command, so this also moves a store that only reads off a demoted primary.
    """
    while True:
        with suppress(Problem):
            if int(await store.execute_control_command("HGET", "state", "born") or 0) != store.epoch:
                return
        await scheduler.wait_for_tick()
