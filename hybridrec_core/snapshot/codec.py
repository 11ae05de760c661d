"""The snapshot container: a header, the size of the body, a MessagePack body, then compressed arrays.

Format 1 has only the header and the body.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest

from hybridrec_core.errors import InvalidInputError
from hybridrec_core.ranking.model import Model
from hybridrec_core.snapshot.arrays import ArrayDecoder, ArrayEncoder
from hybridrec_core.snapshot.conversion import from_stored_model, to_stored_model
from hybridrec_core.snapshot.derived import omit_derived_arrays, restore_derived_arrays
from hybridrec_core.snapshot.format_1 import StoredModelV1, migrate_format_1
from hybridrec_core.snapshot.schema import StoredModel

FORMAT_VERSION = 2
MAGIC = b"hybridrec"
HEADER = struct.Struct(f">{len(MAGIC)}sHQ")  # the magic, the format version, and the XXH3 hash of the rest
BODY_SIZE = struct.Struct(">Q")


class CorruptSnapshotError(InvalidInputError):
    """The bytes are not a complete snapshot that this version can read."""


class SnapshotParts(NamedTuple):
    """The content of a snapshot's container."""

    format_version: int
    body: memoryview
    frames: memoryview


def dump_snapshot(model: Model) -> bytes:
    """Serialize `model` in the current format, losslessly."""
    encoder = ArrayEncoder()
    body = msgspec.msgpack.encode(to_stored_model(omit_derived_arrays(model)), enc_hook=encoder.encode_array)
    return pack_snapshot(body, encoder.frames)


def load_snapshot(data: bytes) -> Model:
    """Deserialize a snapshot of any format up to `FORMAT_VERSION`.

    Raises CorruptSnapshotError, naming the cause, if the header, checksum, schema or features are wrong.
    """
    parts = unpack_snapshot(data)
    try:
        return restore_derived_arrays(from_stored_model(_decode_body(parts)))
    except (msgspec.DecodeError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise CorruptSnapshotError(str(error)) from error


def pack_snapshot(body: bytes, frames: Sequence[bytes]) -> bytes:
    """Return the snapshot, in the current format, of the MessagePack `body` and its arrays' `frames`."""
    chunks = [BODY_SIZE.pack(len(body)), body, *frames]
    checksum = xxh3_64()
    for chunk in chunks:
        checksum.update(chunk)
    return b"".join([HEADER.pack(MAGIC, FORMAT_VERSION, checksum.intdigest()), *chunks])  # releases the GIL


def unpack_snapshot(data: bytes) -> SnapshotParts:
    """Return views of the parts of `data`. Raises CorruptSnapshotError for a wrong header or checksum."""
    if len(data) < HEADER.size + BODY_SIZE.size or not data.startswith(MAGIC):
        raise CorruptSnapshotError("it is not a hybridrec snapshot")
    _, version, checksum = HEADER.unpack_from(data)
    if not 1 <= version <= FORMAT_VERSION:
        raise CorruptSnapshotError(f"its format is {version}, and this hybridrec reads 1 to {FORMAT_VERSION}")
    content = memoryview(data)[HEADER.size :]
    if xxh3_64_intdigest(content) != checksum:
        raise CorruptSnapshotError("its checksum is wrong")
    if version == 1:
        return SnapshotParts(version, body=content, frames=content[:0])
    body_stop = BODY_SIZE.size + BODY_SIZE.unpack_from(content)[0]
    return SnapshotParts(version, body=content[BODY_SIZE.size : body_stop], frames=content[body_stop:])


def _decode_body(parts: SnapshotParts) -> StoredModel:
    """Decode `parts` by the schema of their format, and migrate the result to the current one."""
    decode_array = ArrayDecoder(parts.frames).decode_array
    if parts.format_version == 1:
        return migrate_format_1(msgspec.msgpack.decode(parts.body, type=StoredModelV1, dec_hook=decode_array))
    return msgspec.msgpack.decode(parts.body, type=StoredModel, dec_hook=decode_array)
