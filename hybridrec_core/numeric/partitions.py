"""Data partitioned by user, and map-reduce operations that run where each partition is stored."""

from collections.abc import Callable, Sequence
from typing import Any


class PerPartition(tuple[Any, ...]):
    """An argument with one value for each partition; a mapped function receives only its partition's."""


class Partitions[Partition]:
    """Partitions in this process. A subclass may store them on other machines.

    Each `map_*` method calls `function(partition, *arguments)` once per partition. `function` may
    mutate its partition, and nothing else.
    """

    def __init__(self, partitions: Sequence[Partition]) -> None:
        self.partitions = partitions

    def __len__(self) -> int:
        return len(self.partitions)

    def map_collect[Result](self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Return the results to the caller, in partition order."""
        return [
            function(partition, *select_arguments(arguments, index))
            for index, partition in enumerate(self.partitions)
        ]

    def map_partitions[Result](self, function: Callable[..., Result], *arguments: Any) -> Partitions[Result]:
        """Return the results as new partitions, each stored where it was computed."""
        return Partitions(self.map_collect(function, *arguments))

    def map_sum[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return the sum of the results; tuples are summed field by field."""
        return _sum_results(self.map_collect(function, *arguments))  # type: ignore[no-any-return]

    def make_seeds(self, *entropy: int) -> PerPartition:
        """Return a distinct random seed for each partition: `entropy` followed by the partition index."""
        return PerPartition([*entropy, index] for index in range(len(self)))


def select_arguments(arguments: Sequence[Any], partition_index: int) -> list[Any]:
    """Return `arguments` with each `PerPartition` replaced by its value at `partition_index`."""
    return [
        argument[partition_index] if isinstance(argument, PerPartition) else argument
        for argument in arguments
    ]


def _sum_results(results: Sequence[Any]) -> Any:
    if isinstance(results[0], tuple):
        return tuple(map(_sum_results, zip(*results, strict=True)))
    return sum(results[1:], results[0])
