"""Building ranker examples from holdout folds, and training one ranker for each objective."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.splits import Fold, HoldoutSet, gather_entries, split_recent_events
from hybridrec_core.numeric.arrays import Array, normalize_l1
from hybridrec_core.numeric.parallel import map_in_threads, split_range
from hybridrec_core.options import Options
from hybridrec_core.ranking.mlp import MlpRanker, train_network
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH, Model
from hybridrec_core.ranking.pipeline import MAX_BLOCK_USERS
from hybridrec_core.ranking.ranker import Objective, Ranker, RankingExamples, WeightedExamples

SAMPLED_CANDIDATES = 112  # per query
MAX_REPEAT_PRIORITY = 15  # a candidate's extra sampling priority: one for each event in the history
MIN_TRAINING_QUERIES = 50
SUFFICIENT_QUERIES = 10 * MIN_TRAINING_QUERIES  # of which enough will have a relevant candidate
MIN_REPEATS_RATIO = 1.05  # of relevant items with repeats to those without, for a separate ranker
MIN_INTEREST_FRACTION = 0.05  # of events that are not purchases, for a separate ranker of unseen items
MAX_UPDATE_QUERIES = 2000  # per objective
MEMORY_FRACTION = 0.05  # in an update, what a ranker knows counts as much as this fraction of the events
TRIAL_STEPS = 250  # of each network that tests an optional signal, or that is only validated
MIN_TRIAL_QUERIES = 300
MIN_TRIAL_GAIN = 0.005  # in nats a relevant item: a smaller gain is not worth a signal's time and memory
TRIAL_FOLD_COUNT = 3
# The cold items' share of a mini-batch; lower with repeats, where repurchases fill most of a list.
COLD_BATCH_SHARES = {Objective.NEW_ITEMS: 0.5, Objective.REPEATS: 0.125, Objective.UNSEEN: 0.125}


class FoldExamples(NamedTuple):
    """The ranker examples of one fold. Any may be empty."""

    warm: dict[Objective, RankingExamples]
    cold: RankingExamples  # shared by all objectives, so that cold and warm items score on one scale

    def delete_features(self, features: slice) -> FoldExamples:
        """Return these examples without the range `features`."""

        def delete_columns(examples: RankingExamples) -> RankingExamples:
            return replace(examples, features=np.delete(examples.features, features, axis=2))

        warm = {objective: delete_columns(examples) for objective, examples in self.warm.items()}
        return FoldExamples(warm, delete_columns(self.cold))


def select_holdouts(fold: Fold, repeats: bool | None, unseen: bool | None) -> dict[Objective, HoldoutSet]:
    """Return the scorable queries of `fold` for each objective that needs a ranker of its own.

    `repeats` and `unseen` are as for `fit`.
    """
    holdouts = {}
    events = fold.unseen_holdout.targets
    interest_count = np.count_nonzero(~events.exclusion_flags)
    if unseen is not False and interest_count > MIN_INTEREST_FRACTION * len(events.items):
        holdouts[Objective.UNSEEN] = fold.unseen_holdout.select_scorable()
    new_items = fold.warm_holdout
    all_items = replace(new_items, repeats=True)
    if repeats is not False and all_items.ground_truth.nnz > MIN_REPEATS_RATIO * new_items.ground_truth.nnz:
        holdouts[Objective.REPEATS] = all_items.select_scorable()
    requested = Objective.from_flags(bool(repeats), bool(unseen))
    if len(holdouts.get(requested, ())) < SUFFICIENT_QUERIES:
        holdouts[Objective.NEW_ITEMS] = new_items.select_scorable()
    return holdouts


def build_fold_examples(
    model: Model, holdouts: Mapping[Objective, HoldoutSet], cold_holdout: HoldoutSet, options: Options
) -> FoldExamples:
    """Build the examples of a fold's holdout sets with `model`, which was fitted to its training set."""
    return FoldExamples(
        warm={
            objective: build_examples(model, holdout, options.seed, options.threads)
            for objective, holdout in holdouts.items()
        },
        cold=build_examples(model, cold_holdout.select_scorable(), options.seed, options.threads),
    )


def has_holdout_gain(prior: MlpRanker, examples: RankingExamples, features: slice, seed: int) -> bool:
    """Return whether the `features` of `examples` lower a ranker's loss by MIN_TRIAL_GAIN, and beyond noise.

    It is a cross-validation of a small ranker with them and one without, which ends once the result is clear.
    """
    if len(examples) < MIN_TRIAL_QUERIES:
        return False
    min_gain = MIN_TRIAL_GAIN * examples.labels.sum() / len(examples)
    gains = np.zeros(0)
    for test_queries in np.array_split(np.arange(len(examples)), TRIAL_FOLD_COUNT):
        gains = np.append(gains, _compute_trial_gains(prior, examples, test_queries, features, seed))
        margin = 2 * gains.std() / len(gains) ** 0.5
        if gains.mean() > max(margin, min_gain):
            return True
        if gains.mean() + margin < min_gain:
            break
    return False


def _compute_trial_gains(
    prior: MlpRanker, examples: RankingExamples, test_queries: Array, features: slice, seed: int
) -> Array:
    """Return how far the `features` lower the loss of each of `test_queries`, after training on the rest."""
    training = examples[np.delete(np.arange(len(examples)), test_queries)]
    test = examples[test_queries]

    def compute_losses() -> Array:
        sources = [WeightedExamples(training, 1)]
        return train_network(prior, sources, np.random.default_rng(seed), TRIAL_STEPS).compute_losses(test)

    full_losses = compute_losses()
    for subset in (training, test):  # both are copies
        subset.features[:, :, features] = 0
    return np.asarray(compute_losses() - full_losses)


def update_rankers(
    model: Model, dataset: PartitionedShop, changed_fraction: float, options: Options
) -> dict[Objective, Ranker]:
    """Return the rankers of `model`, updated on the events of `dataset` that are later than all it has seen.

    Those events are a holdout set for the signals of `model`, which must have every item of `dataset`.
    """
    purchases, discoveries = split_recent_events(
        dataset, model.latest_event_time, MAX_UPDATE_QUERIES, options.seed
    )
    holdouts = {
        Objective.NEW_ITEMS: purchases,
        Objective.REPEATS: replace(purchases, repeats=True),
        Objective.UNSEEN: discoveries,
    }
    return {
        objective: ranker.update(
            build_examples(model, holdouts[objective].select_scorable(), options.seed, options.threads),
            changed_fraction / MEMORY_FRACTION,
        )
        for objective, ranker in model.rankers.items()
    }


def train_rankers(prior: Ranker, folds: Sequence[FoldExamples], options: Options) -> dict[Objective, Ranker]:
    """Train a ranker for each objective with `MIN_TRAINING_QUERIES`; NEW_ITEMS otherwise gets `prior`."""
    rankers = {Objective.NEW_ITEMS: prior}
    for objective in COLD_BATCH_SHARES:
        if sources := _select_sources(folds, objective):
            rankers[objective] = prior.fit(sources, seed=options.seed, threads=options.threads)
    return rankers


def train_validation_ranker(
    prior: MlpRanker, folds: Sequence[FoldExamples], validation: HoldoutSet, seed: int
) -> Ranker:
    """Train one network for `TRIAL_STEPS` on `folds` without `validation`, the last fold's first queries.

    With too few queries for the objective of `validation`, it is trained for NEW_ITEMS on the earlier folds.
    With too few for that, `prior` is returned.
    """
    objective = Objective.from_flags(validation.repeats, validation.unseen)
    *earlier_folds, last_fold = folds
    # Examples keep the order of their queries, so those of `validation` are among the first.
    warm = {objective: last_fold.warm[objective][len(validation) :]} if objective in last_fold.warm else {}
    folds = [*earlier_folds, last_fold._replace(warm=warm)]
    sources = _select_sources(folds, objective) or _select_sources(folds, Objective.NEW_ITEMS)
    return train_network(prior, sources, np.random.default_rng(seed), TRIAL_STEPS) if sources else prior


def _select_sources(folds: Sequence[FoldExamples], objective: Objective) -> list[WeightedExamples]:
    """Return the warm and cold examples for `objective`; none with under `MIN_TRAINING_QUERIES` warm ones."""
    warm_sets = [fold.warm[objective] for fold in folds if len(fold.warm.get(objective, ()))]
    if sum(map(len, warm_sets)) < MIN_TRAINING_QUERIES:
        return []
    cold_sets = [fold.cold for fold in folds if len(fold.cold)]
    cold_share = COLD_BATCH_SHARES[objective]
    sources = [WeightedExamples(examples, (1 - cold_share) / len(warm_sets)) for examples in warm_sets]
    return sources + [
        WeightedExamples(examples, cold_share / len(cold_sets))
        for examples in cold_sets
        if len(examples) >= MIN_TRAINING_QUERIES
    ]


def build_examples(model: Model, holdout: HoldoutSet, seed: int, threads: int) -> RankingExamples:
    """Retrieve and sample candidates for each query of `holdout`, and compute their features.

    A query is dropped if none of its sampled candidates is relevant.
    """
    eligible = model.create_eligible_items(holdout.eligible)
    label_weights = _compute_label_weights(holdout.relevant_counts, holdout.repeats)

    def build_block(queries: slice) -> RankingExamples:
        context = model.build_context(holdout.inputs[queries], holdout.repeats, holdout.unseen)
        candidates = model.retrieve_candidates(context, eligible)
        candidates = np.pad(candidates, [(0, 0), (0, SAMPLED_CANDIDATES + 1)], constant_values=-1)
        is_relevant = holdout.get_gains(candidates, queries) > 0
        priorities = (candidates >= 0).astype(np.float32)
        if holdout.repeats:
            event_counts = gather_entries(holdout.input_counts, candidates, queries)
            priorities += event_counts.clip(max=MAX_REPEAT_PRIORITY)
        slots, sampling_weights = _sample_candidates(priorities, is_relevant, [seed, queries.start])
        candidates = np.take_along_axis(candidates, slots, 1)
        is_relevant = np.take_along_axis(is_relevant, slots, 1)

        has_relevant = is_relevant.any(axis=1)
        features = model.compute_features(context, candidates).transpose(1, 2, 0)
        log_sampling_weights = np.where(candidates < 0, -np.inf, np.log(sampling_weights))
        labels = is_relevant * sampling_weights * label_weights[queries, None]
        return RankingExamples(
            features=features[has_relevant],
            log_sampling_weights=log_sampling_weights[has_relevant],
            labels=labels[has_relevant],
        )

    blocks = split_range(len(holdout), MAX_BLOCK_USERS)
    return RankingExamples.concatenate(map_in_threads(build_block, blocks, threads))


def _sample_candidates(priorities: Array, is_relevant: Array, seed: list[int]) -> tuple[Array, Array]:
    """Draw `SAMPLED_CANDIDATES` slots from each row by priority sampling (Duffield, Lund and Thorup, 2007).

    Both arguments are (queries, slots). A row's relevant candidates together get as much additional
    priority as the whole row has. Returns the slots and their inverse inclusion probabilities.
    """
    priorities = priorities + normalize_l1(is_relevant.astype(float)) * priorities.sum(axis=1, keepdims=True)
    keys = priorities / (1 - np.random.default_rng(seed).random(priorities.shape))
    order = np.argpartition(-keys, SAMPLED_CANDIDATES, axis=1)
    slots = order[:, :SAMPLED_CANDIDATES]
    thresholds = np.take_along_axis(keys, order[:, [SAMPLED_CANDIDATES]], 1)
    sampled_priorities = np.take_along_axis(priorities, slots, 1)
    return slots, (thresholds / sampled_priorities.clip(1)).clip(1).astype(np.float32)


def _compute_label_weights(relevant_counts: Array, repeats: bool) -> Array:
    """Return the weight of each relevant item of each query, so that a query weighs sqrt(relevant count).

    Without `repeats` the count is capped at one list's length. With them it is not, since the heaviest
    buyers show repurchase patterns best.
    """
    query_weights = np.sqrt(relevant_counts.clip(1, None if repeats else DEFAULT_LIST_LENGTH))
    return np.asarray(query_weights / relevant_counts.clip(1), np.float32)
