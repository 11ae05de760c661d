"""Writing a file that has no name until it is complete, so that even SIGKILL leaves no partial copy."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

OWNER_ONLY_MODE = 0o600


@contextmanager
def create_file_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file to write, which replaces `path` if the context exits normally.

    Only its owner can read it. Where O_TMPFILE is unsupported, as on macOS and NFS, the finished file is
    copied to a hidden name first, and only a kill during that copy leaves one behind.
    """
    staging_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with _open_unnamed_file(path.parent) as file:
        yield file
        file.flush()
        try:
            _name_file(file, staging_path)
            with staging_path.open("rb") as staged_file:
                os.fsync(staged_file)
            staging_path.replace(path)
        finally:
            staging_path.unlink(missing_ok=True)


def _open_unnamed_file(directory: Path) -> IO[bytes]:
    """Return a new file on the file system of `directory`, which vanishes when it is closed."""
    try:
        return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_RDWR, OWNER_ONLY_MODE), "w+b")
    except AttributeError, OSError:
        return tempfile.TemporaryFile(dir=directory)  # it can never be linked


def _name_file(file: IO[bytes], path: Path) -> None:
    """Link the unnamed `file` at `path`, or copy it there if it cannot be linked."""
    try:
        os.link(f"/proc/self/fd/{file.fileno()}", path, follow_symlinks=True)
    except OSError:
        path.touch(OWNER_ONLY_MODE, exist_ok=False)
        file.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
