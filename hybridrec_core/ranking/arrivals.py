"""New arrivals: scores that put the newest items first. Times are epoch milliseconds."""

from dataclasses import replace

import numpy as np

from hybridrec_core.data.columns.timestamps import DAY_MS
from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.request import RankingRequest
from hybridrec_core.ranking.scorers import ModelScorer
from hybridrec_core.retrieval.filters import EligibleItems

NEW_ARRIVAL_DAYS = 30  # before the newest item's arrival
MAX_PERSONALIZED_ARRIVALS = 100


class ArrivalOrder:
    """The items that have a known arrival, newest first.

    An item arrives at its declared launch. Without one, it arrives when a training first finds it, or at its
    first event if that is earlier. An undated, unsold item of the first catalogue load has no arrival.
    """

    def __init__(self, model: Model, declared_times_ms: dict[str, float]) -> None:
        """`declared_times_ms` has the launch times in the catalogue, by item id."""
        item_count = len(model.item_ids)
        untrained_time_ms = np.inf if model.version else np.nan
        launch_times_ms = _pad_times(model.launch_times, item_count, untrained_time_ms)
        first_sale_times_ms = _pad_times(model.baskets.first_sale_times, item_count, np.nan)
        first_sale_times_ms[np.isinf(first_sale_times_ms)] = np.nan
        times_ms = np.fmin(launch_times_ms, first_sale_times_ms)
        for item_id in declared_times_ms.keys() & model.item_rows.keys():
            row = model.item_rows[item_id]
            times_ms[row] = launch_times_ms[row] = declared_times_ms[item_id]
        rows = np.flatnonzero(~np.isnan(times_ms))
        item_ids = np.array([model.item_ids[row] for row in rows.tolist()], np.dtypes.StringDType())
        rows = rows[np.argsort(item_ids, kind="stable")]  # rows differ between workers, and ids do not
        self._rows = rows[np.argsort(-times_ms[rows], kind="stable")].astype(np.int32)
        self._times_ms = times_ms
        self._has_launch = ~np.isnan(launch_times_ms)
        self._model = model

    def score_items(self, eligible: EligibleItems, history: Histories, request: RankingRequest) -> Array:
        """Return a score for every item: positive if it is `eligible` and has arrived, and otherwise 0.

        The latest arrivals come first, in the model's order if the one user of `history` has any event.
        The others follow, newest first.
        """
        rows = self._rows[eligible.mask[self._rows]]
        scores = np.zeros(len(self._times_ms))
        scores[rows] = 1 / np.arange(2, len(rows) + 2)
        latest_rows = self._select_latest(rows)
        if len(latest_rows):
            scorer = ModelScorer(self._model, eligible, history, replace(request, ranks_all_items=True))
            is_personalized = scorer.is_personalized[0]
            scores[latest_rows] = 1 + (
                scorer.score_candidates(latest_rows[None])[0] if is_personalized else scores[latest_rows]
            )
        return scores

    def _select_latest(self, rows: Array) -> Array:
        """Return the first of `rows`, newest first, that arrived within NEW_ARRIVAL_DAYS of the newest.

        If some of those have a launch time, a mere first sale does not count.
        """
        times_ms = self._times_ms[rows]
        newest_ms = times_ms[np.isfinite(times_ms)].max(initial=-np.inf)
        rows = rows[times_ms >= newest_ms - NEW_ARRIVAL_DAYS * DAY_MS]
        if self._has_launch[rows].any():
            rows = rows[self._has_launch[rows]]
        return np.asarray(rows[:MAX_PERSONALIZED_ARRIVALS])


def _pad_times(times_ms: Array, length: int, fill_value: float) -> Array:
    """Return a float64 copy of `times_ms` with `fill_value` appended up to `length`."""
    return np.append(times_ms, np.full(length - len(times_ms), fill_value))
