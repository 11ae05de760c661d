"""Experiments on model quality, each on a data set's files."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import msgspec
import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import expit
from threadpoolctl import threadpool_limits

import data
from hybridrec_core import Item, Model, Options, Shop, fit
from hybridrec_core.data.columns.timestamps import DAY_MS
from hybridrec_core.data.content import ContentEncoder
from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.splits import (
    EvaluationSplit,
    HoldoutSet,
    split_by_time,
    split_cold_items,
)
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.metrics import compute_ndcg, evaluate_ndcg
from hybridrec_core.ranking.mlp import MlpRanker, train_network
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.ranker import Objective, RankingExamples, WeightedExamples
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.training.examples import COLD_BATCH_SHARES, FoldExamples, train_rankers

TEST_PERIOD_MS = 28 * DAY_MS
LIST_LENGTH = 10
THREAD_COUNT = Options().threads
VOTES_PER_NOISE_TAG = 50
ABLATION_SEEDS = range(3)
ABLATION_STEPS = 200
ABLATION_LEARNING_RATE = 0.01


def create_rng(seed: int = 0) -> np.random.Generator:
    return np.random.default_rng(seed)


def rank_items(model: Model, histories: Histories, eligible: Array | None = None) -> Array:
    """Return the item rows of a list for each of `histories`: (users, LIST_LENGTH)."""
    state = ServingState.from_model(model, eligible)
    with threadpool_limits(1):
        return recommend_items(state, histories, RankingRequest(top=LIST_LENGTH), threads=THREAD_COUNT).items


def compute_mean_ndcg(holdout: HoldoutSet, lists: Array) -> float:
    return float(compute_ndcg(holdout.get_gains(lists), holdout.relevant_counts).mean())


def split_test_period(shop: Shop) -> EvaluationSplit:
    """Hold out the last `TEST_PERIOD_MS` of events."""
    return split_by_time(shop, shop.histories.times.max() - TEST_PERIOD_MS, False, create_rng())


def inject_noise_tags(shop: Shop) -> list[Item]:
    """Return the items with noise tags on random tagged ones: half as many votes as the real tags have."""
    rng = create_rng()
    items = list(shop.items)
    tagged_rows = [row for row, item in enumerate(items) if item.tags]
    vote_count = int(sum(sum(item.tags.values()) for item in items) / 2)
    rows = rng.choice(tagged_rows, vote_count)
    words = rng.integers(vote_count // VOTES_PER_NOISE_TAG, size=vote_count)
    for row, word in zip(rows, words, strict=True):
        tag = f"junk{word}x"
        tags = items[row].tags
        items[row] = msgspec.structs.replace(items[row], tags=tags | {tag: tags.get(tag, 0) + 1})
    return items


def measure_tag_filter(shop: Shop) -> None:
    """Print how many injected and real tags the filter drops, and the noise's effect on cold-item NDCG."""
    noisy_items = inject_noise_tags(shop)
    encoder = ContentEncoder.fit(replace(shop, items=noisy_items), Options())
    is_injected = np.char.startswith(encoder.term_labels, "junk")
    is_dropped = encoder.tag_relevance < 0.5
    is_frequent = encoder.tag_counts >= 10
    cells = [f"{is_dropped[mask & is_frequent].mean():.1%}" for mask in (is_injected, ~is_injected)]
    for kind in ("hybrid", "relevance"):
        clean_ndcg = 0.0
        noisy_ndcg = 0.0
        for seed in range(2):
            split = split_cold_items(shop, create_rng(seed))
            options = Options(model=kind, seed=seed)
            noisy_train = replace(split.train, items=noisy_items)
            clean_ndcg += evaluate_ndcg(fit(split.train, options), split.holdout).mean()
            noisy_ndcg += evaluate_ndcg(fit(noisy_train, options), split.holdout).mean()
        cells.append(f"{noisy_ndcg / clean_ndcg - 1:+.1%}")
    data.print_header("junk caught", "real dropped", "cold NDCG@10, hybrid", "relevance")
    data.print_row(*cells)


def measure_signal_ablation(shop: Shop) -> None:
    """Print the change in DCG without each signal's features, averaged over `ABLATION_SEEDS`.

    Rankers are trained on the examples of a full fit's earlier fold, and scored on those of its later one.
    """
    with patch("hybridrec_core.training.fit.train_rankers", wraps=train_rankers) as spy:
        fit(shop)
    prior, (training_fold, test_fold), _ = spy.call_args.args
    signal_names = np.array([name.partition(".")[0] for name in prior.feature_names])
    with threadpool_limits(1):
        baseline = evaluate_ablation(prior, training_fold, test_fold, np.ones(len(signal_names), bool))
        data.print_header("without", *baseline)
        for signal_name in dict.fromkeys(signal_names.tolist()):
            scores = evaluate_ablation(prior, training_fold, test_fold, signal_names != signal_name)
            data.print_row(signal_name, *(f"{scores[task] / baseline[task] - 1:+.1%}" for task in baseline))


def evaluate_ablation(
    prior: MlpRanker, training_fold: FoldExamples, test_fold: FoldExamples, is_kept: Array
) -> dict[str, float]:
    """Return the mean DCG of each objective, and of cold items, with only the features where `is_kept`.

    The others are zeroed, so that every ablation has the same initial weights and mini-batches.
    """

    def mask_features(examples: RankingExamples) -> RankingExamples:
        return replace(examples, features=examples.features * is_kept)

    scores = defaultdict(list)
    for objective in [objective for objective in training_fold.warm if objective in test_fold.warm]:
        cold_share = COLD_BATCH_SHARES[objective]
        shares = [(training_fold.warm[objective], 1 - cold_share), (training_fold.cold, cold_share)]
        sources = [WeightedExamples(mask_features(source), share) for source, share in shares if len(source)]
        test_sets = {objective.value: mask_features(test_fold.warm[objective])}
        if objective == Objective.NEW_ITEMS and len(test_fold.cold):
            test_sets["cold"] = mask_features(test_fold.cold)
        for seed in ABLATION_SEEDS:
            with patch("hybridrec_core.ranking.mlp.LEARNING_RATE", ABLATION_LEARNING_RATE):
                ranker = train_network(prior, sources, create_rng(seed), ABLATION_STEPS)
            for task, examples in test_sets.items():
                scores[task].append(compute_sampled_dcg(ranker, examples))
    return {task: float(np.mean(values)) for task, values in scores.items()}


def compute_sampled_dcg(ranker: MlpRanker, examples: RankingExamples) -> float:
    """Return the mean DCG, with ranks estimated from sampling weights and a soft cutoff at `LIST_LENGTH`."""
    sampling_weights = np.exp(examples.log_sampling_weights)
    logits = ranker.predict_scores(examples.features.transpose(2, 0, 1))
    order = np.argsort(-np.where(sampling_weights > 0, logits, -np.inf))
    sampling_weights = np.take_along_axis(sampling_weights, order, 1)
    ranks = sampling_weights.cumsum(axis=1) - sampling_weights + 1
    discounts = expit((LIST_LENGTH + 0.5 - ranks) / 2) / np.log2(1 + ranks)
    return float((np.take_along_axis(examples.labels, order, 1) * discounts).sum() / len(examples))


def measure_freshness(shop: Shop) -> None:
    """Replay the test period, and print the hit rate under four policies of updating models and histories.

    A hit is a purchase, new to its user, that was in the user's list just before its basket.
    """
    histories = shop.histories
    start_time = histories.times.max() - TEST_PERIOD_MS
    basket_starts = np.flatnonzero(histories.is_basket_start)
    basket_stops = np.append(basket_starts[1:], len(histories.times))
    basket_times = histories.times[basket_starts]
    frozen_model = daily_model = fit(shop.filter_events(histories.times <= start_time))
    hit_counts = np.zeros(4)
    purchase_count = 0
    for day_start in np.arange(start_time, histories.times.max(), DAY_MS):
        if day_start > start_time:
            daily_model = fit(shop.filter_events(histories.times <= day_start), previous=daily_model)
        is_in_day = (basket_times > day_start) & (basket_times <= day_start + DAY_MS)
        users = histories.users[basket_starts[is_in_day]]
        inputs = histories.take_ranges(histories.indptr[users], basket_starts[is_in_day])
        targets = histories.take_ranges(basket_starts[is_in_day], basket_stops[is_in_day])
        holdout = HoldoutSet(inputs, targets, np.ones(len(shop.items), bool))
        policies = [  # the model, and the time up to which it sees a history
            (frozen_model, start_time),
            (frozen_model, np.inf),
            (daily_model, day_start),
            (daily_model, np.inf),
        ]
        for index, (model, cutoff) in enumerate(policies):
            lists = rank_items(model, inputs.filter_events(inputs.times <= cutoff))
            hit_counts[index] += (holdout.get_gains(lists) > 0).sum()
        purchase_count += holdout.ground_truth.nnz
    data.print_header("purchases", "frozen", "frozen model, fold-in", "daily training alone", "both")
    data.print_row(purchase_count, *(f"{rate:.2%}" for rate in hit_counts / purchase_count))


def measure_new_arrivals(shop: Shop) -> None:
    """Rank all items together, including those first sold in the test period; report by popularity."""
    split = split_test_period(shop)
    model = fit(split.train)
    buyer_counts = split.train.buyer_counts
    holdout = replace(split.holdout, eligible=np.ones(len(buyer_counts), bool))
    lists = rank_items(model, holdout.inputs)
    is_hit = holdout.get_gains(lists) > 0
    data.print_header("buyers before", "items", "share of purchases", "share of lists", "precision")
    for min_buyers, max_buyers in ((0, 0), (1, 4), (5, 19), (20, 99), (100, np.inf)):
        is_in_bucket = (buyer_counts >= min_buyers) & (buyer_counts <= max_buyers)
        purchase_share = is_in_bucket[holdout.ground_truth.indices].mean()
        slot_mask = is_in_bucket[lists]
        precision = is_hit[slot_mask].sum() / max(slot_mask.sum(), 1)
        percentages = (f"{share:.1%}" for share in (purchase_share, slot_mask.mean(), precision))
        data.print_row(f"{min_buyers} to {max_buyers}", is_in_bucket.sum(), *percentages)
    warm_lists = rank_items(model, holdout.inputs, eligible=buyer_counts > 0)
    data.print_header("NDCG@10, all items", "without the cold ones")
    data.print_row(compute_mean_ndcg(holdout, lists), compute_mean_ndcg(holdout, warm_lists))


def measure_refresh(shop: Shop) -> None:
    """Fit to all but the latest 1% of events, refresh with them, and print the cost and the list churn."""
    histories = shop.histories
    is_recent = histories.times > np.quantile(histories.times, 0.99)
    initial_model, fit_seconds = measure_fit(lambda: fit(shop.filter_events(~is_recent)))
    refreshed_model, refresh_seconds = measure_fit(lambda: fit(shop, previous=initial_model))
    inactive_users = np.setdiff1d(np.arange(len(shop.users)), histories.users[is_recent])
    old_lists = rank_items(initial_model, histories)[inactive_users]
    new_lists = rank_items(refreshed_model, histories)[inactive_users]
    is_republished = [len(set(old) - set(new)) >= 3 for old, new in zip(old_lists, new_lists, strict=True)]
    data.print_header("full fit, s", "refresh, s", "ratio", "others republished")
    data.print_row(
        round(fit_seconds, 1),
        round(refresh_seconds, 2),
        round(refresh_seconds / fit_seconds, 3),
        f"{np.mean(is_republished):.1%}",
    )


def measure_fit(fit_model: Callable[[], Model]) -> tuple[Model, float]:
    """Return the result of `fit_model`, and the seconds that it took."""
    start = time.perf_counter()
    model = fit_model()
    return model, time.perf_counter() - start


def compare_with_lightfm(shop: Shop) -> None:
    """Print the seconds to fit and to rank for every user, beside LightFM (WARP, 64 factors, 12 epochs)."""
    from lightfm import LightFM

    def run_lightfm() -> None:
        model = LightFM(64, loss="warp")
        model.fit(csr_matrix(shop.purchase_matrix), epochs=12, num_threads=THREAD_COUNT)
        for users in np.array_split(model.user_embeddings, len(shop.users) // 1000 + 1):
            np.argpartition(-(users @ model.item_embeddings.T + model.item_biases), LIST_LENGTH, axis=1)

    hybridrec_seconds = data.measure_seconds(lambda: rank_items(fit(shop), shop.histories))
    lightfm_seconds = data.measure_seconds(run_lightfm)
    data.print_header("ours, s", "LightFM, s")
    data.print_row(round(hybridrec_seconds, 1), round(lightfm_seconds, 1))


EXPERIMENTS = {
    "junk": measure_tag_filter,
    "signals": measure_signal_ablation,
    "freshness": measure_freshness,
    "arrivals": measure_new_arrivals,
    "refresh": measure_refresh,
    "lightfm": compare_with_lightfm,
}

if __name__ == "__main__":
    parser = data.create_parser(__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    arguments = parser.parse_args()
    for name in arguments.experiments:
        EXPERIMENTS[name](data.load_shop(arguments.directory))
