"""The counters and cursors in each shard's `state` hash."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from hybridrec.store.connection import META, Store

type ChangelogName = Literal["users", "enrolled", "catalogue"]
type CounterName = Literal[
    "purchases",  # events held in histories
    "users",  # users who have a history, where merged ids are one user
    "tags",  # tag events applied
    "edits",  # item records whose content changed
    "serving_advance",  # how far changes of price, attributes and stock have moved the catalogue's changelog
    "erasures",  # users erased
    "read",  # events read from Kafka
    "read_ms",  # their summed delay, from the Kafka timestamp
    "refreshed",  # lists published because of an event
    "refresh_ms",  # their summed delay, from the event being stored
    "judged",  # purchases that the hit rate has evaluated
    "hits",
    "popular_hits",
]
BACKFILL_FIELDS = ("walk", "walk_end", "walked", "walk_started")  # the stored names of `Backfill`'s fields
BACKFILL_INPUTS_FIELD = "walk_inputs"
PENDING_COLD_STARTS_FIELD = "cold_pending"
DEAD_LETTER_PREFIX = "dead:"  # of the counter of each dead-letter code
MAX_DELAY_MS = 3_600_000  # the most that one event adds to a summed delay


class Backfill(NamedTuple):
    """One shard's progress in checking every published list against the current one."""

    cursor: int  # the changelog sequence number up to which users have been checked
    end: int  # the publisher's cursor when the backfill started
    model_version: int  # served when it started
    start_time_ms: int

    @property
    def is_complete(self) -> bool:
        return self.cursor >= self.end


@dataclass(frozen=True)
class StoreState:
    """The `state` hashes of all shards and of the meta shard, read in one round trip but not atomically."""

    shards: list[dict[str, str]]
    meta: dict[str, str]

    def sum_counter(self, name: CounterName) -> int:
        """Return the total of the counter `name` over all shards."""
        return sum(self._get_integers(name))

    def get_changelog_heads(self, changelog: ChangelogName) -> list[int]:
        """Return the latest sequence number of `changelog` in each shard."""
        return self._get_integers(f"{changelog}_changed")

    @property
    def publisher_ids(self) -> list[str]:
        """For each shard, the transactional id of its publisher session; "" if it never had one."""
        return [fields.get("publisher", "") for fields in self.shards]

    @property
    def publisher_cursors(self) -> list[int]:
        """For each shard, the sequence number in the user changelog up to which lists are published."""
        return self._get_integers("served")

    @property
    def pending_cursors(self) -> dict[int, int]:
        """The publisher's cursor in the user changelog, for each shard that has pending list updates."""
        cursors = self.publisher_cursors
        heads = self.get_changelog_heads("users")
        return {shard: cursor for shard, cursor in enumerate(cursors) if cursor < heads[shard]}

    @property
    def backfills(self) -> list[Backfill]:
        """Each shard's latest backfill."""
        columns = map(self._get_integers, BACKFILL_FIELDS)
        return [Backfill(*values) for values in zip(*columns, strict=True)]

    @property
    def backfill_inputs(self) -> list[str]:
        """For each shard, the fingerprint of its latest backfill's inputs; "" if they have changed since."""
        return [fields.get(BACKFILL_INPUTS_FIELD, "") for fields in self.shards]

    @property
    def pending_cold_start_counts(self) -> list[int]:
        """Counts by shard, whose sum is about how many cold-start records remain to be checked."""
        return self._get_integers(PENDING_COLD_STARTS_FIELD)

    @property
    def latest_model_version(self) -> int:
        """The version of the latest model; 0 before the first."""
        return int(self.meta.get("model", 0))

    @property
    def active_model_version(self) -> int:
        """The version to serve: the pinned model's, or else the latest."""
        return int(self.meta.get("pinned", self.latest_model_version))

    @property
    def is_pinned(self) -> bool:
        return "pinned" in self.meta

    @property
    def was_rebuilt(self) -> bool:
        """Whether the store has ever lost data, and read it again from Kafka."""
        return "rebuilt" in self.meta

    @property
    def dead_letter_counts(self) -> dict[str, int]:
        """The number of dead letters, by code."""
        return {
            name.removeprefix(DEAD_LETTER_PREFIX): int(count)
            for name, count in self.shards[0].items()
            if name.startswith(DEAD_LETTER_PREFIX)
        }

    def _get_integers(self, name: str) -> list[int]:
        """Return the field `name` of each shard, with 0 where it is absent."""
        return [int(fields.get(name, 0)) for fields in self.shards]


async def read_store_state(store: Store) -> StoreState:
    """Read the counters and cursors of every shard."""
    *shards, meta = await store.read_hashes("state", [*store.shards, META])
    return StoreState(shards, meta)
