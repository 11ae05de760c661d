"""Keeping large intermediate results out of memory until they are needed."""

import pickle
from tempfile import SpooledTemporaryFile

MAX_MEMORY_BYTES = 200_000_000  # beyond this, the values are in a temporary file


class Spool[Value]:
    """A list that is written once and then read once. Close it to delete its file."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        self._value_count = 0

    def __len__(self) -> int:
        return self._value_count

    def close(self) -> None:
        self._file.close()

    def append_value(self, value: Value) -> None:
        """Store a copy of `value`."""
        pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
        self._value_count += 1

    def read_values(self) -> list[Value]:
        """Return the stored values, in order."""
        self._file.seek(0)
        return [pickle.load(self._file) for _ in range(self._value_count)]
