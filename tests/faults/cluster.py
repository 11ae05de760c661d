"""A fault-injection cluster: several workers under steady traffic, on the servers of `run_servers`."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime

from faults.kafka_faults import KafkaFaults
from faults.redis_faults import RedisFaults
from faults.store_reader import SHARD_COUNT, StoreReader
from faults.traffic import TrafficGenerator
from faults.workers import WorkerPool
from harness import Deployment, wait_until
from hybridrec import Settings
from hybridrec.local.process import find_free_port

FAST_TRAINING_SETTINGS = {"model": "relevance", "tastes": 8, "sweeps": 6, "threads": 1, "train_every": 5}
FIRST_MODEL_TIMEOUT_SECONDS = 600  # a first run compiles the kernels
# The faults of one sequence follow each other, and the sequences run concurrently.
FAULT_SEQUENCES = (KafkaFaults.FAULTS, WorkerPool.FAULTS + RedisFaults.FAULTS)


class FaultCluster(ExitStack):
    """Runs its workers and its traffic while the context is open.

    Attributes:
        deployment: Drives the cluster through its public interfaces.
        store: A StoreReader of the deployment.
        fault_counts: How many times each fault has been injected.
    """

    def __init__(
        self,
        servers,
        directory,
        *,
        seed,
        large_shard_user_count,
        events_per_second,
        worker_count=3,
        check_offsets=True,
        **overrides,
    ):
        """Without `check_offsets`, workers ignore the stored offset checkpoints. `overrides` are settings."""
        super().__init__()
        settings = Settings(
            kafka=servers.kafka.address,
            redis=servers.redis_url,
            http_port=find_free_port(),
            shards=SHARD_COUNT,
            **FAST_TRAINING_SETTINGS | overrides,
        )
        self.fault_counts = Counter()
        self.store = StoreReader(servers.redis, settings.name)
        self._rng = random.Random(seed)
        with ExitStack() as cleanup:
            cleanup.push(self)
            self.deployment = deployment = self.enter_context(Deployment(settings, directory))
            self.worker_pool = WorkerPool(
                deployment, self.store, seed=seed, worker_count=worker_count, check_offsets=check_offsets
            )
            self.callback(self.worker_pool.wait_until_resumed)
            self.kafka_faults = KafkaFaults(servers, deployment, self.worker_pool, seed=seed)
            self.redis_faults = RedisFaults(servers, deployment, self.store, self.worker_pool, seed=seed)
            self.worker_pool.wait_until_serving()
            deployment.wait_for_zero_lag()  # the workers have created the topics
            self.traffic = TrafficGenerator(
                deployment,
                seed=seed,
                large_shard_user_count=large_shard_user_count,
                events_per_second=events_per_second,
            )
            self.enter_context(self.traffic)
            cleanup.pop_all()

    def wait_for_first_model(self):
        wait_until(lambda: self.deployment.read_values("models"), FIRST_MODEL_TIMEOUT_SECONDS)

    def inject_fault(self, fault):
        """Wait until every shard ingests purchases, and then inject `fault`, one of FAULT_SEQUENCES."""
        injectors = (self.worker_pool, self.kafka_faults, self.redis_faults)
        injector = next(injector for injector in injectors if fault in injector.FAULTS)
        wait_start_time = time.monotonic()
        self.store.wait_for_ingest()
        with self.deployment.log_path.open("a") as log_file:  # among the workers' messages
            waited_seconds = time.monotonic() - wait_start_time
            print(f"{datetime.now():%F %T} FAULT {fault}, after {waited_seconds:.1f} s", file=log_file)
        getattr(injector, fault)()
        self.fault_counts[fault] += 1

    def inject_all_faults(self):
        """Inject each fault once. Each of FAULT_SEQUENCES has a thread, and a seeded random order."""
        has_failed = threading.Event()

        def inject_sequence(faults):
            try:
                for fault in faults:
                    if not has_failed.is_set():
                        self.inject_fault(fault)
            except BaseException:
                has_failed.set()
                raise

        sequences = [self._rng.sample(faults, len(faults)) for faults in FAULT_SEQUENCES]
        with ThreadPoolExecutor() as executor:
            list(executor.map(inject_sequence, sequences))

    def stop_traffic(self):
        """Stop the traffic, and wait until every worker runs and serves HTTP."""
        self.traffic.stop_producing()
        self.worker_pool.wait_until_resumed()
        self.worker_pool.wait_until_serving()
