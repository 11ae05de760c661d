"""The sequence network as a signal."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from hybridrec_core.data.content import ItemContent
from hybridrec_core.data.interactions import Histories
from hybridrec_core.data.profiles import UserProfiles
from hybridrec_core.numeric.arrays import Array, CsrMatrix, grow_rows, normalize_l2, set_rows
from hybridrec_core.numeric.layers import apply_layer_norm
from hybridrec_core.numeric.parallel import kernel
from hybridrec_core.numeric.vectors import gather_rows, write_unit_vector
from hybridrec_core.retrieval.embedding_index import EmbeddingIndex
from hybridrec_core.retrieval.filters import EligibleItems
from hybridrec_core.signals.base import FeatureExtractor, Retriever, SignalSet, UserEmbedder
from hybridrec_core.signals.context import FitContext, ScoringContext
from hybridrec_core.signals.kernels import compute_dot_products
from hybridrec_core.signals.sequence.network import (
    DIMENSIONS,
    MAX_CONTEXT_EVENTS,
    EventBatch,
    SequenceNetwork,
)
from hybridrec_core.signals.sequence.training import EmbeddingTable, SequenceTrainer, select_windows

MIN_EVENTS = 20_000  # in the dataset
MAX_EPOCH_EVENTS = 400_000  # the latest are used, which bounds the cost of a fit
COLD_START_EPOCHS = 6
WARM_START_EPOCHS = 3
REFRESH_RATE_SCALE = 0.3  # of the learning rates
REFRESH_EVENTS_PER_CHANGE = 10  # the latest events that a refresh trains on, for each that has changed
INITIAL_DEVIATION = 0.02  # of an id's row
GROUP_WEIGHT = 0.5  # in an embedding, where the id, the TF-IDF vector and the feature vector each have norm 1
MAX_POOL_ITEMS = 8192  # the most purchased, among which it retrieves
CANDIDATE_COUNT = 40

_FEATURE_NAMES = ("logit", "last_basket", "history")
_LOGIT, _LAST_BASKET, _HISTORY = range(len(_FEATURE_NAMES))


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceSignal(Retriever, FeatureExtractor, UserEmbedder):
    """Scores a candidate as the next item of the user's events, of any type, in their order."""

    name: ClassVar = "sequence"
    about: ClassVar = "what comes next"
    is_iterative: ClassVar = True
    is_optional: ClassVar = True
    feature_names: ClassVar = _FEATURE_NAMES

    network: SequenceNetwork
    item_embeddings: Array  # float32, (items, DIMENSIONS): the id's row plus the content's
    # The table rows of ids, terms, groups and feature dimensions, each with its Adagrad accumulator appended.
    id_rows: Array
    term_rows: Array
    group_rows: Array
    feature_rows: Array

    @classmethod
    def is_applicable(cls, context: FitContext) -> bool:
        return context.dataset.event_count >= MIN_EVENTS

    @classmethod
    def fit(cls, context: FitContext, previous: Self | None) -> Self:
        rng = np.random.default_rng([context.options.seed, context.dataset.event_count])
        blocks = [
            CsrMatrix(sparse.eye_array(context.item_count, dtype=np.float32, format="csr")),
            *_build_content_blocks(context.content, slice(None)),
        ]
        row_counts = [block.shape[1] for block in blocks]
        table = _initialize_table(blocks, previous, context.dataset.buyer_counts > 0, rng)
        network = deepcopy(previous.network) if previous else SequenceNetwork.initialize_randomly(rng)
        _train_network(context, network, table, COLD_START_EPOCHS if not previous else WARM_START_EPOCHS, rng)
        rows = np.column_stack([table.rows, table.squared_gradients])
        id_rows, term_rows, group_rows, feature_rows = np.split(rows, np.cumsum(row_counts[:-1]))
        return cls(
            network=network,
            item_embeddings=table.item_weights @ table.rows,
            id_rows=id_rows,
            term_rows=term_rows,
            group_rows=group_rows,
            feature_rows=feature_rows,
        )

    def add_items(self, content: ItemContent, rows: Array, signals: SignalSet) -> Self:
        embeddings = np.zeros((len(rows), DIMENSIONS + 1), np.float32)
        has_id_row = rows < len(self.id_rows)
        embeddings[has_id_row] = self.id_rows[rows[has_id_row]]
        content_rows = (self.term_rows, self.group_rows, self.feature_rows)
        for block, table_rows in zip(_build_content_blocks(content, rows), content_rows, strict=True):
            embeddings += block @ table_rows
        return replace(self, item_embeddings=set_rows(self.item_embeddings, rows, embeddings[:, :DIMENSIONS]))

    def embed_users(self, profiles: UserProfiles) -> Array:
        """Return a vector for each of `feature_names`; zeros for a user without positive events."""
        histories = profiles.histories
        batch, inputs = _read_contexts(
            histories.indptr,
            histories.items,
            histories.times,
            histories.weights,
            histories.exclusion_flags,
            self.item_embeddings,
        )
        activations = self.network.compute_activations(batch, inputs)
        return _collect_embeddings(batch.indptr, activations.queries, activations.sums)

    def retrieve_candidates(self, context: ScoringContext, eligible: EligibleItems, count: int) -> Array:
        def build_index(eligible: EligibleItems) -> EmbeddingIndex:
            items = eligible.select_top_items(context.buyer_counts, MAX_POOL_ITEMS)
            return EmbeddingIndex.from_embeddings(items, self.item_embeddings[items])

        index = eligible.get_index(self.name, build_index)
        queries = context.get_user_embeddings(SequenceSignal)[_LOGIT]
        return index.find_top_items(
            queries, eligible, context.exclusions, context.scale_count(CANDIDATE_COUNT)
        )

    def compute_features(self, context: ScoringContext, candidates: Array, out: Array) -> None:
        user_embeddings = context.get_user_embeddings(SequenceSignal)
        compute_dot_products(user_embeddings, self.item_embeddings, candidates, out)
        # A fold's cold items trained their content rows in the fold before, so rankers would overrate them.
        out *= context.buyer_counts[candidates] > 0


@kernel
def _read_contexts(
    indptr: Array, items: Array, times: Array, weights: Array, exclusion_flags: Array, item_embeddings: Array
) -> tuple[EventBatch, Array]:
    """Return the positive ones of each user's latest MAX_CONTEXT_EVENTS, and their inputs to the network.

    The first five arguments are the columns of a `Histories`. A query follows each user's last event.
    """
    context_indptr = np.zeros_like(indptr)
    context_items = np.empty(len(items), np.int32)
    context_weights = np.empty(len(items), np.float32)
    event_types = np.empty(len(items), np.int64)
    is_basket_start = np.empty(len(items), np.bool_)
    query_indices = np.full(len(items), -1, np.int64)
    count = 0
    query_count = 0
    for user in range(len(indptr) - 1):
        previous_time = np.nan
        for event in range(max(indptr[user], indptr[user + 1] - MAX_CONTEXT_EVENTS), indptr[user + 1]):
            if weights[event] > 0:
                context_items[count] = items[event]
                context_weights[count] = weights[event]
                event_types[count] = exclusion_flags[event]
                is_basket_start[count] = times[event] != previous_time
                previous_time = times[event]
                count += 1
        context_indptr[user + 1] = count
        if count > context_indptr[user]:
            query_indices[count - 1] = query_count
            query_count += 1
    batch = EventBatch(
        context_indptr,
        context_weights[:count],
        event_types[:count],
        is_basket_start[:count],
        query_indices[:count],
    )
    return batch, apply_layer_norm(gather_rows(item_embeddings, context_items[:count]))[0]


@kernel
def _collect_embeddings(indptr: Array, queries: Array, sums: Array) -> Array:
    """Return `embed_users` from the activations of the users who have events in the offsets `indptr`."""
    embeddings = np.zeros((len(_FEATURE_NAMES), len(indptr) - 1, DIMENSIONS), np.float32)
    query = 0
    for user in range(len(indptr) - 1):
        if indptr[user + 1] > indptr[user]:
            for k in range(DIMENSIONS):
                embeddings[_LOGIT, user, k] = queries[query, k]
            write_unit_vector(sums[query, 0], embeddings[_LAST_BASKET, user])
            write_unit_vector(sums[query, -1], embeddings[_HISTORY, user])
            query += 1
    return embeddings


def _build_content_blocks(content: ItemContent, rows: Array | slice) -> list[CsrMatrix]:
    """Return the weights of the term, group and feature rows in the embeddings of the items `rows`."""
    groups = content.group_matrix[rows] * np.float32(GROUP_WEIGHT)
    groups.eliminate_zeros()
    return [content.tfidf[rows], groups, CsrMatrix(normalize_l2(content.features[rows]))]


def _initialize_table(
    blocks: list[CsrMatrix], previous: SequenceSignal | None, has_buyers: Array, rng: np.random.Generator
) -> EmbeddingTable:
    """Return a table for the column `blocks` of item weights, with a copy of the rows that `previous` has.

    The id of an item without buyers has a zero row, so that its embedding comes from its content alone.
    """
    empty_rows = np.zeros((0, DIMENSIONS + 1), np.float32)
    previous_rows = [empty_rows] * len(blocks)
    if previous:
        previous_rows = [previous.id_rows, previous.term_rows, previous.group_rows, previous.feature_rows]
    table = np.vstack(
        [grow_rows(rows, block.shape[1]) for rows, block in zip(previous_rows, blocks, strict=True)]
    )
    id_rows = table[: len(has_buyers)]
    id_rows[~has_buyers] = 0
    is_untrained = has_buyers & ~id_rows.any(axis=1)
    id_rows[is_untrained] = rng.normal(0, INITIAL_DEVIATION, (is_untrained.sum(), DIMENSIONS + 1))
    return EmbeddingTable(
        item_weights=CsrMatrix(sparse.hstack(blocks, format="csr", dtype=np.float32)),
        rows=np.ascontiguousarray(table[:, :DIMENSIONS]),
        squared_gradients=table[:, DIMENSIONS].clip(1),
    )


def _train_network(
    context: FitContext,
    network: SequenceNetwork,
    table: EmbeddingTable,
    epoch_count: int,
    rng: np.random.Generator,
) -> None:
    """Train in place for `epoch_count` epochs; in an incremental refresh, for one over the latest windows."""
    dataset = context.dataset
    max_event_count = MAX_EPOCH_EVENTS
    rate_scale = 1.0
    if context.previous_weight:
        changed_event_count = context.changed_fraction * dataset.event_count
        max_event_count = min(max_event_count, int(REFRESH_EVENTS_PER_CHANGE * changed_event_count))
        epoch_count = 1
        rate_scale = REFRESH_RATE_SCALE
    partitions = dataset.partitions
    windows = Histories.concatenate(
        partitions.map_collect(select_windows, max_event_count // len(partitions))
    )
    if len(windows):
        order = np.concatenate([rng.permutation(len(windows)) for _ in range(epoch_count)])
        trainer = SequenceTrainer(network, table, dataset.buyer_counts, rng)
        trainer.train_on_windows(windows, order, rate_scale, context.progress)
