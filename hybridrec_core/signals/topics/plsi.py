"""Continuous pLSI (Yoshii and Goto): p(u, v, x) = Σ_z p(z) p(u | z) p(v | z) p(x | z), fitted by EM.

As in the paper, u is a user, v an item, x its feature vector, a its group and z a topic.
"""

from dataclasses import dataclass, replace

import numpy as np

from hybridrec_core.data.content import ItemContent
from hybridrec_core.numeric.arrays import Array, CsrMatrix, build_csr_matrix, normalize_l1, set_rows
from hybridrec_core.numeric.partitions import Partitions
from hybridrec_core.options import Options
from hybridrec_core.signals.topics.em import UserPartition
from hybridrec_core.signals.topics.gaussians import GaussianMixture
from hybridrec_core.signals.topics.model import TopicModel

DEFAULT_EM_STEPS = 60
DEFAULT_TIED_COMPONENTS = 32
SMOOTHING_PSEUDO_COUNT = 1e-4  # α - 1 of equations 22-24
MIN_PSEUDO_COUNT = 1e-12  # used without multinomial smoothing, so that no probability is zero
MIN_LOG_LIKELIHOOD_RATIO = -25  # of an item's features under any topic, against its best topic


@dataclass(frozen=True, kw_only=True, eq=False)
class PlsiModel(TopicModel):
    """A fitted model with one chain. `topic_sizes` is (topics,): p(z) × the total weight of all events."""

    group_probabilities: Array  # (groups + 1, topics): p(a | z); row 0, for items without a group, is ones
    gaussians: GaussianMixture | None  # p(x | z); None if no item has features
    feature_power: float  # the exponent of p(x | z)

    def predict_cold_items(self, groups: Array, features: Array) -> Array:
        """Return rows of `item_probabilities` for items without buyers, to which equation 28 assigns zero.

        Each item gets the weight of one purchase, distributed by p(z | group, features). `groups` is
        (items,), and `features` is (items, dimensions).
        """
        likelihoods, _ = _compute_feature_likelihoods(
            self.gaussians, features, self.feature_power, len(self.topic_sizes)
        )
        posterior = normalize_l1(self.topic_sizes * self.group_probabilities[groups] * likelihoods)
        return np.asarray(posterior / self.topic_sizes)


class PlsiTrainer:
    """The state of EM: call `run_step` repeatedly, then `build_model` once.

    A unit is what p(v | z) is estimated for: an item or, with group smoothing, a whole group.

    Args:
        counts: users × items event weights, partitioned by user.
        content: the groups and features of the same items.
        options: the topic count, smoothings, tempering, seed and threads.
        previous: a model to warm-start from, whose items are a prefix of `content`'s.
    """

    topic_probabilities: Array  # (topics,): p(z)
    user_normalizers: Array  # (topics,): p(u | z) is a user's smoothed topic count divided by this
    unit_probabilities: Array  # (units, topics): p(unit | z)

    def __init__(
        self,
        counts: Partitions[CsrMatrix],
        content: ItemContent,
        options: Options,
        previous: PlsiModel | None = None,
    ) -> None:
        self.content = content
        self.options = options
        self.user_count = counts.map_sum(lambda partition: partition.shape[0])
        self.item_weights = counts.map_sum(lambda partition: partition.sum(axis=0))
        is_grouped = (content.group_indices > 0) & ("groups" in options.smoothing)
        unit_labels = np.where(is_grouped, -content.group_indices, np.arange(len(content)))
        self.unit_indices = np.unique(unit_labels, return_inverse=True)[1]
        self.unit_membership = _build_membership_matrix(self.unit_indices)
        self.has_features = content.features.any(axis=1)
        self.is_smoothed = "multinomial" in options.smoothing
        self.pseudo_count = SMOOTHING_PSEUDO_COUNT if self.is_smoothed else MIN_PSEUDO_COUNT
        self.training_curve: list[float] = []

        self.gaussians = previous.gaussians if previous else self._initialize_gaussians()
        initial_model = _append_new_items(previous, content) if previous else None
        seeds = counts.make_seeds(options.seed)
        self.users = counts.map_partitions(_initialize_users, initial_model, options, seeds)
        if initial_model:
            self._update_multinomials(initial_model.item_probabilities)
        else:
            self._update_multinomials(self.users.map_sum(_initialize_item_counts))

    def run_step(self) -> float:
        """Run one E-step and one M-step. Returns the objective before the step (exact if untempered)."""
        feature_likelihoods, objective = self._evaluate_features()
        if self.is_smoothed:
            objective += self._compute_log_prior()
        item_factors = self.unit_probabilities[self.unit_indices] * feature_likelihoods
        item_counts, log_likelihood = self._run_e_step(item_factors, self.options.tempering)
        self._update_multinomials(item_counts)
        if self.gaussians:
            features = self.content.features[self.has_features]
            self.gaussians = self.gaussians.run_m_step(features, item_counts[self.has_features])
        objective = objective + log_likelihood
        self.training_curve.append(float(objective / max(self.item_weights.sum(), 1)))
        return objective

    def build_model(self) -> PlsiModel:
        """Return the fitted model. This may overwrite the users' state, so no step may follow it."""
        content = self.content
        item_probabilities = self.unit_probabilities[self.unit_indices]
        if len(self.unit_probabilities) < len(content):  # equation 28: from groups back to items
            item_factors = self._evaluate_features()[0] * np.ones_like(item_probabilities)
            item_counts, _ = self._run_e_step(item_factors, tempering=1)
            item_probabilities = normalize_l1(item_counts + np.float32(MIN_PSEUDO_COUNT), axis=0)
        group_probabilities = _build_membership_matrix(content.group_indices) @ item_probabilities
        group_probabilities += np.float32(MIN_PSEUDO_COUNT)
        group_probabilities[0] = 1
        model = PlsiModel(
            item_probabilities=item_probabilities,
            user_prior=(0.1 * self.options.tastes * self.topic_probabilities)[None],
            training_curve=self.training_curve,
            topic_sizes=(self.topic_probabilities * max(self.item_weights.sum(), 1)).astype(np.float32),
            group_probabilities=group_probabilities,
            gaussians=self.gaussians,
            feature_power=self.options.feature_power,
        )
        # Content supplies what an item lacks of one purchase's weight, so that a first view lowers no score.
        cold_items = np.flatnonzero(self.item_weights < 1)
        cold_rows = model.predict_cold_items(content.group_indices[cold_items], content.features[cold_items])
        cold_weights = self.item_weights[cold_items, None]
        cold_rows = (1 - cold_weights) * cold_rows + (cold_weights > 0) * item_probabilities[cold_items]
        return replace(model, item_probabilities=set_rows(item_probabilities, cold_items, cold_rows))

    def _initialize_gaussians(self) -> GaussianMixture | None:
        if not self.has_features.any():
            return None
        is_tied = "tying" in self.options.smoothing
        return GaussianMixture.initialize_randomly(
            self.content.features[self.has_features],
            topic_count=self.options.tastes,
            component_count=self.options.gaussians or (DEFAULT_TIED_COMPONENTS if is_tied else 1),
            is_tied=is_tied,
            rng=np.random.default_rng(self.options.seed),
        )

    def _evaluate_features(self) -> tuple[Array, float]:
        """Return the items' rescaled feature likelihoods, and the term of the objective that it removes."""
        likelihoods, log_scales = _compute_feature_likelihoods(
            self.gaussians, self.content.features, self.options.feature_power, self.options.tastes
        )
        return likelihoods, float(self.item_weights @ log_scales) if self.gaussians else 0.0

    def _compute_log_prior(self) -> float:
        """Return the log of the Dirichlet priors on p(u | z), p(z) and p(unit | z), up to a constant."""
        user_term = self.users.map_sum(
            lambda users: _sum_logs(users.topic_counts + np.float32(SMOOTHING_PSEUDO_COUNT))
        )
        user_term -= self.user_count * _sum_logs(self.user_normalizers)
        log_sum = user_term + _sum_logs(self.topic_probabilities) + _sum_logs(self.unit_probabilities)
        return float(SMOOTHING_PSEUDO_COUNT * log_sum)

    def _run_e_step(self, item_factors: Array, tempering: float) -> tuple[Array, float]:
        """Update every user partition; return the expected counts (items × topics) and the log-likelihood."""
        if tempering != 1:
            item_factors = item_factors ** np.float32(tempering)
        topic_scales = (self.topic_probabilities / self.user_normalizers).astype(np.float32)
        return self.users.map_sum(
            UserPartition.run_e_step, self.pseudo_count, topic_scales, item_factors, tempering
        )

    def _update_multinomials(self, item_counts: Array) -> None:
        """Run the M-step for p(z), p(u | z) and p(unit | z): equations 8-10 or, smoothed, 22-24 and 27."""
        topic_totals = self.users.map_sum(UserPartition.sum_topic_counts)
        self.topic_probabilities = normalize_l1(topic_totals + self.pseudo_count).astype(np.float32)
        self.user_normalizers = topic_totals + max(self.user_count, 1) * self.pseudo_count
        unit_counts = self.unit_membership @ item_counts + np.float32(self.pseudo_count)
        self.unit_probabilities = normalize_l1(unit_counts, axis=0)


def _append_new_items(model: PlsiModel, content: ItemContent) -> PlsiModel:
    """Return `model` with a row, predicted from content, for each item of `content` that it lacks."""
    new_group_rows = (0, content.group_matrix.shape[1] - len(model.group_probabilities))
    group_probabilities = np.pad(model.group_probabilities, [new_group_rows, (0, 0)], constant_values=1)
    model = replace(model, group_probabilities=group_probabilities)
    new_items = np.arange(len(model.item_probabilities), len(content))
    new_rows = model.predict_cold_items(content.group_indices[new_items], content.features[new_items])
    return replace(model, item_probabilities=set_rows(model.item_probabilities, new_items, new_rows))


def _initialize_users(
    counts: CsrMatrix, initial_model: TopicModel | None, options: Options, seed: list[int]
) -> UserPartition:
    """Return a partition's EM state, with mixtures inferred by `initial_model`, or else random."""
    if initial_model:
        (mixtures,) = initial_model.infer_mixtures(
            counts.indptr.astype(np.int64), counts.indices, counts.data[None]
        )
    else:
        shape = (counts.shape[0], options.tastes)
        mixtures = normalize_l1(np.random.default_rng(seed).random(shape, np.float32) + 0.1)
    return UserPartition(counts, mixtures * counts.sum(axis=1)[:, None], options.threads)


def _initialize_item_counts(users: UserPartition) -> Array:
    """Return initial (items, topics) counts, sharpened so that EM escapes the uniform fixed point."""
    return np.asarray(users.counts.T @ normalize_l1(users.topic_counts) ** 4)


def _sum_logs(values: Array) -> float:
    return float(np.log(values).sum(dtype=np.float64))


def _build_membership_matrix(labels: Array) -> CsrMatrix:
    """Return the labels × items indicator matrix, given each item's non-negative integer label."""
    shape = (labels.max(initial=0) + 1, len(labels))
    return build_csr_matrix(labels, np.arange(len(labels)), np.ones(len(labels)), shape)


def _compute_feature_likelihoods(
    gaussians: GaussianMixture | None, features: Array, power: float, topic_count: int
) -> tuple[Array, Array]:
    """Return p(x | z) ** `power` divided by each item's maximum, and the log of that maximum.

    The shapes are (items, topics) and (items,); without `gaussians` the first is one row of ones. An
    item whose `features` are all zero is equally likely under every topic.
    """
    if not gaussians:
        return np.ones((1, topic_count), np.float32), np.zeros(len(features))
    log_likelihoods = power * gaussians.compute_log_density(features) * features.any(axis=1, keepdims=True)
    log_scales = log_likelihoods.max(axis=1)
    log_ratios = np.maximum(log_likelihoods - log_scales[:, None], MIN_LOG_LIKELIHOOD_RATIO)
    return np.exp(log_ratios, dtype=np.float32), log_scales
