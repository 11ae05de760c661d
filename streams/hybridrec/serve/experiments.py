"""Experiments: assigning users to arms, and reporting what each arm's users have bought."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate

import numpy as np

from hybridrec.domain.confidence import (
    ERROR_RATE,
    ArmSamples,
    clip_estimate,
    estimate_difference,
    estimate_metric,
    find_winners,
    has_sample_ratio_mismatch,
    summarize_arm,
)
from hybridrec.domain.experiments import METRIC_NAMES, ArmResult, ExperimentResult, Experiments, Outcomes
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.runtime.tasks import record_heartbeat
from hybridrec.serve.follower import StateFollower
from hybridrec.serve.outcomes import compute_outcomes
from hybridrec.settings import Experiment
from hybridrec.store.changelog import ChangelogPage, ChangelogReader
from hybridrec.store.connection import Store, hash_id
from hybridrec.store.enrollments import Enrollment, read_participant, read_participants, write_enrollment
from hybridrec.store.revenue import read_ledgers

SYNC_INTERVAL_SECONDS = 2
INITIAL_ROW_COUNT = 1024
# An arm's number is its index in the experiment's `arms` plus 1, and 0 is no arm.
OUTCOME_DTYPE = np.dtype([("arm_number", np.uint8), ("purchase_count", np.int32), ("revenue", np.float64)])


def select_arm(name: str, experiment: Experiment, user: str) -> str:
    """Return the arm that a stable hash gives `user` in the experiment `name`, in any order of its arms."""
    arms, shares = zip(*sorted(experiment.shares.items()), strict=True)
    position = hash_id(f"{name}:{user}") / 2**64
    return str(arms[bisect_right(list(accumulate(shares[:-1])), position)])


async def enroll_user(store: Store, name: str, experiment: Experiment, user: str) -> str:
    """Return the arm of `user` in the experiment `name`, and record it at their first request.

    Merged ids share the arm of their earliest request. Raises `Problem` if Redis fails.
    """
    participant = await read_participant(store, user)
    if enrollment := participant.find_enrollment(name, experiment.arms):
        return enrollment.arm
    root = participant.users[0]
    enrollment = Enrollment(name, select_arm(name, experiment, root), time.time_ns() // 10**6)
    return await write_enrollment(store, root, enrollment, experiment.arms)


class ExperimentTracker:
    """Each enrolled person's outcome in each experiment, in memory, kept current from the changelogs."""

    def __init__(self, store: Store, follower: StateFollower, scheduler: Scheduler) -> None:
        self._store = store
        self._follower = follower
        self._scheduler = scheduler
        self._experiments = store.settings.experiments
        self._lock = asyncio.Lock()
        self._enrolled_reader = ChangelogReader("enrolled", store.shards, "ids")
        self._user_reader: ChangelogReader | None = None
        self._rows_by_hash: dict[int, int] = {}  # of each person's root
        self._user_ids: list[str] = []  # by row; "" for a person who has been removed
        self._outcomes = np.zeros((INITIAL_ROW_COUNT, len(self._experiments)), OUTCOME_DTYPE)

    async def follow_store(self) -> None:
        """Read changes until cancelled, so that a report has little left to read."""
        while True:
            record_heartbeat()
            async with self._lock:
                await self._sync_outcomes()
            await self._scheduler.wait_for_tick(SYNC_INTERVAL_SECONDS)

    async def build_report(self) -> Experiments:
        """Catch up with the store, and return the results of every configured experiment."""
        async with self._lock:
            await self._sync_outcomes()
            results = await asyncio.to_thread(self._build_results)
        return Experiments(experiments=results, confidence=1 - ERROR_RATE)

    def _build_results(self) -> list[ExperimentResult]:
        """Return the result of each experiment. It blocks."""
        results = []
        for outcomes, (name, experiment) in zip(self._outcomes.T, self._experiments.items(), strict=True):
            samples = {}
            for arm_number, arm in enumerate(experiment.arms, 1):
                is_in_arm = outcomes["arm_number"] == arm_number
                samples[arm] = summarize_arm(
                    outcomes["purchase_count"][is_in_arm], outcomes["revenue"][is_in_arm]
                )
            results.append(build_result(name, experiment, samples))
        return results

    async def _sync_outcomes(self) -> None:
        """Update everyone who has enrolled or changed since the last call."""
        if not self._experiments:
            return
        store_state = await self._follower.sync_state()
        if self._user_reader is None:  # the other changelog names everyone who matters so far
            self._user_reader = ChangelogReader("users", self._store.shards, "ids")
            self._user_reader.skip_pages(store_state)
        for reader in (self._enrolled_reader, self._user_reader):
            async for page in reader.poll_pages(self._store, store_state):
                await self._update_users(self._list_changed_users(page))
                record_heartbeat()
                await self._scheduler.yield_to_requests()

    def _list_changed_users(self, page: ChangelogPage) -> list[str]:
        """Return the ids in `page`, with those of its erased users who have a row."""
        erased_rows = (self._rows_by_hash.get(user_hash) for user_hash in page.erased_hashes)
        return [*page.values, *(self._user_ids[row] for row in erased_rows if row is not None)]

    async def _update_users(self, users: Iterable[str]) -> None:
        """Recompute the row of each person who has one of `users` as an id."""
        participants = await read_participants(self._store, users)
        enrolled = [participant for participant in participants if participant.enrollments]
        ledgers = await read_ledgers(self._store, [participant.users for participant in enrolled])
        for participant in participants:
            for user in participant.users[1:] if participant.enrollments else participant.users:
                self._remove_row(user)
        rows = [self._allocate_row(participant.users[0]) for participant in enrolled]
        for column, (name, experiment) in enumerate(self._experiments.items()):
            arm_numbers = {arm: number for number, arm in enumerate(experiment.arms, 1)}
            enrollments = [participant.find_enrollment(name, experiment.arms) for participant in enrolled]
            start_times_ms = np.array([entry.time_ms if entry else np.inf for entry in enrollments])
            purchase_counts, revenues = compute_outcomes(ledgers, start_times_ms, self._get_product)
            outcomes = self._outcomes[:, column]
            outcomes["arm_number"][rows] = [arm_numbers[entry.arm] if entry else 0 for entry in enrollments]
            outcomes["purchase_count"][rows] = purchase_counts
            outcomes["revenue"][rows] = revenues

    def _get_product(self, item_key: int) -> str | int:
        """Return the id of the product that `item_key` counts for; the key itself if it has just arrived."""
        replica = self._follower.replica
        item_id = replica.item_ids_by_key.get(item_key)
        return item_key if item_id is None else replica.catalogue.get_product_id(item_id)

    def _allocate_row(self, user: str) -> int:
        """Return the row of `user`, appending one if there is none."""
        row = self._rows_by_hash.setdefault(hash_id(user), len(self._user_ids))
        if row == len(self._user_ids):
            self._user_ids.append(user)
        if row == len(self._outcomes):
            self._outcomes = np.concatenate([self._outcomes, np.zeros_like(self._outcomes)])
        return row

    def _remove_row(self, user: str) -> None:
        if (row := self._rows_by_hash.pop(hash_id(user), None)) is not None:
            self._user_ids[row] = ""
            self._outcomes[row] = 0


def build_result(name: str, experiment: Experiment, samples: Mapping[str, ArmSamples]) -> ExperimentResult:
    """Return the result of the experiment `name`, from the `samples` of each of its arms, in their order."""
    shares = experiment.shares
    user_counts = {arm: arm_samples["conversion"].size for arm, arm_samples in samples.items()}
    control = next(iter(samples))
    arms = []
    for arm, arm_samples in samples.items():
        differences = {
            metric: estimate_difference(arm_samples[metric], samples[control][metric], len(samples))
            for metric in METRIC_NAMES
        }
        differences["conversion"] = clip_estimate(differences["conversion"], -1, 1)
        arms.append(
            ArmResult(
                arm=arm,
                scenario=experiment.arms[arm],
                users=user_counts[arm],
                expected_share=shares[arm],
                difference=None if arm == control else Outcomes(**differences),
                **{metric: estimate_metric(metric, arm_samples[metric]) for metric in METRIC_NAMES},
            )
        )
    warnings = []
    has_mismatch = has_sample_ratio_mismatch(list(user_counts.values()), list(shares.values()))
    if has_mismatch:
        total_count = sum(user_counts.values())
        sizes = (
            f"{arm} has {count / total_count:.1%}, not {shares[arm]:.1%}"
            for arm, count in user_counts.items()
        )
        warnings.append(
            f"Sample ratio mismatch: of the users, {'; '.join(sizes)}. The arms are not comparable. "
            "If `arms` or `split` has changed, start a new experiment under another name."
        )
    winners = {} if has_mismatch else find_winners(samples)
    winning_arms = set(winners.values())
    return ExperimentResult(
        experiment=name,
        arms=arms,
        winner=winning_arms.pop() if len(winning_arms) == 1 else None,
        winners=winners,
        sample_ratio_mismatch=has_mismatch,
        warnings=warnings,
    )
