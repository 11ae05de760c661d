"""Computing the bonuses and the thresholds of `ranking.exploration`, within a share of all list slots."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.profiles import UserProfiles
from hybridrec_core.numeric.arrays import EPSILON, Array, normalize_l2
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.topk import replace_heap_root
from hybridrec_core.options import DEFAULT_EXPLORATION_SHARE
from hybridrec_core.ranking.exploration import Exploration, embed_users_for_matching
from hybridrec_core.ranking.model import DEFAULT_LIST_LENGTH, PADDING_LOGIT, Model
from hybridrec_core.signals.novelty import MAX_POOL_ITEMS, NoveltySignal, embed_new_items
from hybridrec_core.signals.svd import SvdSignal

MAX_LOGIT_BONUS = 1.7  # of an unsold item at its launch
BONUS_PSEUDO_BUYERS = 0.7  # the bonus is multiplied by this / (this + buyers)
BONUS_LEVELS = 20  # the steps in which a bonus is adjusted
EXPOSURE_GROWTH = 0.25  # the least that an item gains, relative to when it was unsold, per unit of log buyers
MARGIN_SCALE = 0.15  # in logits: the softness of the estimate of whether a candidate enters a list
CALIBRATION_USERS = 400
SCALE_LEVELS = 20  # the factors that `_find_largest_scale` tries

MAX_MATCHING_FRACTION = 0.75  # of the share of slots
MIN_QUOTA_USERS = 12  # matched to an item at its launch
QUOTA_USER_FRACTION = 0.0003  # the same, if that is more
UNDATED_BUDGET_FRACTION = 0.02  # of the matching's budget, shared by all unsold items without a launch time
UNDATED_ROTATION_GROWTH = 0.01  # of the event count, after which other undated items are drawn
MAX_AFFINITY_ENTRIES = 64_000_000  # users × items in the matching; with more, users are sampled
MAX_MATCHED_USERS = 50_000
MIN_AFFINITY = 0.05  # a cosine
THRESHOLD_MARGIN = 2e-6  # above the rounding error of an affinity


class ExplorationPolicy(NamedTuple):
    """How much to explore."""

    share: float = DEFAULT_EXPLORATION_SHARE  # the largest share of all list slots; 0 turns exploration off
    list_length: int = DEFAULT_LIST_LENGTH


def fit_exploration(
    model: Model,
    dataset: PartitionedShop,
    policy: ExplorationPolicy,
    seed: int,
    previous: Model | None = None,
) -> Exploration | None:
    """Return the exploration of `model`, which was fitted to `dataset`; None if it has nothing to explore.

    An item that has buyers keeps the exposure that `previous`, the model before, recorded while it had none.
    """
    if not (policy.share and dataset.event_count) or NoveltySignal not in model.signals:
        return None
    novelty = model.signals.get_signal(NoveltySignal)
    is_dated = ~np.isnan(dataset.launch_times)
    new_items = novelty.find_new_items(np.flatnonzero(is_dated & model.is_described), model.buyer_counts)
    undated_items = np.flatnonzero(~is_dated & model.is_described & (model.buyer_counts == 0))
    if not (len(new_items) or len(undated_items)):
        return None

    # Budgets and quotas are in users, each of whom gives one slot to the matching.
    user_count = dataset.user_count
    budget = min(MAX_MATCHING_FRACTION * policy.share * policy.list_length, 1) * user_count
    undated_count = min(int(UNDATED_BUDGET_FRACTION * budget), MAX_POOL_ITEMS, len(undated_items))
    rng = np.random.default_rng([seed, int(np.log(dataset.event_count) / UNDATED_ROTATION_GROWTH)])
    items = np.concatenate([new_items, rng.choice(undated_items, undated_count, replace=False)])
    launch_quota = max(MIN_QUOTA_USERS, QUOTA_USER_FRACTION * user_count)
    quotas = launch_quota * novelty.item_novelty[new_items].astype(np.float64)
    quotas *= min(1, (budget - undated_count) / max(quotas.sum(), 1))
    # Sales raise a quota, but only within half of the budget, so that they take no users from unsold items.
    increases = quotas * EXPOSURE_GROWTH * np.log1p(model.buyer_counts[new_items])
    quotas += increases * np.clip((budget / 2 - quotas.sum()) / max(increases.sum(), 1), 0, 1)
    quotas = np.concatenate([quotas, np.ones(undated_count)])
    items, embeddings, thresholds = _match_items(model, dataset, items.astype(np.int32), quotas)

    remaining_share = policy.share - quotas.sum() / user_count / policy.list_length
    bonuses, unsold_exposures = _compute_bonuses(
        model, dataset, new_items, policy._replace(share=remaining_share), previous
    )
    return Exploration(
        logit_bonuses=np.append(bonuses, np.float32(0)),
        unsold_exposures=unsold_exposures,
        items=items,
        embeddings=embeddings,
        thresholds=thresholds,
        rank=min(policy.list_length, DEFAULT_LIST_LENGTH),
    )


def _match_items(
    model: Model, dataset: PartitionedShop, items: Array, quotas: Array
) -> tuple[Array, Array, Array]:
    """Match each of `items` to its quota of users. Returns the matched items, embeddings and thresholds."""
    histories = _sample_users(dataset, min(MAX_MATCHED_USERS, MAX_AFFINITY_ENTRIES // max(len(items), 1)))
    # Rounding the running total keeps the sum of the quotas within the budget.
    running_totals = np.floor((quotas * (len(histories) / dataset.user_count)).cumsum())
    quotas = np.diff(running_totals, prepend=0).astype(np.int64)
    items = items[quotas > 0]
    embeddings = normalize_l2(embed_new_items(model.signals, items, model.buyer_counts))
    if not len(items):
        return items, embeddings, np.zeros(0, np.float32)
    profiles = UserProfiles.from_histories(histories, len(model.item_ids))
    svd_embeddings = model.signals.get_signal(SvdSignal).embed_users(profiles)
    affinities = embed_users_for_matching(histories, svd_embeddings) @ embeddings.T
    column_by_item = np.full(len(model.item_ids), -1)
    column_by_item[items] = np.arange(len(items))
    event_columns = column_by_item[histories.items]
    is_excluded = (event_columns >= 0) & histories.exclusion_flags  # an item's buyers must not fill its quota
    affinities[histories.users[is_excluded], event_columns[is_excluded]] = 0
    return items, embeddings, match_users(affinities, quotas[quotas > 0]) - np.float32(THRESHOLD_MARGIN)


def _compute_bonuses(
    model: Model,
    dataset: PartitionedShop,
    new_items: Array,
    policy: ExplorationPolicy,
    previous: Model | None,
) -> tuple[Array, Array]:
    """Return each item's bonus, and `Exploration.unsold_exposures`. They are zero outside `new_items`.

    A bonus shrinks as the item gains buyers, but not below what keeps the exposure that it had while unsold,
    which `previous` holds.
    """
    item_count = len(model.item_ids)
    if not len(new_items):
        return np.zeros(item_count, np.float32), np.zeros(item_count, np.float32)
    context = model.build_context(_sample_users(dataset, CALIBRATION_USERS), repeats=False)
    candidates = model.retrieve_candidates(context, model.create_eligible_items(), policy.list_length)
    logits = np.where(candidates < 0, PADDING_LOGIT, model.score_candidates(context, candidates))
    novelty = np.zeros(item_count, np.float32)
    novelty[new_items] = model.signals.get_signal(NoveltySignal).item_novelty[new_items]
    buyer_counts = model.buyer_counts
    bonuses = MAX_LOGIT_BONUS * novelty * BONUS_PSEUDO_BUYERS / (BONUS_PSEUDO_BUYERS + buyer_counts)

    last_listed_logits = -np.sort(-logits, axis=1)[:, : policy.list_length][:, -1:]
    is_new = (candidates >= 0) & (novelty[candidates] > 0)
    rows = candidates[is_new]
    margins = (logits - last_listed_logits)[is_new]

    def measure_exposures() -> Array:
        """Return a smooth estimate of the share of users whose list holds each item, given `bonuses`."""
        return np.bincount(rows, expit((margins + bonuses[rows]) / MARGIN_SCALE), item_count) / len(logits)

    unsold_exposures = np.where(
        buyer_counts == 0,
        measure_exposures() / novelty.clip(EPSILON),
        _map_unsold_exposures(previous, model) * (novelty > 0),
    )
    min_exposures = unsold_exposures * novelty * (1 + EXPOSURE_GROWTH * np.log1p(buyer_counts))
    for _ in range(BONUS_LEVELS):
        bonuses += (
            MAX_LOGIT_BONUS / BONUS_LEVELS * ((measure_exposures() < min_exposures) & (buyer_counts > 0))
        )
    bonuses *= _find_largest_scale(logits, bonuses[candidates], policy.list_length, policy.share)
    return bonuses, unsold_exposures.astype(np.float32)


def _map_unsold_exposures(previous: Model | None, model: Model) -> Array:
    """Return the `Exploration.unsold_exposures` of `previous` by the item rows of `model`; 0 if unknown."""
    exposures = np.zeros(len(model.item_ids), np.float32)
    if previous and previous.exploration:
        previous_exposures = previous.exploration.unsold_exposures
        for previous_row in np.flatnonzero(previous_exposures).tolist():
            row = model.item_rows.get(previous.item_ids[previous_row])
            if row is not None:
                exposures[row] = previous_exposures[previous_row]
    return exposures


def _find_largest_scale(logits: Array, offsets: Array, list_length: int, max_share: float) -> float:
    """Return the largest factor of `offsets`, up to 1, that changes at most `max_share` of the list slots.

    The offsets are added to `logits`, which has `PADDING_LOGIT` as padding. Both are (users, candidates).
    """

    def select_listed(scale: float) -> Array:
        ranks = np.argsort(-(logits + scale * offsets), axis=1).argsort(axis=1)
        return np.asarray((ranks < list_length) & (logits > PADDING_LOGIT / 2))

    is_listed = select_listed(0)
    for level in range(SCALE_LEVELS, 0, -1):
        if (select_listed(level / SCALE_LEVELS) & ~is_listed).sum() <= max_share * is_listed.sum():
            return level / SCALE_LEVELS
    return 0


def _sample_users(dataset: PartitionedShop, max_count: int) -> Histories:
    """Return the histories of about `max_count` evenly spaced users, or of all if there are fewer."""
    stride = -(-dataset.user_count // max_count)  # ceiling division
    return Histories.concatenate(dataset.partitions.map_collect(_take_histories, stride))


def _take_histories(shop: Shop, stride: int) -> Histories:
    return shop.histories[::stride]


@kernel
def match_users(affinities: Array, quotas: Array) -> Array:
    """Return each item's threshold in the stable matching of users to items, by deferred acceptance.

    `affinities` is float32 (users, items), and item n takes up to `quotas[n]` users, which is positive. Its
    threshold is the lowest affinity among them, or `MIN_AFFINITY` if its quota is not filled.
    """
    heap_affinities = np.full((len(quotas), quotas.max()), MIN_AFFINITY, np.float32)
    heap_users = np.full(heap_affinities.shape, -1, np.int32)
    thresholds = np.full(len(quotas), MIN_AFFINITY, np.float32)
    for first_user in range(len(affinities)):
        user = first_user
        while user >= 0:
            best_item = -1
            best_affinity = np.float32(0)
            for item in range(len(quotas)):
                affinity = affinities[user, item]
                if affinity > best_affinity and affinity > thresholds[item]:
                    best_item = item
                    best_affinity = affinity
            if best_item < 0:
                break
            displaced_user = heap_users[best_item, 0]
            quota = quotas[best_item]
            replace_heap_root(
                heap_affinities[best_item, :quota], heap_users[best_item, :quota], float(best_affinity), user
            )
            thresholds[best_item] = heap_affinities[best_item, 0]
            user = displaced_user
    return thresholds
