"""The E-step of continuous pLSI (Yoshii and Goto, equation 4) over blocks of users."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hybridrec_core.numeric.arrays import EPSILON, Array, CsrMatrix
from hybridrec_core.numeric.parallel import kernel, map_in_threads
from hybridrec_core.numeric.prefetch import PREFETCH_DISTANCE_ROWS, prefetch_row


class SufficientStatistics(NamedTuple):
    """Sums of c(u, v) p(z | u, v, x) over a block of users."""

    user_counts: Array  # (the block's users, topics)
    item_counts: Array  # (all items, topics)
    log_likelihood: float


def merge_statistics(blocks: list[SufficientStatistics]) -> SufficientStatistics:
    """Combine the statistics of consecutive `blocks` of users into those of all of them (section 3.4)."""
    user_counts, item_counts, log_likelihoods = zip(*blocks, strict=True)
    return SufficientStatistics(
        user_counts=np.concatenate(user_counts),
        item_counts=sum(item_counts[1:], item_counts[0]),
        log_likelihood=sum(log_likelihoods),
    )


def compute_statistics(counts: CsrMatrix, user_factors: Array, item_factors: Array) -> SufficientStatistics:
    """Run the E-step on `counts` (users × items).

    The posterior is p(z | u, v, x) ∝ user_factors[u, z] × item_factors[v, z], both float32.
    """
    user_counts = np.zeros_like(user_factors)
    item_counts = np.zeros_like(item_factors)
    normalizers = np.empty(counts.nnz, np.float32)
    _accumulate_statistics(
        counts.indptr,
        counts.indices,
        counts.data,
        user_factors,
        item_factors,
        user_counts,
        item_counts,
        normalizers,
    )
    user_counts *= user_factors
    item_counts *= item_factors
    log_likelihood = (counts.data * np.log(normalizers)).sum(dtype=np.float64)
    return SufficientStatistics(user_counts, item_counts, float(log_likelihood))


class UserPartition:
    """The EM state of one partition of users.

    Attributes:
        counts: users × items, c(u, v).
        topic_counts: (users, topics), the expected counts, to which p(u | z) is proportional.
    """

    def __init__(self, counts: CsrMatrix, topic_counts: Array, thread_count: int) -> None:
        self.counts = counts
        self.topic_counts = topic_counts
        self._thread_count = thread_count
        # One block of consecutive users per thread, with about equally many entries in each.
        split_rows = np.searchsorted(counts.indptr, np.linspace(0, counts.nnz, thread_count + 1)[1:-1])
        row_slices = [slice(start, stop) for start, stop in pairwise([0, *split_rows, counts.shape[0]])]
        self._blocks = [(rows, counts[rows]) for rows in row_slices]

    def sum_topic_counts(self) -> Array:
        """Return `topic_counts` summed over users: float64 (topics,)."""
        return np.asarray(self.topic_counts.sum(axis=0, dtype=np.float64))

    def run_e_step(
        self, pseudo_count: float, topic_scales: Array, item_factors: Array, tempering: float
    ) -> tuple[Array, float]:
        """Run the E-step with p(z) p(u | z) = (topic_counts + `pseudo_count`) × `topic_scales`.

        That product is raised to the power `tempering`; `item_factors` (items × topics) must already
        be. Replaces `topic_counts`, and returns the expected item counts and the log-likelihood.
        """

        def process_block(block: tuple[slice, CsrMatrix]) -> SufficientStatistics:
            rows, counts = block
            user_factors = (self.topic_counts[rows] + np.float32(pseudo_count)) * topic_scales
            if tempering != 1:
                user_factors = user_factors ** np.float32(tempering)
            return compute_statistics(counts, user_factors, item_factors)

        statistics = merge_statistics(map_in_threads(process_block, self._blocks, self._thread_count))
        self.topic_counts = statistics.user_counts
        return statistics.item_counts, statistics.log_likelihood


@kernel
def _accumulate_statistics(
    indptr: Array,
    item_indices: Array,
    counts: Array,
    user_factors: Array,
    item_factors: Array,
    user_sums: Array,
    item_sums: Array,
    normalizers: Array,
) -> None:
    """Fill `normalizers`, and add to `user_sums` and `item_sums`, for each CSR entry n = (u, v).

    normalizers[n] = Σ_z user_factors[u, z] item_factors[v, z]. With ratio = counts[n] / normalizers[n],
    user_sums[u] gains ratio × item_factors[v], and item_sums[v] gains ratio × user_factors[u].
    """
    topic_count = user_factors.shape[1]
    for user in range(len(user_factors)):
        for n in range(indptr[user], indptr[user + 1]):
            if n + PREFETCH_DISTANCE_ROWS < len(item_indices):
                prefetch_row(item_factors, item_indices[n + PREFETCH_DISTANCE_ROWS])
                prefetch_row(item_sums, item_indices[n + PREFETCH_DISTANCE_ROWS])
            item = np.uint32(item_indices[n])
            normalizer = np.float32(EPSILON)
            for z in range(topic_count):
                normalizer += user_factors[user, z] * item_factors[item, z]
            normalizers[n] = normalizer
            ratio = counts[n] / normalizer
            for z in range(topic_count):
                user_sums[user, z] += ratio * item_factors[item, z]
            for z in range(topic_count):
                item_sums[item, z] += ratio * user_factors[user, z]
