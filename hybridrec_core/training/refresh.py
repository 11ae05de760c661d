"""A refresh: a warm start that costs a fraction of a full fit, and changes lists only as far as the data has.

It appends new terms and groups to the vocabulary, updates the rankers on the events since the previous
model, resumes the iterative signals, and recomputes the items that have changed and a share of the others.
"""

from dataclasses import replace

import numpy as np

from hybridrec_core.data.content import ItemContent, compute_digests
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.options import Options
from hybridrec_core.ranking.model import Model
from hybridrec_core.signals.context import FitContext, ProgressCallback
from hybridrec_core.signals.novelty import NoveltySignal
from hybridrec_core.signals.popularity import PopularitySignal
from hybridrec_core.signals.retired import RetiredSignal
from hybridrec_core.training.examples import update_rankers
from hybridrec_core.training.signals import fit_signals, get_sweep_budget

MAX_DRIFT = 0.25  # the fraction of events and items that may change before a full fit is needed
MAX_BUYER_CHANGE = 0.25  # the relative change in an item's buyers beyond which a refresh recomputes it
SHARD_COUNT = 25  # of item rows, which are recomputed in rotation
SHARD_DRIFT_INTERVAL = 0.002  # after which the next shard is due
REFRESH_SWEEP_FRACTION = 1 / 15  # of a full fit's sweeps
THOROUGH_SWEEP_FRACTION = 0.25
MAX_PREVIOUS_WEIGHT = 0.97  # of the previous model; it falls as more events change
MIN_PREVIOUS_WEIGHT = 0.5


def refresh_model(
    previous: Model, dataset: PartitionedShop, options: Options, thorough: bool, progress: ProgressCallback
) -> Model | None:
    """Warm-start from `previous`, or return None if a full fit is needed. See `fit` for the parameters."""
    items = dataset.items
    if previous.options_identity != options.identity:
        return None
    if any(isinstance(signal, RetiredSignal) for signal in previous.signals):
        return None
    if [item.id for item in items[: len(previous.item_ids)]] != list(previous.item_ids):
        return None
    buyer_counts = dataset.buyer_counts
    is_edited = compute_digests(items) != _pad_with_zeros(previous.content.digests, len(items))
    recomputed_counts = _pad_with_zeros(previous.recomputed_buyer_counts, len(items))
    buyer_change = np.abs(buyer_counts - _pad_with_zeros(previous.buyer_counts, len(items))).sum()
    changed_fraction = max(
        abs(dataset.event_count - previous.event_count) / (previous.event_count + 1),
        float(buyer_change / (recomputed_counts.sum() + 1)),
    )
    drift = previous.drift + changed_fraction + is_edited.mean()
    if not drift < MAX_DRIFT:  # also true for NaN, from an empty catalogue
        return None

    edited_rows = np.flatnonzero(is_edited)
    edited_items = [items[row] for row in edited_rows.tolist()]
    encoder = previous.encoder.extend_vocabulary(edited_items, len(items))
    content = previous.content.replace_rows(edited_rows, encoder.encode_items(edited_items))
    if _list_content_kinds(content) > _list_content_kinds(previous.content):
        return None  # it enables signals, for which the rankers have no weights

    progress("updating the rankers")
    served = previous.add_items(edited_items)
    rankers = update_rankers(served, dataset, changed_fraction, options)
    has_buyer_change = np.abs(buyer_counts - recomputed_counts) > MAX_BUYER_CHANGE * recomputed_counts
    sweep_fraction = THOROUGH_SWEEP_FRACTION if thorough else REFRESH_SWEEP_FRACTION
    previous_weight = max(MAX_PREVIOUS_WEIGHT - 3 * changed_fraction, MIN_PREVIOUS_WEIGHT)
    context = FitContext(
        dataset=dataset,
        content=content,
        options=options,
        sweep_count=max(round(get_sweep_budget(options) * sweep_fraction), 1),
        is_stale=thorough
        | is_edited
        | has_buyer_change
        | _select_due_items(len(items), previous.drift, drift),
        previous_weight=0 if thorough else previous_weight,
        changed_fraction=changed_fraction,
        progress=progress,
    )
    warm_starts = {type(signal): signal for signal in previous.signals}
    # Refitting moves a signal even on the same data, by one more iteration or by rounding.
    kept_types = () if context.is_stale.any() else warm_starts.keys() - {PopularitySignal, NoveltySignal}
    return replace(
        served,
        buyer_counts=buyer_counts,
        encoder=encoder,
        content=content,
        signals=fit_signals(context, warm_starts, kept_types),
        rankers=rankers,
        ndcg=None if changed_fraction else previous.ndcg,
        event_count=dataset.event_count,
        drift=float(drift),
        recomputed_buyer_counts=np.where(context.is_stale, buyer_counts, recomputed_counts),
    )


def _select_due_items(item_count: int, previous_drift: float, drift: float) -> Array:
    """Return a mask of the items whose shard became due between `previous_drift` and `drift`.

    An item whose own buyers have not changed still needs links to the items that have begun to sell.
    """
    intervals = np.arange(previous_drift // SHARD_DRIFT_INTERVAL, drift // SHARD_DRIFT_INTERVAL)
    return np.isin(np.arange(item_count) % SHARD_COUNT, intervals % SHARD_COUNT)


def _list_content_kinds(content: ItemContent) -> set[str]:
    """Return which of terms and groups some item of `content` has."""
    is_present = {"terms": content.tfidf.nnz > 0, "groups": content.group_indices.any()}
    return {kind for kind in is_present if is_present[kind]}


def _pad_with_zeros(values: Array, length: int) -> Array:
    """Return a copy of the 1-D `values` with zeros appended up to `length`."""
    return np.pad(values, (0, length - len(values)))
