"""Filling a store, with any number of shards, from a backup. Workers refuse it until it is complete."""

import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from hybridrec.errors import Problem
from hybridrec.store.backup import USER_HASH_KEYS, Manifest
from hybridrec.store.connection import META, RESTORING_FORMAT, STORE_FORMAT, Shard, Store, hash_id
from hybridrec.store.coordination import list_members
from hybridrec.store.models import upload_snapshot
from hybridrec.store.offsets import read_checkpoint_hashes
from hybridrec.store.publications import STALE_COLD_START
from hybridrec.store.purchase_writes import PurchaseHeader
from hybridrec.store.records import compute_item_key, count_events, unpack_records
from hybridrec.store.rows import ROWS_KEY, list_field_shards
from hybridrec.store.state import ChangelogName

_pack = msgspec.msgpack.encode


async def restore_backup(store: Store, path: Path, *, replace: bool) -> None:
    """Fill `store` from the backup at `path`.

    Raises:
        Problem: The file is corrupt, a worker is running, or the store has data and `replace` is false.
            The store is then unchanged.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = _read_manifest(archive)
            await _check_preconditions(store, manifest, replace=replace)
            await store.delete_all_keys()
            await _write_hash(
                store, META, "state", {"format": RESTORING_FORMAT, "shards": len(store.shards), "born": 0}
            )
            await _restore_histories(store, archive, manifest)
            await _restore_catalogue(store, archive, manifest)
            await _restore_deduplication_state(store, archive)
            await _restore_rows(store, archive)
            await _restore_user_hashes(store, archive, manifest)
            await _restore_models(store, archive, manifest)
            await _restore_progress(store, manifest)
            await _write_hash(store, META, "state", {"format": STORE_FORMAT, "born": time.time_ns() // 1000})
    except (zipfile.BadZipFile, zlib.error, KeyError, msgspec.DecodeError) as error:
        raise Problem(f"{path} is not a whole hybridrec backup: {error}") from error


def _read_manifest(archive: zipfile.ZipFile) -> Manifest:
    """Verify the checksums and the format of `archive`, and return its manifest."""
    if corrupt_entry := archive.testzip():
        raise zipfile.BadZipFile(f"{corrupt_entry} is damaged")
    packed = archive.read("manifest")
    backup_format = msgspec.msgpack.decode(packed)["format"]
    if backup_format != STORE_FORMAT:
        raise Problem(
            f"{archive.filename} has format {backup_format}, and this hybridrec reads {STORE_FORMAT}"
        )
    return msgspec.msgpack.decode(packed, type=Manifest)


async def _check_preconditions(store: Store, manifest: Manifest, *, replace: bool) -> None:
    """Raise `Problem` unless the backup is of this deployment, and `store` may be overwritten."""
    name = store.settings.name
    if manifest.name != name:
        raise Problem(
            f"the backup's offsets are in the topics of {manifest.name!r}: use --name {manifest.name}"
        )
    if workers := await list_members(store, "workers"):
        raise Problem(f"{len(workers)} workers are running: stop them first")
    if not replace and any(await read_checkpoint_hashes(store)):
        raise Problem(f"the store {name!r} is not empty: --replace deletes all that it holds")


async def _restore_histories(store: Store, archive: zipfile.ZipFile, manifest: Manifest) -> None:
    """Write the histories through the ingest script, which also rebuilds the sales and user counts."""
    item_ids_by_key = {compute_item_key(item_id): item_id for item_id in manifest.item_ids}
    for page in _read_latest_entries(archive, "users"):
        arguments = {}
        for shard, users in store.group_by_shard(page).items():
            histories = [page[user] for user in users]
            item_ids = [item_ids_by_key[key] for key in unpack_records(histories).item_keys.tolist()]
            header = PurchaseHeader(
                users=users, record_counts=list(map(count_events, histories)), item_ids=item_ids
            )
            arguments[shard] = (_pack([]), _pack({}), _pack(header), b"".join(histories), b"", b"")
            # An erased user stays in the changelog until the tombstone of their list is published.
            await store.execute_commands(
                ("ZADD", shard, "users", 1, user) for user in users if not page[user]
            )
        await store.run_script("write_purchases", arguments)


async def _restore_catalogue(store: Store, archive: zipfile.ZipFile, manifest: Manifest) -> None:
    """Write the items' hashes, and the log of item ids."""
    for page in _read_latest_entries(archive, "catalogue"):
        arguments = {
            shard: [value for item_id in item_ids for value in (item_id, page[item_id])]
            for shard, item_ids in store.group_by_shard(page).items()
        }
        await store.run_script("restore_items", arguments)
    await store.run_script("register_item_ids", {0: [_pack(manifest.item_ids)]})


async def _restore_deduplication_state(store: Store, archive: zipfile.ZipFile) -> None:
    """Write the erasure tombstones, and the idempotency keys of tag events."""

    def get_shard(entry: bytes) -> int:
        """Both kinds of entry start with the hash of their user or item, in hexadecimal."""
        return int(entry.split()[0], 16) % len(store.shards)

    for _, tombstones in _read_pages(archive, "forgotten"):
        await store.execute_commands(
            ("HSET", get_shard(tombstone), "forgotten", user_digest, tombstone)
            for user_digest, tombstone in tombstones.items()
        )
    for _, keys in _read_pages(archive, "tag_ids"):
        await store.execute_commands(("SADD", get_shard(key), "tag_ids", key) for key in keys)


async def _restore_rows(store: Store, archive: zipfile.ZipFile) -> None:
    """Write the state of the rows of Debezium sources."""
    for _, page in _read_pages(archive, "rows"):
        await store.execute_commands(
            ("HSET", shard, ROWS_KEY, name, value)
            for name, value in page.items()
            for shard in list_field_shards(name.decode(), store.shards)
        )


async def _restore_user_hashes(store: Store, archive: zipfile.ZipFile, manifest: Manifest) -> None:
    """Write the aliases, the enrollments and the revenue."""
    for key in USER_HASH_KEYS:
        for _, page in _read_pages(archive, f"{key}-{manifest.attempt}"):
            arguments = {
                shard: [key, *(value for user in users for value in (user, page[user.encode()]))]
                for shard, users in store.group_by_shard(map(bytes.decode, page)).items()
            }
            await store.run_script("restore_users", arguments)


async def _restore_models(store: Store, archive: zipfile.ZipFile, manifest: Manifest) -> None:
    """Write the snapshots, and the records of models and trainings."""
    for version in manifest.model_records:
        await upload_snapshot(store, f"model:{version}", archive.read(f"model/{version}"))
        await store.execute_command("PERSIST", META, f"model:{version}")
    await _write_hash(store, META, "snapshots", manifest.model_records)
    await store.execute_commands(("RPUSH", META, "trainings", record) for record in manifest.training_records)


async def _restore_progress(store: Store, manifest: Manifest) -> None:
    """Write the checkpoints, counters and meta fields, and mark every cold-start record as stale."""
    for shard in store.shards:
        await _write_hash(store, shard, "positions", manifest.checkpoints)
    for shard, item_ids in store.group_by_shard(manifest.cold_item_ids).items():
        await _write_hash(store, shard, "cold", dict.fromkeys(item_ids, STALE_COLD_START))
    await _write_hash(store, 0, "state", manifest.counters)
    await _write_hash(store, 0, "days", manifest.daily_hit_counts)
    await _write_hash(store, META, "kinds", manifest.type_codes)
    await _write_hash(store, META, "state", manifest.meta_fields)


async def _write_hash(store: Store, shard: Shard, key: str, fields: Mapping[str, object]) -> None:
    """Set `fields` in the hash `key` of `shard`, if there are any."""
    if fields:
        await store.execute_command("HSET", shard, key, *chain.from_iterable(fields.items()))


def _read_pages(archive: zipfile.ZipFile, *sections: str) -> Iterator[tuple[str, Any]]:
    """Yield (section, decoded page) for the pages of `sections`, latest first."""
    for name in reversed(archive.namelist()):
        section = name.partition("/")[0]
        if section in sections:
            yield section, msgspec.msgpack.decode(archive.read(name))


def _read_latest_entries(archive: zipfile.ZipFile, changelog: ChangelogName) -> Iterator[dict[str, bytes]]:
    """Yield the pages of `changelog`, without the entries that a later page replaces or erases."""
    superseded_hashes: set[int] = set()
    sections = ("users", "erased") if changelog == "users" else (changelog,)
    for section, page in _read_pages(archive, *sections):
        if section == "erased":
            superseded_hashes.update(page)
        else:
            yield {key: value for key, value in page.items() if hash_id(key) not in superseded_hashes}
            superseded_hashes.update(map(hash_id, page))
