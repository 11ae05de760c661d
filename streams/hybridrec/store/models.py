"""Model snapshots and their records, training requests, and the choice of the model to serve."""

import asyncio
import uuid
from typing import NamedTuple

import msgspec

from hybridrec.domain.responses import ModelRecord, Models
from hybridrec.errors import ConflictError
from hybridrec.store.connection import META, Store
from hybridrec.store.coordination import TrainerLease, notify_workers, read_flags
from hybridrec.store.state import StoreState, read_store_state
from hybridrec_core.options import Options

CHUNK_BYTES = 2**20  # of a snapshot in one command, so that none blocks Redis
UPLOAD_TTL_SECONDS = 600
_decode_record = msgspec.json.Decoder(ModelRecord).decode


class DataVersion(msgspec.Struct, frozen=True, kw_only=True):
    """The size of the store's data at one moment, and the options to train on it with."""

    purchase_count: int = msgspec.field(name="purchases")
    tag_count: int = msgspec.field(name="tags")
    edit_count: int = msgspec.field(name="edits")
    erasure_count: int = msgspec.field(name="erasures")
    changelog_checksum: int = msgspec.field(name="changes")  # differs after any change that a model sees
    options_identity: str = msgspec.field(name="options")

    @property
    def event_count(self) -> int:
        """The total of purchases, tags and edits."""
        return self.purchase_count + self.tag_count + self.edit_count

    def needs_immediate_training(self, trained: DataVersion | None) -> bool:
        """Return whether a model is due at once, given the version that the latest was `trained` on.

        It is if there is no model yet, if some count has doubled, or if the options differ.
        """
        if not trained:
            return self.purchase_count > 0
        count_pairs = (
            (self.purchase_count, trained.purchase_count),
            (self.tag_count, trained.tag_count),
            (self.edit_count, trained.edit_count),
        )
        has_doubled = any(current >= max(2 * previous, 1) for current, previous in count_pairs)
        return has_doubled or self.options_identity != trained.options_identity


class TrainingRequest(NamedTuple):
    """An operator's request to train now."""

    token: str  # the stored form

    @property
    def is_from_scratch(self) -> bool:
        """Whether the training must not warm-start from the latest model."""
        return self.token.startswith("afresh")


def get_data_version(store_state: StoreState, options: Options) -> DataVersion:
    """Return the version of the data in `store_state`, to be trained on with `options`."""
    heads = (*store_state.get_changelog_heads("users"), *store_state.get_changelog_heads("catalogue"))
    return DataVersion(
        purchase_count=store_state.sum_counter("purchases"),
        tag_count=store_state.sum_counter("tags"),
        edit_count=store_state.sum_counter("edits"),
        erasure_count=store_state.sum_counter("erasures"),
        changelog_checksum=(sum(heads) - store_state.sum_counter("serving_advance")) % 2**62,
        options_identity=options.identity,
    )


def get_trained_version(store_state: StoreState) -> DataVersion | None:
    """Return the version of the data that the latest model was trained on; None before the first."""
    if not store_state.latest_model_version:
        return None
    return msgspec.json.decode(store_state.meta["seen"], type=DataVersion)


def get_training_request(store_state: StoreState) -> TrainingRequest | None:
    """Return the pending training request, if there is one."""
    token = store_state.meta.get("train")
    return TrainingRequest(token) if token else None


async def request_training(store: Store, *, from_scratch: bool) -> None:
    """Ask the trainer to train now. Raise `ConflictError` if there are no purchases, or no trainer."""
    if not (await read_store_state(store)).sum_counter("purchases"):
        raise ConflictError("there are no purchases to learn from")
    if not (await read_flags(store)).has_trainer:
        raise ConflictError("no worker has the role `train`")
    mode = "afresh" if from_scratch else ""
    await store.execute_control_command("HSET", "state", "train", f"{mode} {uuid.uuid4().hex}")


async def complete_training_request(store: Store, request: TrainingRequest) -> None:
    """Clear `request`, unless a newer one has replaced it."""
    await store.run_meta_script("compare_and_set", "train", request.token, "")


async def publish_model(
    lease: TrainerLease, snapshot: bytes, record: ModelRecord, data_version: DataVersion
) -> bool:
    """Upload `snapshot` and make it the latest model. Return False if `lease` is no longer held."""
    upload_key = f"upload:{uuid.uuid4().hex}"
    chunk_count = await upload_snapshot(lease.store, upload_key, snapshot)
    snapshot_arguments = (record.model, upload_key, chunk_count, msgspec.json.encode(data_version))
    reply = await lease.store.run_meta_script(
        "record_training", lease.token, msgspec.json.encode(record), *snapshot_arguments
    )
    return bool(reply)


async def record_rejection(lease: TrainerLease, record: ModelRecord) -> None:
    """Store the `record` of a training whose model was rejected, if `lease` is still held."""
    await lease.store.run_meta_script("record_training", lease.token, msgspec.json.encode(record))


async def upload_snapshot(store: Store, key: str, snapshot: bytes) -> int:
    """Write `snapshot` to the list `key`, which expires unless it is persisted. Return the chunk count."""
    chunk_starts = range(0, len(snapshot), CHUNK_BYTES)
    for start in chunk_starts:
        chunk = snapshot[start : start + CHUNK_BYTES]
        await store.run_meta_script("append_chunk", key, chunk, UPLOAD_TTL_SECONDS)
    return len(chunk_starts)


async def download_snapshot(store: Store, version: int) -> bytes:
    """Return the snapshot of model `version`. It is empty or truncated if the model has been deleted."""
    chunks: list[bytes] = []
    while chunk := await store.execute_command("LINDEX", META, f"model:{version}", len(chunks)):
        chunks.append(chunk)
    return await asyncio.to_thread(b"".join, chunks)


async def read_model_record(store: Store, version: int) -> ModelRecord | None:
    """Return the record of model `version`, or None if that model is not stored."""
    encoded_record = await store.execute_command("HGET", META, "snapshots", version)
    return _decode_record(encoded_record) if encoded_record else None


async def list_models(store: Store) -> Models:
    """Return the stored models, the latest trainings, and which model is served."""
    store_state = await read_store_state(store)
    stored_models, trainings = await store.execute_commands(
        [("HVALS", META, "snapshots"), ("LRANGE", META, "trainings", 0, -1)]
    )
    return Models(
        in_use=store_state.active_model_version,
        pinned=store_state.is_pinned,
        training_asked=get_training_request(store_state) is not None,
        kept=sorted(map(_decode_record, stored_models), key=lambda record: record.model),
        trainings=list(map(_decode_record, trainings)),
    )


async def pin_model(store: Store, version: int | None) -> None:
    """Serve model `version` whatever is trained later or, for None, the latest model again.

    Raises:
        ConflictError: That model is not stored.
    """
    if version is None:
        await store.execute_command("HDEL", META, "state", "pinned")
    elif not await store.run_meta_script("pin_model", version):
        versions = ", ".join(str(record.model) for record in (await list_models(store)).kept)
        raise ConflictError(f"model {version} is not kept; these are: {versions or 'none'}")
    await notify_workers(store)


async def read_outbox_head(store: Store) -> bytes | None:
    """Return the oldest encoded training record that has not been sent to Kafka."""
    encoded_record: bytes | None = await store.execute_command("LINDEX", META, "announcements", 0)
    return encoded_record


async def remove_from_outbox(store: Store, encoded_record: bytes) -> None:
    """Remove a training record that Kafka has acknowledged from the outbox."""
    await store.execute_command("LREM", META, "announcements", 1, encoded_record)
