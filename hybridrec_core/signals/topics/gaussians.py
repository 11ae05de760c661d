"""p(features | topic) as a mixture of diagonal Gaussians (Yoshii and Goto, equations 14-18, 25-26)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hybridrec_core.numeric.arrays import Array, normalize_l1

MIN_VARIANCE = 0.01  # of standardized features; a component on a single item would collapse to a point
MIN_DENSITY = 1e-200


@dataclass(frozen=True, kw_only=True, eq=False)
class GaussianMixture:
    """One set of components for each topic or, when they are tied, one set shared by all topics."""

    weights: Array  # (topics, components)
    means: Array  # (sets, components, dimensions)
    variances: Array  # (sets, components, dimensions)

    @classmethod
    def initialize_randomly(
        cls, features: Array, topic_count: int, component_count: int, is_tied: bool, rng: np.random.Generator
    ) -> Self:
        """Return unit-variance components centered on random rows of `features` (items × dimensions)."""
        set_count = 1 if is_tied else topic_count
        means = features[rng.integers(len(features), size=(set_count, component_count))].astype(np.float64)
        weights = normalize_l1(rng.random((topic_count, component_count)) + 1)
        return cls(weights=weights, means=means, variances=np.ones_like(means))

    def compute_log_density(self, features: Array) -> Array:
        """Return log p(x | z), (items, topics), for `features` of shape (items, dimensions)."""
        densities, log_scales = self._compute_component_densities(features)
        return np.asarray(np.log(self._sum_components(densities)) + log_scales)

    def run_m_step(self, features: Array, expected_counts: Array) -> GaussianMixture:
        """Return the mixture re-estimated on `features` (items × dimensions).

        `expected_counts` is (items, topics): the sum over users u of c(u, v) p(z | u, v, x).
        """
        densities, _ = self._compute_component_densities(features)
        ratios = expected_counts / self._sum_components(densities)
        if len(self.means) == 1:
            component_counts = self.weights * (ratios.T @ densities[:, 0])
            responsibilities = densities * (ratios @ self.weights)[:, None]
        else:
            responsibilities = densities * ratios[:, :, None] * self.weights
            component_counts = responsibilities.sum(axis=0)
        item_weights = normalize_l1(responsibilities.reshape(len(features), -1), axis=0).T
        means = (item_weights @ features).reshape(self.means.shape)
        second_moments = (item_weights @ np.square(features, dtype=np.float64)).reshape(means.shape)
        return GaussianMixture(
            weights=normalize_l1(component_counts + 1e-12),
            means=means,
            variances=np.maximum(second_moments - means**2, MIN_VARIANCE),
        )

    def _compute_component_densities(self, features: Array) -> tuple[Array, Array]:
        """Return densities (items, sets, components) divided by each set's maximum, and its logarithm."""
        set_count, component_count, dimension_count = self.means.shape
        means = self.means.reshape(-1, dimension_count)
        variances = self.variances.reshape(-1, dimension_count)
        constant_terms = (means**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1)
        quadratic_terms = np.square(features, dtype=np.float64) @ (1 / variances).T
        log_densities = features @ (means / variances).T - (quadratic_terms + constant_terms) / 2
        log_densities = log_densities.reshape(len(features), set_count, component_count)
        log_scales = log_densities.max(axis=2)
        return np.exp(log_densities - log_scales[:, :, None]), log_scales

    def _sum_components(self, densities: Array) -> Array:
        """Return the weighted sum of component `densities` for each topic: (items, topics)."""
        if len(self.means) == 1:
            return np.asarray(densities[:, 0] @ self.weights.T + MIN_DENSITY)
        return np.asarray(np.einsum("izm,zm->iz", densities, self.weights) + MIN_DENSITY)
