"""A snapshot's body as plain dicts and lists, for tests to compare and to edit."""

import msgspec
import numpy as np

from hybridrec_core.numeric.arrays import CsrMatrix
from hybridrec_core.snapshot.conversion import to_stored_model


def encode_uncompressed_array(value):
    """Encode an array as format 1 does, which is also valid in the current format."""
    if isinstance(value, CsrMatrix):
        return [value.data, value.indices, value.indptr, value.shape]
    if isinstance(value, np.generic):
        return value.item()
    return [value.dtype.str, value.shape, value.tobytes()]


def dump_body(model):
    """Return every stored field of `model`, with no array compressed or omitted."""
    encoded_body = msgspec.msgpack.encode(to_stored_model(model), enc_hook=encode_uncompressed_array)
    return msgspec.msgpack.decode(encoded_body)
