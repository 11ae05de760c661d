"""The workers under fault injection, and their faults."""

import random
import signal
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from harness import LOOPBACK, wait_until
from hybridrec.local.process import Process, find_free_port

UNCHECKED_WORKER_PATH = Path(__file__).with_name("unchecked_worker.py")
PAUSE_RANGE_SECONDS = (7, 12)  # longer than a worker's sessions and its lease last


class Worker(NamedTuple):
    process: Process
    http_port: int


class WorkerPool:
    """Starts the workers of a deployment, which stops them. Each of FAULTS is a method.

    Attributes:
        workers: The workers that have not been killed or removed, oldest first.
    """

    FAULTS = ("kill_worker", "kill_trainer", "pause_worker", "pause_trainer", "add_or_remove_worker")

    def __init__(self, deployment, store, *, seed, worker_count, check_offsets):
        """Without `check_offsets`, workers write batches whatever the stored offset checkpoints are."""
        self._deployment = deployment
        self._store = store
        self._rng = random.Random(seed)
        self._program = ["-m", "hybridrec"] if check_offsets else ["-P", UNCHECKED_WORKER_PATH]
        self._resume_timers = []
        self.workers = [self._start_worker() for _ in range(worker_count)]

    def wait_until_serving(self):
        """Wait until every worker listens for HTTP, and send the deployment's requests to the newest."""
        for worker in self.workers:
            worker.process.wait_for_port(LOOPBACK, worker.http_port)
        self._deployment.update_settings(http_port=self.workers[-1].http_port)

    def wait_until_resumed(self):
        """Wait until no worker is paused."""
        for timer in self._resume_timers:
            timer.join()

    def find_trainer(self):
        """Return the worker that holds the trainer's lease, or None."""
        token = self._store.find_primary("meta").client.get(self._store.build_key("meta", "trainer")) or ""
        holders = (worker for worker in self.workers if token.startswith(f"{worker.process.child.pid} "))
        return next(holders, None)

    def kill_worker(self, worker=None, *, replace=True):
        """Kill `worker`, or a random one, and start another if `replace`."""
        worker = worker or self._rng.choice(self.workers)
        worker.process.check_running()
        if replace:
            self.workers.append(self._start_worker())
        self.workers.remove(worker)
        worker.process.child.kill()

    def kill_trainer(self):
        self.kill_worker(wait_until(self.find_trainer))

    def pause_worker(self, worker=None):
        """Send SIGSTOP to `worker`, or a random one. It resumes in the background."""
        child = (worker or self._rng.choice(self.workers)).process.child
        child.send_signal(signal.SIGSTOP)
        timer = threading.Timer(self._rng.uniform(*PAUSE_RANGE_SECONDS), child.send_signal, [signal.SIGCONT])
        self._resume_timers.append(timer)
        timer.start()

    def pause_trainer(self):
        self.pause_worker(wait_until(self.find_trainer))

    def add_or_remove_worker(self):
        """Terminate the oldest worker if there are more than two, and otherwise start one."""
        if len(self.workers) > 2:
            self.workers.pop(0).process.child.terminate()
        else:
            self.workers.append(self._start_worker())

    def _start_worker(self):
        settings = self._deployment.settings.model_copy(update={"http_port": find_free_port()})
        command = [sys.executable, *self._program, "worker"]
        process = Process("worker", command, self._deployment.log_path, settings.environment)
        return Worker(self._deployment.enter_context(process), settings.http_port)
