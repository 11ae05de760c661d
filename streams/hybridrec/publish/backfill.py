"""Scheduling backfills, which check every published list of a shard against the current inputs.

The inputs are the model, the catalogue, the eligible items and the settings. A shard stores their fingerprint
when a backfill starts. The publisher clears it before it publishes anything from other inputs, so that the
shard is checked again even after a crash, and even if the inputs return to what they were.
"""

from hybridrec.publish.session import PublisherSession
from hybridrec.runtime.clock import Clock
from hybridrec.serve.default_lists import ListPolicy
from hybridrec.store.publications import ShardProgress, write_list_publications
from hybridrec.store.state import Backfill, StoreState


class BackfillPlanner:
    """Maintains the stored backfills of one session's shards."""

    def __init__(self, session: PublisherSession, clock: Clock, settings_fingerprint: int) -> None:
        self._session = session
        self._clock = clock
        self._settings_fingerprint = settings_fingerprint
        self._stored_inputs: dict[int, str] = {}  # by owned shard; "" where a backfill is due

    def load_shards(self, store_state: StoreState, shards: list[int]) -> None:
        """Take the fingerprints of the owned `shards` from `store_state`, which must be up to date."""
        stored_inputs = store_state.backfill_inputs
        self._stored_inputs = {shard: stored_inputs[shard] for shard in shards}

    async def invalidate_shards(self, policy: ListPolicy) -> None:
        """Make a backfill due in each owned shard whose latest one started from another `policy`."""
        inputs = self._compute_inputs(policy)
        shards = [shard for shard, stored in self._stored_inputs.items() if stored not in ("", inputs)]
        if shards:
            await self._write_progress({shard: ShardProgress(backfill_inputs="") for shard in shards})
            self._stored_inputs |= dict.fromkeys(shards, "")

    async def get_next_backfill(
        self, store_state: StoreState, policy: ListPolicy
    ) -> tuple[int, Backfill] | None:
        """Return the shard to backfill next and its backfill, which is started if necessary; or None."""
        backfills = store_state.backfills
        shard = select_shard(backfills, self._stored_inputs)
        if shard is None:
            return None
        if not backfills[shard].is_complete:
            return shard, backfills[shard]
        backfill = Backfill(
            cursor=0,
            end=store_state.publisher_cursors[shard],  # the users after it are pending anyway
            model_version=policy.state.model.version,
            start_time_ms=int(self._clock.get_epoch_seconds() * 1000),
        )
        inputs = self._compute_inputs(policy)
        await self._write_progress({shard: ShardProgress(backfill=backfill, backfill_inputs=inputs)})
        self._stored_inputs[shard] = inputs
        return shard, backfill

    def _compute_inputs(self, policy: ListPolicy) -> str:
        return f"{policy.fingerprint:x}-{self._settings_fingerprint:x}"

    async def _write_progress(self, progress: dict[int, ShardProgress]) -> None:
        await write_list_publications(self._session.store, self._session.transactional_id, {}, progress)


def select_shard(backfills: list[Backfill], inputs_by_shard: dict[int, str]) -> int | None:
    """Return the shard of `inputs_by_shard` to backfill next; None if no backfill is running or due.

    A backfill in progress is completed first, even if its inputs have changed. Then comes the due shard that
    has waited longest, so that inputs that change all the time starve none.
    """
    shards = [
        shard for shard, inputs in inputs_by_shard.items() if not (inputs and backfills[shard].is_complete)
    ]
    return min(
        shards, key=lambda shard: (backfills[shard].is_complete, backfills[shard].start_time_ms), default=None
    )
