"""What `merge` events mean, for the store and for files alike, whatever their order of arrival."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Merge(NamedTuple):
    """An edge from the visitor `user` to `into`. Merges sort in order of precedence."""

    time_ms: int
    user: str
    into: str


def select_parents(merges: Iterable[Merge]) -> dict[str, str]:
    """Return the user that each visitor is merged into.

    A visitor's earliest merge wins, among those that close no cycle with earlier ones.
    """
    parents: dict[str, str] = {}
    shortcuts: dict[str, str] = {}
    for _, user, into in sorted(merges):
        if user not in parents and (root := find_root(shortcuts, into)) != user:
            parents[user] = into
            shortcuts[user] = root
    return parents


def find_root(ancestors: dict[str, str], user: str) -> str:
    """Return the last user of the chain of `ancestors` from `user`, and point that chain directly at them."""
    chain = []
    while user in ancestors:
        chain.append(user)
        user = ancestors[user]
    ancestors.update(dict.fromkeys(chain, user))
    return user


def resolve_aliases(
    merges: Iterable[Merge], cutoffs_ms: Mapping[str, int]
) -> tuple[dict[str, str], dict[str, int]]:
    """Apply erasures to `merges`, as the store does.

    A visitor inherits the cutoff of the user that they are merged into, and a cutoff erases the visitor's
    merges up to that time.

    Args:
        cutoffs_ms: For each erased user, the time of their latest `forget`.

    Returns:
        The user whom each merged visitor's events count for, and `cutoffs_ms` with the inherited ones.
    """
    cutoffs_ms = dict(cutoffs_ms)
    while True:
        merges = [merge for merge in merges if merge.time_ms > cutoffs_ms.get(merge.user, -1)]
        parents = select_parents(merges)
        inherited_cutoffs_ms = {
            user: cutoffs_ms[into]
            for user, into in parents.items()
            if cutoffs_ms.get(into, -1) > cutoffs_ms.get(user, -1)
        }
        if not inherited_cutoffs_ms:
            return {user: find_root(parents, user) for user in list(parents)}, cutoffs_ms
        cutoffs_ms |= inherited_cutoffs_ms
