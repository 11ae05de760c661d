"""Training the sequence network to predict the new items of each next basket, by sampled softmax.

The network's parameters are updated by Adam. The embedding table is updated by row-wise Adagrad, so a step
touches only the rows that its batch uses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.interactions import Histories, encode_pairs
from hybridrec_core.numeric.arrays import EPSILON, Array, CsrArrays, CsrMatrix, get_csr_arrays
from hybridrec_core.numeric.layers import Adam, apply_layer_norm, backpropagate_layer_norm
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.signals.sequence.network import MAX_CONTEXT_EVENTS, EventBatch, SequenceNetwork, sum_rows

BATCH_EVENTS = 1024
NEGATIVE_COUNT = 384  # drawn for each batch, and shared by its queries
NEGATIVE_EXPONENT = 0.4  # of an item's popularity, in its probability of being drawn
DROPOUT_RATE = 0.35  # of the inputs
NETWORK_LEARNING_RATE = 0.002
TABLE_LEARNING_RATE = 0.06
WINDOW_STRIDE_EVENTS = 112  # a window has `MAX_CONTEXT_EVENTS`, so it overlaps the one before it
MASKED_LOGIT = -30


def select_windows(shop: Shop, max_event_count: int) -> Histories:
    """Cut the histories of `shop` into windows of two baskets or more, and return the latest ones.

    They are ordered by their last event, the latest first, and hold at most `max_event_count` events.
    """
    histories = shop.positive_histories
    window_counts = -(-histories.lengths // WINDOW_STRIDE_EVENTS)  # ceiling division
    users = np.repeat(np.arange(len(histories)), window_counts)
    indices_from_end = np.arange(len(users)) - np.repeat(
        window_counts.cumsum() - window_counts, window_counts
    )
    stops = histories.indptr[users + 1] - indices_from_end * WINDOW_STRIDE_EVENTS
    starts = np.maximum(stops - MAX_CONTEXT_EVENTS, histories.indptr[users])
    end_times = histories.times[stops - 1]
    order = np.argsort(-end_times, kind="stable")
    order = order[(histories.times[starts] < end_times)[order]]
    order = order[(stops - starts)[order].cumsum() <= max_event_count]
    return histories.take_ranges(starts[order], stops[order])


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbeddingTable:
    """Trainable rows, of which item embeddings are weighted sums."""

    item_weights: CsrMatrix  # (items, rows)
    rows: Array  # float32, (rows, DIMENSIONS)
    squared_gradients: Array  # float32, (rows,): Adagrad's accumulators


class Targets(NamedTuple):
    """The events of a batch that are predicted."""

    events: Array
    queries: Array  # the query that predicts each
    weights: Array  # float32; a query weighs the square root of its number of targets


class SequenceTrainer:
    """Trains `network` and `table` in place. `item_popularity` has a non-negative value for each item."""

    def __init__(
        self,
        network: SequenceNetwork,
        table: EmbeddingTable,
        item_popularity: Array,
        rng: np.random.Generator,
    ) -> None:
        self._network = network
        self._table = table
        self._item_weights = get_csr_arrays(table.item_weights)
        self._rng = rng
        self._optimizer = Adam(list(vars(network).values()))
        probabilities = item_popularity.astype(np.float64) ** NEGATIVE_EXPONENT
        probabilities /= probabilities.sum()
        self._cumulative_probabilities = probabilities.cumsum()
        inclusion_probabilities = -np.expm1(-NEGATIVE_COUNT * probabilities)
        self._log_inclusion_probabilities = np.log(inclusion_probabilities + EPSILON).astype(np.float32)
        self._slot_by_row = np.full(len(table.rows), -1, np.int32)

    def train_on_windows(
        self, windows: Histories, order: Array, rate_scale: float, report_progress: Callable[[str], None]
    ) -> None:
        """Train on `windows[order]` in batches, with the learning rates multiplied by `rate_scale`."""
        batch_numbers = windows.lengths[order].cumsum() // BATCH_EVENTS
        batches = np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1)
        for step, window_indices in enumerate(batches):
            schedule = min(1, 2.02 - 2 * step / len(batches))  # decays over the second half
            self._run_step(windows[window_indices], rate_scale * schedule)
            report_progress("sequence batch")

    def _run_step(self, windows: Histories, rate_scale: float) -> None:
        """Take one optimization step on `windows`."""
        batch, targets = prepare_batch(windows)
        if not len(targets.events):
            return
        draws = self._rng.random(NEGATIVE_COUNT) * self._cumulative_probabilities[-1]
        negatives = np.unique(np.searchsorted(self._cumulative_probabilities, draws))
        items, slots = np.unique(np.concatenate([windows.items, negatives]), return_inverse=True)
        event_slots, negative_slots = np.split(slots, [len(windows.items)])
        table = self._table
        embeddings = _embed_items(self._item_weights, table.rows, items)
        normalized, norm_scales = apply_layer_norm(embeddings)
        random_bytes = np.frombuffer(self._rng.bytes(len(event_slots) * embeddings.shape[1]), np.uint8)
        is_kept = random_bytes.reshape(len(event_slots), -1) >= int(256 * DROPOUT_RATE)
        dropout = is_kept * np.float32(1 / (1 - DROPOUT_RATE))
        activations = self._network.compute_activations(batch, normalized[event_slots] * dropout)

        query_gradients, embedding_gradients = compute_softmax_gradients(
            activations.queries,
            embeddings,
            batch,
            targets,
            event_slots,
            negative_slots,
            self._log_inclusion_probabilities[negatives],
        )
        gradients, input_gradients = self._network.compute_gradients(batch, activations, query_gradients)
        normalized_gradients = sum_rows(event_slots, input_gradients * dropout, len(items))
        embedding_gradients += backpropagate_layer_norm(normalized, norm_scales, normalized_gradients)
        self._optimizer.apply_gradients(list(vars(gradients).values()), NETWORK_LEARNING_RATE * rate_scale)
        _update_rows(
            self._item_weights,
            table.rows,
            table.squared_gradients,
            self._slot_by_row,
            items,
            embedding_gradients,
            TABLE_LEARNING_RATE * rate_scale,
        )


def compute_softmax_gradients(
    queries: Array,
    embeddings: Array,
    batch: EventBatch,
    targets: Targets,
    event_slots: Array,
    negative_slots: Array,
    log_inclusion_probabilities: Array,
) -> tuple[Array, Array]:
    """Return the gradients of `queries` and `embeddings` under the sampled softmax loss of `targets`.

    `event_slots` and `negative_slots` are the rows of `embeddings` of the batch's events and of the sampled
    negatives. A negative that the window has already met, or that is a target of the query, is masked.
    """
    negative_embeddings = embeddings[negative_slots]
    target_slots = event_slots[targets.events]
    column_by_slot = np.full(len(embeddings), -1)
    column_by_slot[negative_slots] = np.arange(len(negative_slots))
    odds = queries @ negative_embeddings.T
    odds -= log_inclusion_probabilities
    _mask_seen_items(odds, batch, column_by_slot[event_slots])
    target_columns = column_by_slot[target_slots]
    is_negative = target_columns >= 0
    odds[targets.queries[is_negative], target_columns[is_negative]] = MASKED_LOGIT
    max_logits = odds.max(axis=1)
    odds -= max_logits[:, None]
    np.exp(odds, out=odds)

    target_embeddings = embeddings[target_slots]
    target_queries = queries[targets.queries]
    target_logits = np.einsum("nk,nk->n", target_queries, target_embeddings) - max_logits[targets.queries]
    negative_totals = odds.sum(axis=1)[targets.queries]
    scales = targets.weights / (np.exp(target_logits.clip(max=-MASKED_LOGIT)) + negative_totals)
    target_gradients = (-scales * negative_totals)[:, None]
    odds *= np.bincount(targets.queries, scales, len(queries)).astype(np.float32)[:, None]
    query_gradients = odds @ negative_embeddings
    query_gradients += sum_rows(targets.queries, target_gradients * target_embeddings, len(queries))
    embedding_gradients = sum_rows(target_slots, target_gradients * target_queries, len(embeddings))
    embedding_gradients[negative_slots] += odds.T @ queries
    return query_gradients, embedding_gradients


def prepare_batch(windows: Histories) -> tuple[EventBatch, Targets]:
    """Make a target of each item's first event in a window, and a query of the basket before it."""
    event_indices = np.arange(len(windows.items))
    basket_starts = np.maximum.accumulate(event_indices * windows.is_basket_start)
    _, first_events = np.unique(encode_pairs(windows.users, windows.items), return_index=True)
    events = first_events[basket_starts[first_events] > windows.indptr[windows.users[first_events]]]
    is_query = np.zeros(len(event_indices), bool)
    is_query[basket_starts[events] - 1] = True
    batch = EventBatch.from_histories(windows, is_query)
    queries = batch.query_indices[basket_starts[events] - 1]
    weights = (np.bincount(queries)[queries] ** -0.5).astype(np.float32)
    return batch, Targets(events, queries, weights)


@kernel
def _mask_seen_items(logits: Array, batch: EventBatch, event_columns: Array) -> None:
    """Mask, in each query's row of `logits`, the columns of its sequence's events so far; -1 is none."""
    seen_columns = np.empty(len(event_columns), np.int64)
    for sequence in range(len(batch.indptr) - 1):
        count = 0
        for event in range(batch.indptr[sequence], batch.indptr[sequence + 1]):
            seen_columns[count] = event_columns[event]
            count += event_columns[event] >= 0
            if batch.query_indices[event] >= 0:
                for column in seen_columns[:count]:
                    logits[batch.query_indices[event], column] = MASKED_LOGIT


@kernel
def _embed_items(item_weights: CsrArrays, rows: Array, items: Array) -> Array:
    """Return `item_weights[items] @ rows`."""
    embeddings = np.zeros((len(items), rows.shape[1]), np.float32)
    for n, item in enumerate(items):
        for entry in range(item_weights.indptr[item], item_weights.indptr[item + 1]):
            row = item_weights.indices[entry]
            weight = item_weights.data[entry]
            for k in range(rows.shape[1]):
                embeddings[n, k] += weight * rows[row, k]
    return embeddings


@kernel
def _update_rows(
    item_weights: CsrArrays,
    rows: Array,
    squared_gradients: Array,
    slot_by_row: Array,
    items: Array,
    embedding_gradients: Array,
    learning_rate: float,
) -> None:
    """Take an Adagrad step on the `rows` that `items` use. `slot_by_row` is scratch space, all -1."""
    entry_count = 0
    for item in items:
        entry_count += item_weights.indptr[item + 1] - item_weights.indptr[item]
    width = rows.shape[1]
    used_rows = np.empty(min(entry_count, len(rows)), np.uint32)
    gradients = np.empty((len(used_rows), width), np.float32)
    count = 0
    for n, item in enumerate(items):
        for entry in range(item_weights.indptr[item], item_weights.indptr[item + 1]):
            row = item_weights.indices[entry]
            if slot_by_row[row] < 0:
                slot_by_row[row] = count
                used_rows[count] = row
                for k in range(width):
                    gradients[count, k] = 0
                count += 1
            slot = np.uint32(slot_by_row[row])
            weight = item_weights.data[entry]
            for k in range(width):
                gradients[slot, k] += weight * embedding_gradients[n, k]
    for index in range(count):
        row = used_rows[index]
        slot_by_row[row] = -1
        squared_norm = np.float32(0)
        for k in range(width):
            squared_norm += gradients[index, k] ** 2
        squared_gradients[row] += squared_norm / width
        step_size = np.float32(learning_rate / np.sqrt(squared_gradients[row]))
        for k in range(width):
            rows[row, k] -= step_size * gradients[index, k]
