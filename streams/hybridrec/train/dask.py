"""Training on a Dask cluster: each Dask worker holds one partition, and runs the functions mapped over it.

Partitions are never replicated. If a worker is lost the training fails, and restarts on those that remain.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, override

from threadpoolctl import threadpool_limits
lazy import distributed

from hybridrec.errors import Problem, UnreachableError
from hybridrec_core.numeric.partitions import Partitions, select_arguments

EMPTY_PARTITION_KEY = 0
CONNECT_TIMEOUT_SECONDS = 5
ACTOR_TIMEOUT_SECONDS = 60
LIVENESS_INTERVAL_SECONDS = 2


# Dask traverses a list or a tuple to find futures, but sends these objects whole.
@dataclass
class _Request:
    partition_key: int
    function: Callable[..., Any]
    arguments: list[Any]
    result_key: int | None  # under which the worker stores the result, in place of returning it
    released_keys: list[int]  # of the partitions to delete first


@dataclass
class _Response:
    result: Any


class _PartitionActor:
    """The actor that holds the partitions on one Dask worker."""

    def __init__(self) -> None:
        self._partitions: dict[int, Any] = {EMPTY_PARTITION_KEY: None}

    def execute_request(self, request: _Request) -> _Response:
        """Call the request's function on its partition, and store or return the result."""
        for key in request.released_keys:
            self._partitions.pop(key, None)
        with threadpool_limits(1):
            result = request.function(self._partitions[request.partition_key], *request.arguments)
        if request.result_key is None:
            return _Response(result)
        self._partitions[request.result_key] = result
        return _Response(None)


class DaskCluster:
    """The Dask workers of one trainer. Every method blocks."""

    def __init__(self, client: Any, actors: dict[str, Any], max_workers: int) -> None:
        """`actors` holds a `_PartitionActor` proxy for each worker's address."""
        self.actors = actors
        self.key_sequence = itertools.count(EMPTY_PARTITION_KEY + 1)
        self.released_keys: list[int] = []
        self._client = client
        self._max_workers = max_workers

    @property
    def empty_partitions(self) -> Partitions[Any]:
        """A partition of None on each worker, from which to map others."""
        return _RemotePartitions(self, EMPTY_PARTITION_KEY)

    @property
    def has_unused_workers(self) -> bool:
        """Whether a worker has joined that could take a partition."""
        return len(self.actors) < min(len(self._client.nthreads()), self._max_workers)

    def execute_on_workers(
        self,
        partition_key: int,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        result_key: int | None,
    ) -> list[Any]:
        """Call `function(partition, *arguments)` on every worker, and return the results.

        With a `result_key`, each result stays on its worker under that key, and None is returned for it.

        Raises:
            UnreachableError: A worker was lost.
        """
        released_keys = self.released_keys.copy()
        del self.released_keys[: len(released_keys)]
        try:
            with self._client.as_current():
                futures = {
                    address: actor.execute_request(
                        _Request(
                            partition_key,
                            function,
                            select_arguments(arguments, index),
                            result_key,
                            released_keys,
                        )
                    )
                    for index, (address, actor) in enumerate(self.actors.items())
                }
            return [self._wait_for_result(address, future) for address, future in futures.items()]
        except (OSError, RuntimeError, KeyError) as error:
            raise UnreachableError(f"a Dask worker failed: {error!r}") from error

    def _wait_for_result(self, address: str, future: Any) -> Any:
        """Return the result in `future`, or raise TimeoutError once the worker at `address` is gone."""
        while True:
            try:
                return future.result(timeout=LIVENESS_INTERVAL_SECONDS).result
            except TimeoutError:
                if address not in self._client.nthreads():
                    raise


class _RemotePartitions(Partitions[Any]):
    """Partitions on Dask workers, which are deleted there after this object is garbage-collected."""

    def __init__(self, cluster: DaskCluster, key: int) -> None:
        super().__init__(list(cluster.actors))
        self._cluster = cluster
        self._key = key
        if key != EMPTY_PARTITION_KEY:
            weakref.finalize(self, cluster.released_keys.append, key)

    @override
    def map_collect[Result](self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        return self._cluster.execute_on_workers(self._key, function, arguments, result_key=None)

    @override
    def map_partitions[Result](self, function: Callable[..., Result], *arguments: Any) -> Partitions[Result]:
        result_key = next(self._cluster.key_sequence)
        self._cluster.execute_on_workers(self._key, function, arguments, result_key)
        return _RemotePartitions(self._cluster, result_key)


@contextmanager
def open_cluster(address: str, max_workers: int) -> Iterator[DaskCluster]:
    """Connect to the Dask scheduler at `address`, and start an actor on up to `max_workers`. It blocks."""
    if not find_spec("distributed"):
        raise Problem("training on Dask needs an extra: install hybridrec again as hybridrec[dask]")

    client_class: Any = distributed.Client
    try:
        with client_class(
            address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False, direct_to_workers=True
        ) as client:
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
            actor_futures = {  # an actor lives as long as its future
                worker: client.submit(_PartitionActor, actor=True, workers=[worker], pure=False)
                for worker in sorted(client.nthreads())[:max_workers]
            }
            actors = {
                worker: future.result(ACTOR_TIMEOUT_SECONDS) for worker, future in actor_futures.items()
            }
            yield DaskCluster(client, actors, max_workers)
    except OSError as error:
        raise UnreachableError(f"cannot reach Dask workers through {address}: {error}") from error
