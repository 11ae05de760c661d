"""Copying the store into one file, while workers run.

The file is a ZIP archive of MessagePack pages, which are keyed by id and not by shard.

1. The changelogs are copied from their start.
2. Ingest is paused, and the changelogs are followed until every shard has the same offset checkpoints.
3. The data without a changelog is copied at those checkpoints.

An entry in a later page replaces the same entry in an earlier one.
"""

import zipfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import msgspec

from hybridrec.errors import Problem
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import run_until_first_completes
from hybridrec.store.aliases import ALIASES_KEY
from hybridrec.store.atomic_file import create_file_atomically
from hybridrec.store.changelog import ChangelogReader, ItemIdReader
from hybridrec.store.connection import META, STORE_FORMAT, Store
from hybridrec.store.coordination import pause_ingest, resume_ingest
from hybridrec.store.enrollments import ENROLLMENTS_KEY
from hybridrec.store.models import download_snapshot
from hybridrec.store.offsets import read_checkpoint_hashes
from hybridrec.store.publications import read_cold_start_publications
from hybridrec.store.revenue import REVENUE_KEY
from hybridrec.store.rows import ROWS_KEY
from hybridrec.store.state import DEAD_LETTER_PREFIX, CounterName, StoreState, read_store_state

QUIESCE_TIMEOUT_SECONDS = 30
# A restore recomputes `purchases` and `users` from the histories.
COPIED_COUNTERS: tuple[CounterName, ...] = (
    "tags",
    "edits",
    "erasures",
    "read",
    "read_ms",
    "refreshed",
    "refresh_ms",
    "judged",
    "hits",
    "popular_hits",
)
COPIED_META_FIELDS = ("model", "seen", "pinned", "feature_length")
USER_HASH_KEYS = (ALIASES_KEY, ENROLLMENTS_KEY, REVENUE_KEY)  # whose fields are users' ids


class Manifest(msgspec.Struct, kw_only=True):
    """The archive's last entry, with all the data that is not in pages."""

    format: int
    name: str
    checkpoints: dict[str, str] = msgspec.field(name="positions")
    item_ids: list[str] = msgspec.field(name="names")
    counters: dict[str, int]
    daily_hit_counts: dict[str, int] = msgspec.field(name="days")
    meta_fields: dict[str, str] = msgspec.field(name="meta")
    type_codes: dict[str, str] = msgspec.field(name="kinds")
    model_records: dict[str, str] = msgspec.field(name="snapshots")  # by version
    training_records: list[bytes] = msgspec.field(name="trainings")
    cold_item_ids: list[str] = msgspec.field(name="cold")
    attempt: int = 0  # whose pages of USER_HASH_KEYS count, since an earlier one may hold an erased user


async def write_backup(store: Store, path: Path) -> None:
    """Copy the store to `path`. The file appears only once it is complete, readable by its owner alone."""
    if not (await read_checkpoint_hashes(store))[0]:
        raise Problem(f"the store {store.settings.name!r} is empty")
    with (
        create_file_atomically(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        await _BackupWriter(store, archive).write_archive()


class _BackupWriter:
    def __init__(self, store: Store, archive: zipfile.ZipFile) -> None:
        self._store = store
        self._archive = archive
        self._scheduler = Scheduler()
        self._readers = [
            ChangelogReader("users", store.shards, "stored"),
            ChangelogReader("catalogue", store.shards, "stored"),
        ]
        self._meta_fields: dict[str, str] = {}
        self._model_records: dict[str, str] = {}
        self._attempt_count = 0

    async def write_archive(self) -> None:
        """Write every entry of the archive. Ingest is paused for the last part."""
        await self._copy_models()
        await self._copy_changelogs()
        try:
            await run_until_first_completes(self._keep_ingest_paused(), self._finish_when_quiescent())
        finally:
            await resume_ingest(self._store)

    async def _copy_models(self) -> None:
        """Write the snapshots of the latest and the pinned model."""
        meta = (await read_store_state(self._store)).meta
        self._meta_fields = {name: value for name, value in meta.items() if name in COPIED_META_FIELDS}
        (records,) = await self._store.read_hashes("snapshots", [META])
        versions = filter(None, (meta.get("model"), meta.get("pinned")))
        self._model_records = {version: records[version] for version in versions}
        for version in self._model_records:
            snapshot = await download_snapshot(self._store, int(version))
            self._archive.writestr(f"model/{version}", snapshot, zipfile.ZIP_STORED)

    async def _copy_changelogs(self) -> StoreState:
        """Write the pages that changed since the last call, and return the state that they reach."""
        store_state = await read_store_state(self._store)
        for reader in self._readers:
            async for page in reader.poll_pages(self._store, store_state):
                self._write_page(reader.changelog, page.values)
                self._write_page("erased", page.erased_hashes)
        return store_state

    async def _keep_ingest_paused(self) -> None:
        """Renew the pause flag until cancelled."""
        while True:
            await pause_ingest(self._store)
            await self._scheduler.wait_for_tick()

    async def _finish_when_quiescent(self) -> None:
        """Retry the last part until it succeeds, or raise `Problem` after QUIESCE_TIMEOUT_SECONDS."""
        if not await self._scheduler.wait_until(self._try_finish, QUIESCE_TIMEOUT_SECONDS):
            raise Problem("the shards are not at the same offsets: let a worker ingest, and try again")

    async def _try_finish(self) -> bool:
        """Write the remaining pages and the manifest. Return False if the checkpoints differ or moved."""
        self._attempt_count += 1
        store = self._store
        checkpoints = await read_checkpoint_hashes(store)
        store_state = await self._copy_changelogs()
        are_aligned = all(shard_checkpoints == checkpoints[0] for shard_checkpoints in checkpoints)
        if not are_aligned or checkpoints != await read_checkpoint_hashes(store):
            return False
        item_ids = await ItemIdReader(store).poll_ids(store_state)
        for shard in store.shards:
            async for tombstones in store.scan_pages("HSCAN", shard, "forgotten"):
                self._write_page("forgotten", tombstones)
            async for idempotency_keys in store.scan_pages("SSCAN", shard, "tag_ids"):
                self._write_page("tag_ids", idempotency_keys)
            async for rows in store.scan_pages("HSCAN", shard, ROWS_KEY):
                self._write_page("rows", rows)
            for key in USER_HASH_KEYS:
                async for fields in store.scan_pages("HSCAN", shard, key):
                    self._write_page(f"{key}-{self._attempt_count}", fields)
        # A visitor inherits an erasure without moving a checkpoint.
        has_erased = store_state.sum_counter("erasures") != (await read_store_state(store)).sum_counter(
            "erasures"
        )
        if has_erased or checkpoints != await read_checkpoint_hashes(store):
            return False
        manifest = await self._build_manifest(store_state, checkpoints[0], item_ids)
        self._archive.writestr("manifest", msgspec.msgpack.encode(manifest))
        return True

    async def _build_manifest(
        self, store_state: StoreState, checkpoints: dict[str, str], item_ids: set[str]
    ) -> Manifest:
        """Return the manifest of the store at `checkpoints`, with counters summed over the shards."""
        store = self._store
        daily_hit_counts = Counter[str]()
        for fields in await store.read_hashes("days", store.shards):
            daily_hit_counts.update({name: int(count) for name, count in fields.items()})
        counters: dict[str, int] = {name: store_state.sum_counter(name) for name in COPIED_COUNTERS}
        for code, count in store_state.dead_letter_counts.items():
            counters[DEAD_LETTER_PREFIX + code] = count
        return Manifest(
            format=STORE_FORMAT,
            name=store.settings.name,
            checkpoints=checkpoints,
            item_ids=sorted(item_ids),
            counters=counters,
            daily_hit_counts=daily_hit_counts,
            meta_fields=self._meta_fields,
            type_codes=(await store.read_hashes("kinds", [META]))[0],
            model_records=self._model_records,
            training_records=await store.execute_command("LRANGE", META, "trainings", 0, -1),
            cold_item_ids=list(await read_cold_start_publications(store, store.shards)),
            attempt=self._attempt_count,
        )

    def _write_page(self, section: str, page: Collection[object]) -> None:
        """Append `page` to the archive under the directory `section`, unless it is empty."""
        if page:
            self._archive.writestr(f"{section}/{len(self._archive.filelist)}", msgspec.msgpack.encode(page))
