"""Files that appear only once they are complete."""

import os
import stat

import pytest

from hybridrec.store.atomic_file import create_file_atomically


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_file_has_no_name_until_it_is_complete(tmp_path, monkeypatch, has_tmpfile):
    if not has_tmpfile:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # refused, as O_TMPFILE is on NFS
    path = tmp_path / "backup"
    path.write_bytes(b"old")
    with pytest.raises(KeyError), create_file_atomically(path) as file:
        file.write(b"partial")
        raise KeyError
    assert path.read_bytes() == b"old"

    with create_file_atomically(path) as file:
        file.write(b"new")
        assert list(tmp_path.iterdir()) == [path]
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
