"""The `hybridrec` command without the offset check in its Lua scripts: a negative control for the oracle."""

from hashlib import sha1

from hybridrec.cli import main
from hybridrec.store import connection

OFFSET_CHECK = "~= expected then return false end"
load_original_script = connection._load_script


def load_unchecked_script(name):
    """Return the source and digest of the script `name`, changed to accept any offset checkpoint."""
    source, _ = load_original_script(name)
    assert OFFSET_CHECK in source
    source = source.replace(OFFSET_CHECK, "~= expected then end")
    return source, sha1(source.encode()).hexdigest()


if __name__ == "__main__":
    connection._load_script = load_unchecked_script
    main()
