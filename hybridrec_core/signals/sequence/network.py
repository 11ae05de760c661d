"""The sequence network: decayed sums of a history's item embeddings, mixed into one query vector.

An item's embedding is a weighted sum of table rows: one for its id, and one for each of its terms, its
group and its feature dimensions. An item without events therefore has an embedding too.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hybridrec_core.data.interactions import Histories
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.layers import (
    apply_layer_norm,
    apply_relu_layer,
    backpropagate_layer_norm,
    backpropagate_relu_layer,
)
from hybridrec_core.numeric.parallel import kernel

DIMENSIONS = 64
HIDDEN_UNITS = 64
DECAYS = np.array([0, 0.5, 0.8, 0.95, 1], np.float32)  # of each sum, from one basket to the next
MAX_CONTEXT_EVENTS = 128  # the latest of a history, from which its query vector is computed


class Activations(NamedTuple):
    """The results of a forward pass, with a row for each query."""

    sums: Array  # (queries, decays, DIMENSIONS), each divided by the root of its total weight
    sum_scales: Array  # (queries, decays): those inverse roots
    hidden: Array
    normalized: Array
    norm_scales: Array
    queries: Array  # (queries, DIMENSIONS): the dot product with an item embedding is the item's logit


class EventBatch(NamedTuple):
    """Sequences of events as the kernels read them."""

    indptr: Array  # sequence n is events indptr[n]:indptr[n + 1]
    weights: Array  # float32, positive; see `_damp_weight`
    event_types: Array  # 1 for a purchase, else 0
    is_basket_start: Array
    query_indices: Array  # the query computed after each event, or -1; ascending

    @classmethod
    def from_histories(cls, histories: Histories, is_query: Array) -> Self:
        """Compute a query after each event of `histories` where `is_query`. All weights must be positive."""
        return cls(
            indptr=histories.indptr,
            weights=histories.weights,
            event_types=histories.exclusion_flags.astype(np.int64),
            is_basket_start=histories.is_basket_start,
            query_indices=np.where(is_query, is_query.cumsum() - 1, -1),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceNetwork:
    """query = gain × LayerNorm(Σ mix × sums + MLP(sums)). All parameters are float32."""

    type_embeddings: Array  # (2, DIMENSIONS): added to the input of a non-purchase event, and of a purchase
    hidden_weights: Array  # (HIDDEN_UNITS, decays × DIMENSIONS)
    hidden_biases: Array
    output_weights: Array  # (HIDDEN_UNITS, DIMENSIONS)
    mix_weights: Array  # (decays, DIMENSIONS)
    gain: Array  # (DIMENSIONS,)

    @classmethod
    def initialize_randomly(cls, rng: np.random.Generator) -> Self:
        """Return a network whose query is close to the mean of the sums."""
        input_count = len(DECAYS) * DIMENSIONS
        return cls(
            type_embeddings=np.zeros((2, DIMENSIONS), np.float32),
            hidden_weights=rng.standard_normal((HIDDEN_UNITS, input_count), np.float32) / input_count**0.5,
            hidden_biases=np.zeros(HIDDEN_UNITS, np.float32),
            output_weights=rng.standard_normal((HIDDEN_UNITS, DIMENSIONS), np.float32) * 0.03,
            mix_weights=np.full((len(DECAYS), DIMENSIONS), 1 / len(DECAYS), np.float32),
            gain=np.ones(DIMENSIONS, np.float32),
        )

    def compute_activations(self, batch: EventBatch, inputs: Array) -> Activations:
        """Run the forward pass, given each event's normalized item embedding: (events, DIMENSIONS)."""
        sums, sum_scales = _accumulate_sums(batch, inputs, self.type_embeddings, DECAYS)
        flat_sums = sums.reshape(len(sums), self.hidden_weights.shape[1])
        hidden = apply_relu_layer(flat_sums, self.hidden_weights, self.hidden_biases)
        mixed = hidden @ self.output_weights + np.einsum("qjk,jk->qk", sums, self.mix_weights)
        normalized, norm_scales = apply_layer_norm(mixed)
        return Activations(sums, sum_scales, hidden, normalized, norm_scales, normalized * self.gain)

    def compute_gradients(
        self, batch: EventBatch, activations: Activations, query_gradients: Array
    ) -> tuple[SequenceNetwork, Array]:
        """Return the gradients of the parameters, as a network, and those of the forward pass's `inputs`."""
        sums = activations.sums
        mixed_gradients = backpropagate_layer_norm(
            activations.normalized, activations.norm_scales, query_gradients * self.gain
        )
        hidden_gradients = mixed_gradients @ self.output_weights.T
        weight_gradients, bias_gradients = backpropagate_relu_layer(
            sums.reshape(len(sums), -1), activations.hidden, hidden_gradients
        )
        sum_gradients = (hidden_gradients @ self.hidden_weights).reshape(sums.shape)
        sum_gradients += mixed_gradients[:, None] * self.mix_weights
        input_gradients = _backpropagate_sums(batch, sum_gradients, activations.sum_scales, DECAYS)
        gradients = SequenceNetwork(
            type_embeddings=sum_rows(batch.event_types, input_gradients, len(self.type_embeddings)),
            hidden_weights=weight_gradients,
            hidden_biases=bias_gradients,
            output_weights=activations.hidden.T @ mixed_gradients,
            mix_weights=np.einsum("qjk,qk->jk", sums, mixed_gradients),
            gain=np.einsum("qk,qk->k", query_gradients, activations.normalized),
        )
        return gradients, input_gradients


@kernel
def sum_rows(indices: Array, values: Array, row_count: int) -> Array:
    """Return (row_count, columns), whose row r is the sum of the rows n of `values` with `indices[n]` = r."""
    sums = np.zeros((row_count, values.shape[1]), np.float32)
    for n in range(len(indices)):
        row = indices[n]
        for k in range(values.shape[1]):
            sums[row, k] += values[n, k]
    return sums


@kernel
def _damp_weight(weight: np.float32) -> np.float32:
    """Return the weight in the sums of an event of `weight`."""
    return np.float32(np.sqrt(min(weight, np.float32(1))))


@kernel
def _accumulate_sums(
    batch: EventBatch, inputs: Array, type_embeddings: Array, decays: Array
) -> tuple[Array, Array]:
    """Return `Activations.sums` and `Activations.sum_scales`."""
    query_count = (batch.query_indices >= 0).sum()
    width = inputs.shape[1]
    sums = np.empty((query_count, len(decays), width), np.float32)
    scales = np.empty((query_count, len(decays)), np.float32)
    state = np.empty((len(decays), width), np.float32)
    total_weights = np.empty(len(decays), np.float32)
    weighted_input = np.empty(width, np.float32)
    for sequence in range(len(batch.indptr) - 1):
        state[:] = 0
        total_weights[:] = 0
        for event in range(batch.indptr[sequence], batch.indptr[sequence + 1]):
            query = batch.query_indices[event]
            weight = _damp_weight(batch.weights[event])
            event_type = batch.event_types[event]
            for k in range(width):
                weighted_input[k] = weight * (inputs[event, k] + type_embeddings[event_type, k])
            for j in range(len(decays)):
                decay = decays[j] if batch.is_basket_start[event] else np.float32(1)
                total_weights[j] = total_weights[j] * decay + weight
                for k in range(width):
                    state[j, k] = state[j, k] * decay + weighted_input[k]
                if query >= 0:
                    scale = np.float32(1) / np.sqrt(total_weights[j])
                    scales[query, j] = scale
                    for k in range(width):
                        sums[query, j, k] = state[j, k] * scale
    return sums, scales


@kernel
def _backpropagate_sums(batch: EventBatch, sum_gradients: Array, scales: Array, decays: Array) -> Array:
    """Return the gradient of the `inputs` of `_accumulate_sums`."""
    width = sum_gradients.shape[2]
    input_gradients = np.zeros((len(batch.weights), width), np.float32)
    state = np.empty((len(decays), width), np.float32)
    for sequence in range(len(batch.indptr) - 1):
        state[:] = 0
        for event in range(batch.indptr[sequence + 1] - 1, batch.indptr[sequence] - 1, -1):
            query = batch.query_indices[event]
            weight = _damp_weight(batch.weights[event])
            for j in range(len(decays)):
                if query >= 0:
                    scale = scales[query, j]
                    for k in range(width):
                        state[j, k] += sum_gradients[query, j, k] * scale
                decay = decays[j] if batch.is_basket_start[event] else np.float32(1)
                for k in range(width):
                    input_gradients[event, k] += weight * state[j, k]
                    state[j, k] *= decay
    return input_gradients
