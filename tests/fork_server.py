"""Runs `hybridrec` commands as forks of a process that has already imported the package.

Importing it and loading its kernels takes two CPU seconds, which hundreds of workers and commands would each
repeat. A fork is a process of its own, with its own environment, signals and exit code. The tests of `up`,
`demo`, the examples, the image, the file commands and the faults start new interpreters instead.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from hybridrec.cli import main
from hybridrec.local.process import Process

STOP_TIMEOUT_SECONDS = 10

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fork_preload"], on_error="fail")


class ForkedCommand:
    """A running command, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, env, stdout_path, stderr_path):
        """Start `hybridrec` with `arguments` and the extra variables `env`; its output goes to files."""
        self.args = ["hybridrec", *map(str, arguments)]
        stdout_path.touch()
        stderr_path.touch()
        self._process = _context.Process(
            target=_run_main, args=(self.args, os.environ | env, stdout_path, stderr_path)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkedWorker(Process):
    """A worker with `settings`, which logs to `log_path`."""

    def __init__(self, settings, log_path):
        self.name = "a worker"
        self.log_path = log_path
        self.child = ForkedCommand(["worker"], settings.environment, log_path, log_path)

    def stop(self):
        self.child.terminate()
        self.child.send_signal(signal.SIGCONT)
        try:
            self.child.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()


def run_forked_command(arguments, env, timeout_seconds):
    """Run `hybridrec` with `arguments` and the extra variables `env`, and return the CompletedProcess."""
    with tempfile.TemporaryDirectory() as directory:
        stdout_path = Path(directory, "stdout")
        stderr_path = Path(directory, "stderr")
        command = ForkedCommand(arguments, env, stdout_path, stderr_path)
        try:
            exit_code = command.wait(timeout_seconds)
        finally:
            command.kill()
        return subprocess.CompletedProcess(
            command.args, exit_code, stdout_path.read_text(), stderr_path.read_text()
        )


def _run_main(argv, environment, stdout_path, stderr_path):
    """In the fork: adopt the environment and the output files, and run the command."""
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in ((sys.stdout, stdout_path), (sys.stderr, stderr_path)):
        with path.open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
    # The sentinel reaches end of file if the test process dies. That kills even a paused worker.
    subprocess.run(
        ["/bin/sh", "-c", "exec 3<&0; (read -r _ <&3; kill -KILL 0) &"],
        stdin=multiprocessing.parent_process().sentinel,
        check=True,
    )
    sys.argv = argv
    main(prog_name="hybridrec")
