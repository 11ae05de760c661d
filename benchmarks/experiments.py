"""False winners, coverage and power of an experiment's statistics, in simulation, read daily for 30 days.

Users enroll at a steady rate, and keep buying until the end. The servers are not involved.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybridrec.domain.confidence import summarize_arm
from hybridrec.domain.experiments import ExperimentResult
from hybridrec.serve.experiments import build_result
from hybridrec.settings import Experiment

DAY_COUNT = 30
PURCHASE_RATE = 0.15  # a user's mean purchases in the whole of DAY_COUNT days
RATE_SHAPE = 1  # of the gamma distribution of users' rates
FIRST_DAY_SHARE = 0.5  # of those purchases, which are on the day of enrollment
PARETO_INDEX = 1.5  # so that prices have a mean, and no variance


class Design(NamedTuple):
    """One simulated experiment. `lift` is the relative increase in the last arm's purchase rate."""

    user_count: int
    split: tuple[float, ...] = (1, 1)
    prices: str = "lognormal"
    lift: float = 0


def simulate_results(design: Design, seed: int) -> Iterator[ExperimentResult]:
    """Yield the result of one run of `design` at the end of each day."""
    rng = np.random.default_rng(seed)
    split = {str(index): weight for index, weight in enumerate(design.split)}
    experiment = Experiment(arms=dict.fromkeys(split, "external"), split=split)
    arm_sizes = rng.multinomial(design.user_count, list(experiment.shares.values()))
    samples_by_day: list[dict] = [{} for _ in range(DAY_COUNT)]
    for index, (arm, size) in enumerate(zip(split, arm_sizes, strict=True)):
        rate = PURCHASE_RATE * (1 + design.lift * (index == len(split) - 1))
        enrolled_counts = rng.multinomial(size, [1 / DAY_COUNT] * DAY_COUNT).cumsum()
        buyers = np.repeat(np.arange(size), rng.poisson(rng.gamma(RATE_SHAPE, rate / RATE_SHAPE, size)))
        delays = rng.integers(0, DAY_COUNT, len(buyers)) * (rng.random(len(buyers)) > FIRST_DAY_SHARE)
        days = np.searchsorted(enrolled_counts, buyers, side="right") + delays
        if design.prices == "pareto":
            prices = 10 * (1 + rng.pareto(PARETO_INDEX, len(buyers)))
        else:
            prices = rng.lognormal(3, 1, len(buyers))
        purchase_counts = np.zeros(size)
        revenues = np.zeros(size)
        for day, enrolled_count in enumerate(enrolled_counts):
            np.add.at(purchase_counts, buyers[days == day], 1)
            np.add.at(revenues, buyers[days == day], prices[days == day])
            samples_by_day[day][arm] = summarize_arm(
                purchase_counts[:enrolled_count], revenues[:enrolled_count]
            )
    for samples in samples_by_day:
        yield build_result("simulated", experiment, samples)


def measure_false_alarms(design: Design, run_count: int) -> tuple[int, int]:
    """Return how many of `run_count` runs ever report a winner in any metric, and how many a mismatch."""
    winner_count = 0
    mismatch_count = 0
    for seed in range(run_count):
        results = list(simulate_results(design, seed))
        winner_count += any(result.winners for result in results)
        mismatch_count += any(result.sample_ratio_mismatch for result in results)
    return winner_count, mismatch_count


def measure_power(design: Design, run_count: int) -> tuple[int, int]:
    """Return how many of `run_count` runs ever name the lifted arm as the winner, and how many in revenue."""
    lifted_arm = str(len(design.split) - 1)
    winner_count = 0
    revenue_count = 0
    for seed in range(run_count):
        results = list(simulate_results(design, seed))
        winner_count += any(result.winner == lifted_arm for result in results)
        revenue_count += any(result.winners.get("revenue") == lifted_arm for result in results)
    return winner_count, revenue_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="A/A runs; a tenth as many have a lift")
    run_count = parser.parse_args().runs
    for design in (
        Design(20_000),
        Design(20_000, prices="pareto"),
        Design(20_000, split=(95, 5), prices="pareto"),
        Design(2000, split=(9, 1), prices="pareto"),
        Design(20_000, split=(1, 1, 1)),
    ):
        winner_count, mismatch_count = measure_false_alarms(design, run_count)
        print(f"{design}: of {run_count}, {winner_count} winners, {mismatch_count} mismatches", flush=True)
    for design in (Design(user_count, lift=0.1) for user_count in (50_000, 150_000, 300_000)):
        winner_count, revenue_count = measure_power(design, run_count // 10)
        print(f"{design}: of {run_count // 10}, {winner_count} found, {revenue_count} in revenue", flush=True)


if __name__ == "__main__":
    main()
