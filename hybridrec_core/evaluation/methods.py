"""The methods that an experiment compares, behind one interface: models, baselines and external lists."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.splits import EvaluationSplit
from hybridrec_core.evaluation.baselines import Scorer, remove_content
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import split_range
from hybridrec_core.options import Options
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from hybridrec_core.training.fit import fit

MAX_BLOCK_ELEMENTS = 2**23  # in the dense matrices of a baseline that scores one block of users

# Given a split and a list length, returns item rows: (queries, length), best first, padded with -1.
type Method = Callable[[EvaluationSplit, int], Array]


def make_model_method(options: Options, *, use_content: bool = True) -> Method:
    """Return the method that fits a model with `options`, and ranks through the serving pipeline."""

    def rank_items(split: EvaluationSplit, list_length: int) -> Array:
        model = fit(split.train if use_content else remove_content(split.train), options)
        state = ServingState.from_model(model, split.holdout.eligible)
        request = RankingRequest(top=list_length, repeats=split.holdout.repeats)
        return recommend_items(state, split.holdout.inputs, request, threads=options.threads).items

    return rank_items


def make_baseline_method(fit_baseline: Callable[[Shop], Scorer]) -> Method:
    """Return the method that ranks all eligible items by the scorer of `fit_baseline`, with random ties."""

    def rank_items(split: EvaluationSplit, list_length: int) -> Array:
        score_items = fit_baseline(split.train)
        holdout = split.holdout
        shuffled_items = np.random.default_rng(0).permutation(np.flatnonzero(holdout.eligible))
        block_size = MAX_BLOCK_ELEMENTS // max(len(split.train.users), len(split.train.items)) + 1
        blocks = []
        for queries in split_range(len(holdout), block_size):
            scores = score_items(split.users[queries])
            if not holdout.repeats:
                inputs = holdout.inputs[queries]
                scores[inputs.users[inputs.exclusion_flags], inputs.items[inputs.exclusion_flags]] = -np.inf
            blocks.append(_select_top_items(shuffled_items, scores[:, shuffled_items], list_length))
        return np.concatenate(blocks)

    return rank_items


def make_external_method(lists: Mapping[str, Sequence[str]]) -> Method:
    """Return the method that reads each user's ranked item ids from `lists`.

    Unknown, ineligible, duplicate and already purchased items are skipped without penalty. A user who is
    not in `lists` gets an empty list.
    """

    def rank_items(split: EvaluationSplit, list_length: int) -> Array:
        holdout = split.holdout
        row_by_id = {item.id: row for row, item in enumerate(split.train.items) if holdout.eligible[row]}
        ranked_items = np.full((len(holdout), list_length), -1)
        for query, user in enumerate(split.users):
            history = holdout.inputs[query : query + 1]
            excluded_rows = set() if holdout.repeats else set(history.items[history.exclusion_flags])
            item_ids = dict.fromkeys(lists.get(split.train.users[user], ()))
            eligible_rows = [row_by_id[item_id] for item_id in item_ids if item_id in row_by_id]
            rows = [row for row in eligible_rows if row not in excluded_rows][:list_length]
            ranked_items[query, : len(rows)] = rows
        return ranked_items

    return rank_items


def _select_top_items(items: Array, scores: Array, count: int) -> Array:
    """Return each user's `count` best `items` by `scores` (users × items), best first, padded with -1.

    An item whose score is -inf is never selected.
    """
    columns = np.argpartition(-scores, min(count, len(items)) - 1, axis=1)[:, :count]
    order = np.argsort(-np.take_along_axis(scores, columns, axis=1), axis=1)
    columns = np.take_along_axis(columns, order, axis=1)
    top_items = np.where(np.take_along_axis(scores, columns, axis=1) > -np.inf, items[columns], -1)
    return np.pad(top_items, [(0, 0), (0, count - top_items.shape[1])], constant_values=-1)
