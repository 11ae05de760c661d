"""One Markov chain of the relevance model, exact on any number of threads.

Users, words and items are each split into as many blocks as there are threads. A Dirichlet
distribution is the product of its blocks' masses and an independent Dirichlet within each block, so
once a sweep has sampled those few masses, tokens that share no block are independent. Each thread then
runs the collapsed sampler on one (source block, item block) pair, and the pairs rotate. A token's source
is the user of a purchase, or the word of a tag.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hybridrec_core.numeric.arrays import Array, CsrMatrix, get_row_indices, normalize_l1
from hybridrec_core.numeric.parallel import map_in_threads
from hybridrec_core.signals.topics import sweeps
from hybridrec_core.signals.topics.categorical import allocate_aligned
from hybridrec_core.signals.topics.sweeps import ITEM, SOURCE, TOPIC, CountBlock

INTERLEAVED_USER_COUNT = 8  # so that consecutive tokens rarely depend on the same user's counts
TOTALS_PADDING_ELEMENTS = 32  # prevents false sharing between the totals of two threads


class Priors(NamedTuple):
    """Dirichlet pseudo-counts; the paper sets all to one."""

    item: float = 1.0  # α
    user: float = 1.0  # β
    word: float = 1.0  # γ
    relevance: float = 1.0  # η
    topic: float = 1.0  # δ


class TopicWeights(NamedTuple):
    """Unnormalized topic weights, each (rows, topics), from which tokens get their initial topics."""

    users: Array
    words: Array
    items: Array


class BlockedCounts:
    """A rows × topics count matrix whose rows are assigned round-robin to blocks of nearly equal work.

    Args:
        token_counts: (rows,), the number of tokens of each row.
        topic_count: the number of columns.
        prior: the pseudo-count of one row.
        block_count: the number of blocks.
    """

    def __init__(self, token_counts: Array, topic_count: int, prior: float, block_count: int) -> None:
        self.row_count = len(token_counts)
        self.topic_count = topic_count
        order = np.argsort(-token_counts, kind="stable")
        self._block_rows = [order[block::block_count] for block in range(block_count)]
        # For each row: its index within its block, and the index of that block.
        self.local_indices, self.block_indices = np.divmod(np.argsort(order).astype(np.int32), block_count)
        block_sizes = [max(len(rows), 1e-9) for rows in self._block_rows]  # a prior must be positive
        matrices = [allocate_aligned(len(rows), topic_count, np.int32) for rows in self._block_rows]
        self.padded_width = matrices[0].shape[1]
        self.totals = np.zeros((block_count, self.padded_width + TOTALS_PADDING_ELEMENTS), np.int64)
        self.total_priors = prior * np.array(block_sizes)
        # The summed counts and priors of the rows in other partitions: one row, or none.
        self.remote_totals = np.zeros((0, topic_count))
        self.blocks = [
            CountBlock(matrix, self.totals[block], prior, self.total_priors[block])
            for block, matrix in enumerate(matrices)
        ]

    def sample_masses(self, rng: np.random.Generator) -> Array:
        """Sample each block's share of each topic's distribution: (blocks, topics)."""
        concentrations = self.totals[:, : self.topic_count] + self.total_priors[:, None]
        gammas = rng.standard_gamma(np.concatenate([concentrations, self.remote_totals]))
        return normalize_l1(gammas + 1e-12, axis=0)[: len(concentrations)]

    def get_topic_totals(self) -> Array:
        """Return the counts summed over all rows: (topics,)."""
        return np.asarray(self.totals[:, : self.topic_count].sum(axis=0))

    def get_counts(self) -> Array:
        """Return a copy of the counts in the original row order: int32 (rows, topics)."""
        counts = np.empty((self.row_count, self.topic_count), np.int32)
        for rows, block in zip(self._block_rows, self.blocks, strict=True):
            counts[rows] = block.counts[:, : self.topic_count]
        return counts

    def set_counts(self, counts: Array) -> None:
        """Overwrite the counts with `counts` (rows × topics, in the original row order)."""
        for rows, block in zip(self._block_rows, self.blocks, strict=True):
            block.counts[:, : self.topic_count] = counts[rows]
            block.totals[: self.topic_count] = block.counts[:, : self.topic_count].sum(axis=0)


class GibbsChain:
    """The sampler's state for one partition of users.

    Args:
        purchases: users × items, in integer counts.
        tags: words × items, in integer counts.
        topic_count: the number of topics.
        priors: the Dirichlet pseudo-counts.
        rng: the source of all randomness; the chain keeps and advances it.
        thread_count: the number of threads, and of blocks along each axis.
        make_initial_weights: returns the weights of the initial topics, which are otherwise uniform.
            It is a callable so that the weights are freed before the counts are populated.
    """

    def __init__(
        self,
        purchases: CsrMatrix,
        tags: CsrMatrix,
        topic_count: int,
        priors: Priors,
        rng: np.random.Generator,
        thread_count: int = 1,
        make_initial_weights: Callable[[], TopicWeights] | None = None,
    ) -> None:
        self.topic_count = topic_count
        self.priors = priors
        self.rng = rng
        self.thread_count = thread_count
        self.users = BlockedCounts(purchases.sum(axis=1), topic_count, priors.user, thread_count)
        self.words = BlockedCounts(tags.sum(axis=1), topic_count, priors.word, thread_count)
        self.background = BlockedCounts(tags.sum(axis=1), 1, priors.word, thread_count)
        item_token_counts = purchases.sum(axis=0) + tags.sum(axis=0)
        self.items = BlockedCounts(item_token_counts, topic_count, priors.item, thread_count)
        self._remote_item_counts = np.zeros((1, topic_count), np.int32)  # other partitions' part of `items`

        self.purchase_tokens = self._expand_counts(purchases, self.users)
        self.tag_tokens = self._expand_counts(tags, self.words)
        weights = TopicWeights(*map(_copy_aligned, make_initial_weights())) if make_initial_weights else None
        self._initialize_tokens(
            self.purchase_tokens, self.users, (weights.users, weights.items) if weights else None
        )
        self._initialize_tokens(
            self.tag_tokens, self.words, (weights.words, weights.items) if weights else None
        )
        del weights
        for token_blocks, sources in ((self.purchase_tokens, self.users), (self.tag_tokens, self.words)):
            for (source_block, item_block), tokens in token_blocks.items():
                sweeps.count_tokens(tokens, sources.blocks[source_block], self.items.blocks[item_block])

    def get_local_counts(self) -> tuple[Array, Array]:
        """Return this partition's token counts (items × topics) and its purchase counts (topics,)."""
        return self.items.get_counts() - self._remote_item_counts, self.users.get_topic_totals()

    def sync_global_counts(self, item_counts: Array, purchase_counts: Array, user_count: int) -> None:
        """Adopt the sums of `get_local_counts` over all partitions, which hold `user_count` users.

        Until the next call the other partitions' counts are held constant, as in Newman et al. (2009).
        That is an approximation, which a single partition does not need.
        """
        local_item_counts, local_purchase_counts = self.get_local_counts()
        self._remote_item_counts = item_counts - local_item_counts
        self.items.set_counts(item_counts)
        remote_prior = self.priors.user * (user_count - self.users.row_count)
        self.users.remote_totals = (purchase_counts - local_purchase_counts + remote_prior)[None]

    def run_sweep(self) -> None:
        """Resample every purchase and every tag once."""
        block_count = self.thread_count
        masses = self._sample_block_masses()
        seeds = self.rng.integers(2**64, size=(block_count, block_count, 2), dtype=np.uint64)

        def sweep_block(rotation: int, item_block: int) -> None:
            source_block = (item_block + rotation) % block_count
            pair = (source_block, item_block)
            purchase_seed, tag_seed = seeds[pair]
            items = self.items.blocks[item_block]
            users = self.users.blocks[source_block]
            sweeps.sweep_purchases(self.purchase_tokens[pair], users, items, masses[pair][0], purchase_seed)
            if len(self.tag_tokens[pair]):
                words = self.words.blocks[source_block]
                background = self.background.blocks[source_block]
                sweeps.sweep_tags(self.tag_tokens[pair], words, background, items, masses[pair][1:], tag_seed)

        for rotation in range(block_count):
            map_in_threads(partial(sweep_block, rotation), range(block_count), block_count)

    def _sample_block_masses(self) -> Array:
        """Sample the factors of a token's weight that couple blocks, and stay fixed during one sweep.

        Returns:
            (source blocks, item blocks, 3, padded topics). The third axis is: purchase, irrelevant
            tag, relevant tag.
        """
        rng = self.rng
        topic_sizes = self.items.get_topic_totals()
        scale = float(topic_sizes.sum()) + 1  # keeps the kernels' float32 weights far from underflow
        item_masses = self.items.sample_masses(rng)
        topic_probabilities = normalize_l1(rng.standard_gamma(topic_sizes + self.priors.topic) + 1e-12)
        item_masses = item_masses * topic_probabilities
        padded_masses = np.zeros((self.thread_count, self.thread_count, 3, self.items.padded_width))
        masses = padded_masses[..., : self.topic_count]
        masses[:, :, 0] = self.users.sample_masses(rng)[:, None]
        if any(len(tokens) for tokens in self.tag_tokens.values()):
            tag_counts = np.array([self.background.totals.sum(), self.words.totals.sum()])
            irrelevant_share, relevant_share = rng.dirichlet(tag_counts + self.priors.relevance)
            masses[:, :, 1] = irrelevant_share * self.background.sample_masses(rng)[:, None]
            masses[:, :, 2] = relevant_share * self.words.sample_masses(rng)[:, None]
        masses *= scale * item_masses[None, :, None]
        return padded_masses

    def _initialize_tokens(
        self,
        token_blocks: dict[tuple[int, int], Array],
        sources: BlockedCounts,
        weights: tuple[Array, Array] | None,
    ) -> None:
        """Give each token a topic, and replace its source and its item by their indices within their blocks.

        Topics are sampled by the aligned (source, item) `weights`, or else uniformly.
        """
        for tokens in token_blocks.values():
            if weights:
                sweeps.initialize_topics(tokens, *weights, self.rng.integers(2**64, dtype=np.uint64))
            else:
                tokens[:, TOPIC] = self.rng.integers(self.topic_count, size=len(tokens))
            tokens[:, SOURCE] = sources.local_indices[tokens[:, SOURCE]]
            tokens[:, ITEM] = self.items.local_indices[tokens[:, ITEM]]

    def _expand_counts(self, counts: CsrMatrix, sources: BlockedCounts) -> dict[tuple[int, int], Array]:
        """Expand `counts` (sources × items) into relevant tokens, keyed by (source block, item block)."""
        source_indices = np.repeat(get_row_indices(counts.indptr), counts.data.astype(int))
        item_indices = np.repeat(counts.indices, counts.data.astype(int))
        pair_indices = sources.block_indices.astype(np.uint16)[source_indices] * self.thread_count
        pair_indices += self.items.block_indices.astype(np.uint16)[item_indices]
        token_blocks = {}
        for source_block, item_block in np.ndindex(self.thread_count, self.thread_count):
            selected = np.flatnonzero(pair_indices == source_block * self.thread_count + item_block)
            interleaved = selected[: len(selected) - len(selected) % INTERLEAVED_USER_COUNT]
            interleaved[:] = interleaved.reshape(INTERLEAVED_USER_COUNT, -1).T.ravel()
            tokens = np.ones((len(selected), 4), np.uint32)
            tokens[:, SOURCE] = source_indices[selected]
            tokens[:, ITEM] = item_indices[selected]
            token_blocks[source_block, item_block] = tokens
        return token_blocks


def _copy_aligned(weights: Array) -> Array:
    """Return `weights` (rows × topics) as float32 in the layout of `allocate_aligned`."""
    row_count, topic_count = weights.shape
    aligned = allocate_aligned(row_count, topic_count, np.float32)
    aligned[:, :topic_count] = weights
    return aligned
