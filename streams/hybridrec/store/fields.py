"""Statistics of input fields: the names that ingest ignores, and the lengths of feature vectors."""

from collections.abc import Mapping
from itertools import chain

from hybridrec.store.connection import META, Store


async def count_ignored_fields(store: Store, counts: Mapping[str, int]) -> None:
    """Add `counts`, by `KIND.FIELD`. Beyond 200 distinct names, new ones are counted under `other`."""
    await store.run_meta_script("count_ignored_fields", *chain.from_iterable(counts.items()))


async def read_ignored_fields(store: Store) -> dict[str, int]:
    """Return about how many events had each ignored field, by `KIND.FIELD`."""
    (counts,) = await store.read_hashes("ignored_fields", [META])
    return {name: int(count) for name, count in counts.items()}


async def count_feature_lengths(store: Store, counts: Mapping[int, int]) -> int:
    """Add the `counts` of feature vectors received, by length. Return the commonest length so far."""
    return int(await store.run_meta_script("count_feature_lengths", *chain.from_iterable(counts.items())))
