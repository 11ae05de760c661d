"""Child processes that cannot outlive their parent, and the ports that they listen on."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Self

from hybridrec.errors import Problem

GUARD_SCRIPT_PATH = Path(__file__).with_name("guard.sh")
STARTUP_TIMEOUT_SECONDS = 120
PORT_POLL_INTERVAL_SECONDS = 0.05
LOG_TAIL_LENGTH = 600  # characters of a log that an error message quotes

# Below the ephemeral range, where any outgoing connection could take a port before its server binds it.
PORT_RANGE = range(10_000, 32_768)


class Process:
    """A child process, which is terminated when the context exits or the parent dies."""

    def __init__(
        self, name: str, command: Sequence[object], log_path: Path | None, env: Mapping[str, str] = {}
    ) -> None:
        """Start `command`.

        Args:
            name: What error messages call the process.
            log_path: The file that its output is appended to. With None it inherits the parent's streams.
            env: Variables to set in addition to the parent's.
        """
        self.name = name
        self.log_path = log_path
        with log_path.open("a") if log_path else nullcontext() as log_file:
            self.child = subprocess.Popen(
                ["/bin/sh", GUARD_SCRIPT_PATH, *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=os.environ | dict(env),
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Terminate the process and wait for it. It gets SIGTERM, then SIGKILL after 10 seconds."""
        assert self.child.stdin
        self.child.stdin.close()
        self.child.wait()

    def check_running(self) -> None:
        """Raise a `Problem`, with the end of the log, if the process has exited."""
        if self.child.poll() is None:
            return
        message = f"{self.name} ended with status {self.child.returncode}"
        if self.log_path:
            log_tail = self.log_path.read_text(errors="replace")[-LOG_TAIL_LENGTH:]
            message += f"; see {self.log_path}, which ends:\n{log_tail}"
        raise Problem(message)

    def wait_for_port(self, host: str, port: int) -> None:
        """Block until `host`:`port` accepts a connection. Raise a `Problem` on exit or timeout."""
        for _ in range(round(STARTUP_TIMEOUT_SECONDS / PORT_POLL_INTERVAL_SECONDS)):
            self.check_running()
            with suppress(OSError), socket.create_connection((host, port), timeout=1):
                return
            time.sleep(PORT_POLL_INTERVAL_SECONDS)
        raise Problem(
            f"{self.name} did not open port {port} in {STARTUP_TIMEOUT_SECONDS} seconds; see {self.log_path}"
        )


def find_free_port() -> int:
    """Return a loopback TCP port that is unused at this moment, and that no recent call has returned."""
    for port in islice(_get_port_cycle(os.getpid()), len(PORT_RANGE)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise Problem(f"no port from {PORT_RANGE.start} to {PORT_RANGE.stop - 1} is free")


@cache
def _get_port_cycle(process_id: int) -> Iterator[int]:
    """Return the endless sequence of ports that one process tries, from a random start."""
    return islice(cycle(PORT_RANGE), secrets.randbelow(len(PORT_RANGE)), None)


def require_free_port(host: str, port: int, *, server_name: str, flag: str) -> None:
    """Raise a `Problem` that names `server_name` and the `flag` to change, unless `port` can be bound."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise Problem(
            f"{server_name} cannot use port {port} on {host} ({os.strerror(error.errno or 0)}): "
            f"stop what is listening there, or choose another with {flag}"
        ) from error
