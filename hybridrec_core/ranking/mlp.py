"""A listwise ranker: a linear function of the features plus one small ReLU layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from hybridrec_core.numeric.arrays import Array, normalize_l1
from hybridrec_core.numeric.layers import Adam
from hybridrec_core.numeric.parallel import kernel, map_in_threads, split_range
from hybridrec_core.ranking.ranker import Ranker, RankingExamples, WeightedExamples

HIDDEN_UNITS = 40  # of one network
ENSEMBLE_SIZE = 2  # networks trained from different initializations, and averaged
BATCH_QUERIES = 64
BASE_STEPS = 300  # plus one for every four queries
# A network soon memorizes the few queries of a small shop, so the number of epochs grows with theirs.
MIN_EPOCHS = 8
QUERIES_PER_EPOCH = 40
MAX_STEPS = 1200
LEARNING_RATE = 0.005
WEIGHT_DECAY = 10.0  # toward the prior; divided by the number of queries
PRIOR_SCALE = 0.3  # of the prior's weights
CLIP_MARGIN = 0.1  # beyond a feature's range in the examples, as a fraction of that range
TOP_RANK = 30  # about the rank whose discount is half that of the first
STATISTICS_QUERIES = 300  # per source, from which feature means and ranges are estimated
CURVATURE_DAMPING = 0.02  # added to the curvature's diagonal, as a fraction of it
LOGIT_PENALTY = 0.1  # on the variance of an update's logit changes over all candidates, against the curvature
MIN_MEMORY_LABELS = 2500  # what a ranker knows counts in an update as at least this total label weight

TILE_CANDIDATES = 256  # scored together, so that their activations stay in the CPU cache

_LINEAR_UNIT = 0
_HIDDEN_UNITS = slice(1, None)


@dataclass(frozen=True, eq=False, kw_only=True)
class MlpRanker(Ranker):
    """logit = Σ_h output_weights[h] × f(weights[h] · x + biases[h]); f is ReLU, except that unit 0 is linear.

    x is first clipped to about its range in training. A feature that hardly varied there can have any
    weight, which would put an unusual item first or last in every list.
    """

    feature_names: tuple[str, ...]
    weights: Array  # float32, (units, features)
    biases: Array  # float32, (units,)
    output_weights: Array  # float32, (units,)
    bounds: Array  # the minimum and maximum of x: (2, features, 1), or (2,) for all features
    # The loss's mean Hessian in the weights that `update` changes, per unit of label; empty if not trained.
    curvature: Array

    @classmethod
    def from_linear_weights(cls, feature_names: tuple[str, ...], weights: Sequence[float]) -> Self:
        """Build a ranker with no hidden units and no clipping, given one weight per feature."""
        return cls(
            feature_names=feature_names,
            weights=np.array([weights], np.float32),
            biases=np.zeros(1, np.float32),
            output_weights=np.ones(1, np.float32),
            bounds=np.array([-np.inf, np.inf], np.float32),
            curvature=np.zeros((0, 0), np.float32),
        )

    def fit(self, examples: Sequence[WeightedExamples], *, seed: int = 0, threads: int = 1) -> MlpRanker:
        """Train `ENSEMBLE_SIZE` networks, regularized toward this ranker's linear unit, and average them."""
        rngs = np.random.default_rng(seed).spawn(ENSEMBLE_SIZE)
        ranker = average_rankers(map_in_threads(partial(train_network, self, examples), rngs, threads))
        samples = [source[:: len(source) // STATISTICS_QUERIES + 1] for source, _ in examples]
        hessians = [ranker._compute_newton_terms(sample)[1] / sample.labels.sum() for sample in samples]
        curvature = np.average(hessians, axis=0, weights=[share for _, share in examples])
        return replace(ranker, curvature=curvature.astype(np.float32))

    def update(self, examples: RankingExamples, weight: float) -> MlpRanker:
        """Take one Newton step in the linear unit and the output weights, in which the logit is linear.

        The earlier examples are represented by `curvature`, so the step is small in every direction that
        they determined well. The softmax has almost no curvature for candidates that it finds improbable, so
        `LOGIT_PENALTY` bounds the step for those. A ranker that has no curvature is returned unchanged.
        """
        if not (self.curvature.size and len(examples) and weight):
            return self
        gradient, hessian = self._compute_newton_terms(examples)
        memory = self.curvature + LOGIT_PENALTY * self._compute_input_covariance(examples)
        precision = hessian + memory * max(examples.labels.sum() / weight, MIN_MEMORY_LABELS)
        precision += np.diag(CURVATURE_DAMPING * precision.diagonal() + 1)
        linear_step, output_step = np.split(np.linalg.solve(precision, gradient), [len(self.feature_names)])
        weights = self.weights.copy()
        weights[_LINEAR_UNIT] -= linear_step
        output_weights = self.output_weights.copy()
        output_weights[_HIDDEN_UNITS] -= output_step
        return replace(self, weights=weights, output_weights=output_weights)

    def predict_scores(self, features: Array) -> Array:
        columns = np.ascontiguousarray(features, self.weights.dtype).reshape(len(features), -1)
        logits = _compute_logits(
            columns, self._feature_bounds, self.weights, self.biases, self.output_weights
        )
        return logits.reshape(features.shape[1:])

    def reorder_features(self, feature_names: tuple[str, ...]) -> Self:
        """Return an equivalent ranker whose inputs are `feature_names`, a permutation of its own."""
        if feature_names == self.feature_names:
            return self
        order = [self.feature_names.index(name) for name in feature_names]
        bounds = self.bounds if self.bounds.ndim == 1 else self.bounds.take(order, axis=1)
        parameter_order = [*order, *range(len(order), len(self.curvature))][: len(self.curvature)]
        return replace(
            self,
            feature_names=feature_names,
            weights=self.weights.take(order, axis=1),
            bounds=bounds,
            curvature=self.curvature[np.ix_(parameter_order, parameter_order)],
        )

    def compute_losses(self, examples: RankingExamples) -> Array:
        """Return each query's softmax cross-entropy, without the rank discount."""
        logits = self.predict_scores(examples.features.transpose(2, 0, 1))
        log_totals = np.logaddexp.reduce(logits + examples.log_sampling_weights, axis=1, keepdims=True)
        return np.asarray((examples.labels * (log_totals - logits)).sum(axis=1))

    def compute_gradients(self, batch: RankingExamples) -> list[Array]:
        """Return the gradients of the loss with respect to `weights`, `biases` and `output_weights`.

        The loss is -Σ labels × d × log softmax(logits + log_sampling_weights + log d). The rank discount
        d is (TOP_RANK + 10) / (TOP_RANK + rank), held constant in the gradient.
        """
        features = batch.features.reshape(-1, self.weights.shape[1])
        activations = self._compute_activations(features.T)
        probabilities, labels = _discount_by_rank(self.output_weights @ activations, batch)
        logit_gradients = (probabilities * labels.sum(axis=1, keepdims=True) - labels).ravel()
        unit_gradients = (activations > 0) * logit_gradients
        unit_gradients[_LINEAR_UNIT] = logit_gradients
        return [
            unit_gradients @ features * self.output_weights[:, None],
            unit_gradients.sum(axis=1) * self.output_weights,
            activations @ logit_gradients,
        ]

    @cached_property
    def _feature_bounds(self) -> Array:
        """`bounds` as (2, features)."""
        shape = (2, len(self.feature_names))
        return np.broadcast_to(self.bounds.reshape(2, -1), shape).astype(np.float32, order="C")

    def _compute_newton_terms(self, examples: RankingExamples) -> tuple[Array, Array]:
        """Return the loss's gradient and Hessian in the linear unit's weights, then the hidden outputs'."""
        parameter_count = len(self.feature_names) + len(self.output_weights[_HIDDEN_UNITS])
        gradient = np.zeros(parameter_count)
        hessian = np.zeros((parameter_count, parameter_count))
        for queries in split_range(len(examples), BATCH_QUERIES):
            batch = examples[queries]
            inputs, logits = self._compute_update_inputs(batch)
            probabilities, labels = _discount_by_rank(logits, batch)
            inputs -= np.einsum("pqc,qc->pq", inputs, probabilities)[:, :, None]
            gradient -= np.einsum("pqc,qc->p", inputs, labels)
            inputs *= np.sqrt(probabilities * labels.sum(axis=1, keepdims=True))
            inputs = inputs.reshape(parameter_count, -1)
            hessian += inputs @ inputs.T
        return gradient, hessian

    def _compute_input_covariance(self, examples: RankingExamples) -> Array:
        """Return the mean covariance of `_compute_update_inputs` over a query's candidates, unweighted."""
        sample = examples[:: len(examples) // STATISTICS_QUERIES + 1]
        inputs, _ = self._compute_update_inputs(sample)
        weights = normalize_l1(np.exp(sample.log_sampling_weights))
        inputs -= np.einsum("pqc,qc->pq", inputs, weights)[:, :, None]
        inputs = (inputs * np.sqrt(weights)).reshape(len(inputs), -1)
        return np.asarray(inputs @ inputs.T / len(sample))

    def _compute_update_inputs(self, batch: RankingExamples) -> tuple[Array, Array]:
        """Return the inputs of the weights of `update`, (weights, queries, candidates), and flat logits."""
        features = batch.features.reshape(-1, len(self.feature_names)).T.clip(*self.bounds)
        activations = self._compute_activations(features)
        inputs = np.vstack([features, activations[_HIDDEN_UNITS]]).reshape(-1, *batch.labels.shape)
        return inputs, self.output_weights @ activations

    def _compute_activations(self, features: Array) -> Array:
        """Map `features`, (features, candidates), to (units, candidates)."""
        activations = self.weights @ features
        activations += self.biases[:, None]
        np.maximum(activations[_HIDDEN_UNITS], 0, out=activations[_HIDDEN_UNITS])
        return np.asarray(activations)


@kernel
def _compute_logits(
    features: Array, bounds: Array, weights: Array, biases: Array, output_weights: Array
) -> Array:
    """Return the logit of each column of `features`, given the parameters of an `MlpRanker`."""
    feature_count, candidate_count = features.shape
    logits = np.zeros(candidate_count, features.dtype)
    for start in range(0, candidate_count, TILE_CANDIDATES):
        tile_logits = logits[start : start + TILE_CANDIDATES]
        tile = np.empty((feature_count, len(tile_logits)), features.dtype)
        for feature in range(feature_count):
            values = features[feature, start:]
            lower = bounds[0, feature]
            upper = bounds[1, feature]
            for n in range(len(tile_logits)):
                tile[feature, n] = min(max(values[n], lower), upper)
        inputs = np.dot(weights, tile)
        for unit in range(len(weights)):
            floor = np.float32(-np.inf if unit == _LINEAR_UNIT else 0)
            bias = biases[unit]
            output_weight = output_weights[unit]
            for n in range(len(tile_logits)):
                tile_logits[n] += output_weight * max(inputs[unit, n] + bias, floor)
    return logits


def _discount_by_rank(logits: Array, batch: RankingExamples) -> tuple[Array, Array]:
    """Return the softmax and the labels of the loss in `MlpRanker.compute_gradients`, given flat `logits`."""
    logits = logits.reshape(batch.labels.shape)
    descending = (np.arange(len(logits))[:, None], np.argsort(-logits, axis=1))
    ranks = np.empty_like(logits)
    ranks[descending] = np.exp(batch.log_sampling_weights[descending]).cumsum(axis=1)
    rank_discounts = (TOP_RANK + 10) / (TOP_RANK + ranks)
    logits = logits + batch.log_sampling_weights
    probabilities = normalize_l1(np.exp(logits - logits.max(axis=1, keepdims=True)) * rank_discounts)
    return probabilities, batch.labels * rank_discounts


def average_rankers(rankers: Sequence[MlpRanker]) -> MlpRanker:
    """Return one ranker whose logits are the mean of those of `rankers`, which share their `bounds`."""

    def merge_units(parameters: list[Array]) -> Array:
        linear_unit = np.mean([parameter[[_LINEAR_UNIT]] for parameter in parameters], axis=0)
        return np.concatenate([linear_unit, *(parameter[_HIDDEN_UNITS] for parameter in parameters)])

    output_weights = merge_units([ranker.output_weights for ranker in rankers])
    output_weights[_HIDDEN_UNITS] /= len(rankers)
    return replace(
        rankers[0],
        weights=merge_units([ranker.weights for ranker in rankers]),
        biases=merge_units([ranker.biases for ranker in rankers]),
        output_weights=output_weights,
    )


def train_network(
    prior: MlpRanker,
    sources: Sequence[WeightedExamples],
    rng: np.random.Generator,
    max_steps: int = MAX_STEPS,
) -> MlpRanker:
    """Train one network on `sources` with Adam, with weight decay toward the linear unit of `prior`.

    The optimized parameters apply to standardized features; the result's apply to raw ones.
    """
    mean, deviation, bounds = _compute_feature_statistics(sources)
    feature_count = len(prior.feature_names)
    prior_weights = np.zeros((HIDDEN_UNITS + 1, feature_count), np.float32)
    prior_weights[_LINEAR_UNIT] = prior.weights[_LINEAR_UNIT] * deviation * PRIOR_SCALE
    weights = rng.standard_normal(prior_weights.shape, np.float32) / np.float32(feature_count**0.5)
    weights[_LINEAR_UNIT] = prior_weights[_LINEAR_UNIT]
    biases = np.zeros(HIDDEN_UNITS + 1, np.float32)
    output_weights = np.zeros(HIDDEN_UNITS + 1, np.float32)
    output_weights[_LINEAR_UNIT] = 1

    def build_ranker() -> MlpRanker:
        raw_weights = weights / deviation
        return replace(
            prior,
            weights=raw_weights,
            biases=biases - raw_weights @ mean,
            output_weights=output_weights,
            bounds=bounds,
        )

    optimizer = Adam([weights, biases, output_weights])
    batch_sizes = (normalize_l1(np.array([share for _, share in sources])) * BATCH_QUERIES).astype(int)
    label_scales = [BATCH_QUERIES * examples.labels.sum() / len(examples) for examples, _ in sources]
    decay = WEIGHT_DECAY / (sum(len(examples) * share for examples, share in sources) + 500)
    query_count = sum(len(examples) for examples, _ in sources)
    max_epochs = max(MIN_EPOCHS, query_count // QUERIES_PER_EPOCH)
    step_count = min(max_steps, BASE_STEPS + query_count // 4, 1 + max_epochs * query_count // BATCH_QUERIES)
    for step in range(step_count):
        ranker = build_ranker()
        source_gradients = [
            ranker.compute_gradients(_sample_batch(examples, batch_size, label_scale, rng))
            for (examples, _), batch_size, label_scale in zip(sources, batch_sizes, label_scales, strict=True)
        ]
        weight_gradient, bias_gradient, output_gradient = (
            np.sum(gradients, axis=0) for gradients in zip(*source_gradients, strict=True)
        )
        weight_gradient = (weight_gradient - np.outer(bias_gradient, mean)) / deviation
        weight_gradient = weight_gradient + decay * (weights - prior_weights)
        output_gradient += decay * output_weights
        output_gradient[_LINEAR_UNIT] = 0
        learning_rate = LEARNING_RATE * min(1, 2.02 - 2 * step / step_count)  # decays over the second half
        optimizer.apply_gradients([weight_gradient, bias_gradient, output_gradient], learning_rate)
    return build_ranker()


def _compute_feature_statistics(sources: Sequence[WeightedExamples]) -> tuple[Array, Array, Array]:
    """Return each feature's mean, its standard deviation (1 if near constant), and `MlpRanker.bounds`."""
    samples = []
    for examples, _ in sources:
        queries = slice(None, None, len(examples) // STATISTICS_QUERIES + 1)
        samples.append(examples.features[queries][np.isfinite(examples.log_sampling_weights[queries])])
    sample = np.concatenate(samples)
    deviation = sample.std(axis=0)
    minimum = sample.min(axis=0)
    maximum = sample.max(axis=0)
    margin = CLIP_MARGIN * (maximum - minimum)
    bounds = np.stack([minimum - margin, maximum + margin])[..., None]
    return sample.mean(axis=0), np.where(deviation > 1e-3, deviation, 1).astype(np.float32), bounds


def _sample_batch(
    examples: RankingExamples, query_count: int, label_scale: float, rng: np.random.Generator
) -> RankingExamples:
    """Draw `query_count` queries with replacement, with their labels divided by `label_scale`."""
    queries = rng.integers(len(examples), size=query_count)
    return RankingExamples(
        features=examples.features[queries],
        log_sampling_weights=examples.log_sampling_weights[queries],
        labels=examples.labels[queries] / label_scale,
    )
