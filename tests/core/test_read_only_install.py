"""Kernels work where Numba can write no cache."""

import os
import subprocess
import sys

SOURCE = """
from hybridrec_core.numeric.parallel import kernel

@kernel
def double(value):
    return 2 * value

print(double(21))
"""


def test_kernel_runs_without_a_writable_directory(tmp_path):
    # No directory can be made where a file is, even by root, whom permissions would not stop.
    blocker_path = tmp_path / "__pycache__"
    blocker_path.touch()
    script_path = tmp_path / "script.py"
    script_path.write_text(SOURCE)
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker_path))
    assert subprocess.check_output([sys.executable, script_path], env=environment, text=True) == "42\n"
