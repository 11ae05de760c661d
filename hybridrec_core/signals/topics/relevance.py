"""The relevance model (Sumi et al.): purchases and tags share topics, and a tag may be irrelevant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hybridrec_core.numeric.arrays import Array, CsrMatrix, normalize_l1, replace_values, set_rows
from hybridrec_core.numeric.partitions import Partitions, PerPartition
from hybridrec_core.options import Options
from hybridrec_core.signals.topics.gibbs import GibbsChain, Priors, TopicWeights
from hybridrec_core.signals.topics.model import TopicModel, infer_topic_counts

DEFAULT_SWEEPS = 270  # of a full fit, summed over all chains
MAX_CHAINS = 3
MIN_SWEEPS_PER_CHAIN = 30  # below which fewer chains are run
THINNING_INTERVAL_SWEEPS = 4  # between two states that are averaged
MAX_CURVE_POINTS = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class RelevanceModel(TopicModel):
    """A fitted relevance model.

    `item_probabilities` is the first factor of equation 7, and `topic_sizes` (chains × topics) is its
    denominator M_k + N_k + Iα. `user_prior` takes the role of β in the other two factors.
    """

    word_probabilities: Array  # (words, chains × topics): p(word | topic)
    item_prior: float  # α
    word_relevance: Array  # (words,): the fraction of each word's tags that were sampled as relevant

    def predict_cold_items(self, tag_votes: CsrMatrix) -> Array:
        """Return rows of `item_probabilities` for items with `tag_votes` (items × words) and no buyers."""
        prior = np.full_like(self.user_prior, self.item_prior)
        weights = tag_votes.data * self.word_relevance[tag_votes.indices]
        indptr = tag_votes.indptr.astype(np.int64)
        counts = infer_topic_counts(indptr, tag_votes.indices, weights, self.word_probabilities, prior)
        return np.asarray((counts + prior) / self.topic_sizes).reshape(len(counts), prior.size)


class _WarmStart(NamedTuple):
    """An earlier model's parameters, extended to the current items; each is (rows, chains, topics)."""

    user_prior: Array  # one row
    word_probabilities: Array
    item_probabilities: Array

    def select_chain(self, chain_index: int) -> _WarmStart:
        """Return the parameters of one chain, each (rows, topics)."""
        return _WarmStart(*(parameter[:, chain_index] for parameter in self))


class _MeanCounts(NamedTuple):
    """Token counts averaged over sampled states. The last axes are (chains, topics), or topics alone."""

    items: Array  # purchases and tags, per item
    words: Array  # relevant tags, per word
    purchases: Array  # in total


def fit_relevance_model(
    purchases: Partitions[CsrMatrix],
    tag_votes: CsrMatrix,
    options: Options,
    sweep_count: int,
    previous: RelevanceModel | None = None,
    previous_weight: float = 0.0,
    report_progress: Callable[[str], None] = lambda _: None,
) -> RelevanceModel:
    """Fit the model by Gibbs sampling, averaging the later states of each chain.

    Args:
        purchases: users × items in integer counts, partitioned by user.
        tag_votes: items × words; fractional votes are rounded up.
        options: the topic count, priors, seed and threads.
        sweep_count: the number of sweeps, summed over all chains.
        previous: a model to warm-start from, with a prefix of these words and of these items.
        previous_weight: the weight of `previous` in the average, from 0 to 1.
        report_progress: called with a description after each sweep.
    """
    item_count, word_count = tag_votes.shape
    topic_count = options.tastes
    user_count = purchases.map_sum(lambda partition: partition.shape[0])
    entry_count = purchases.map_sum(lambda partition: partition.nnz)
    priors = _choose_priors(options, user_count)
    tags = CsrMatrix(replace_values(tag_votes, np.ceil(tag_votes.data)).T.tocsr())
    no_tags = CsrMatrix(tags.shape, dtype=np.float32)
    partition_tags = PerPartition([tags, *[no_tags] * (len(purchases) - 1)])  # each tag is sampled once
    if previous:
        chain_count = len(previous.user_prior)
    else:
        chain_count = int(np.clip(sweep_count // MIN_SWEEPS_PER_CHAIN, 1, MAX_CHAINS))
    warm_start = _prepare_warm_start(previous, tag_votes) if previous else None
    means = _MeanCounts(
        items=np.zeros((item_count, chain_count, topic_count), np.float32),
        words=np.zeros((word_count, chain_count, topic_count), np.float32),
        purchases=np.zeros((chain_count, topic_count), np.float32),
    )

    training_curve: list[float] = []
    for chain_index in range(chain_count):
        seeds = purchases.make_seeds(options.seed, chain_index, entry_count)
        chain_start = warm_start.select_chain(chain_index) if warm_start else None
        chain_sweep_count = (sweep_count + chain_index) // chain_count
        training_curve += _run_chain(
            purchases.map_partitions(_create_chain, partition_tags, options, priors, seeds, chain_start),
            _MeanCounts(*(counts[..., chain_index, :] for counts in means)),
            user_count=user_count,
            sweep_count=chain_sweep_count,
            burn_in_sweeps=chain_sweep_count // (4 if previous else 2),
            should_record_curve=chain_index == 0,
            report_progress=report_progress,
        )

    item_counts, word_counts, purchase_counts = means
    word_relevance = word_counts.sum(axis=(1, 2)) / chain_count / np.maximum(tags.sum(axis=1), 1)
    if warm_start:
        previous_counts = warm_start.item_probabilities * item_counts.sum(axis=0)
        # The previous model says which topics an item has, and the current data how many tokens.
        previous_counts = normalize_l1(previous_counts) * item_counts.sum(axis=2, keepdims=True)
        item_counts += previous_weight * (previous_counts - item_counts)
        word_counts += previous_weight * (
            warm_start.word_probabilities * word_counts.sum(axis=0) - word_counts
        )
    token_counts = item_counts.sum(axis=0)
    topic_weights = (token_counts + priors.topic) / (purchase_counts + max(user_count, 1) * priors.user)
    topic_sizes = token_counts + np.float32(item_count * priors.item)
    item_probabilities = (item_counts + np.float32(priors.item)) / topic_sizes
    word_probabilities = normalize_l1(word_counts + np.float32(priors.word), axis=0)
    return RelevanceModel(
        item_probabilities=item_probabilities.reshape(item_count, chain_count * topic_count),
        user_prior=(priors.user * topic_count * normalize_l1(topic_weights)).astype(np.float32),
        training_curve=training_curve,
        topic_sizes=topic_sizes,
        word_probabilities=word_probabilities.reshape(word_count, chain_count * topic_count),
        item_prior=priors.item,
        word_relevance=word_relevance.astype(np.float32),
    )


def _choose_priors(options: Options, user_count: int) -> Priors:
    if options.priors == "paper":
        return Priors()
    # With δ = Uβ no topic is favored for being large, as in LDA.
    return Priors(item=0.02, user=0.1, word=0.02, relevance=1, topic=0.1 * user_count + 1)


def _prepare_warm_start(previous: RelevanceModel, tag_votes: CsrMatrix) -> _WarmStart:
    """Return the parameters of `previous`, with rows predicted from `tag_votes` for the items it lacks.

    A word that it lacks starts equally probable in every topic.
    """
    new_word_rows = (0, tag_votes.shape[1] - len(previous.word_relevance))
    word_probabilities = np.pad(
        previous.word_probabilities, [new_word_rows, (0, 0)], constant_values=1 / max(tag_votes.shape[1], 1)
    )
    word_relevance = np.pad(previous.word_relevance, new_word_rows)
    previous = replace(previous, word_probabilities=word_probabilities, word_relevance=word_relevance)
    new_items = np.arange(len(previous.item_probabilities), tag_votes.shape[0])
    new_rows = previous.predict_cold_items(tag_votes[new_items])
    item_probabilities = set_rows(previous.item_probabilities, new_items, new_rows)
    parameters = (previous.user_prior[None], previous.word_probabilities, item_probabilities)
    return _WarmStart(*(matrix.reshape(len(matrix), *previous.user_prior.shape) for matrix in parameters))


def _create_chain(
    purchases: CsrMatrix,
    tags: CsrMatrix,
    options: Options,
    priors: Priors,
    seed: list[int],
    warm_start: _WarmStart | None,
) -> GibbsChain:
    """Return the chain of one partition, initialized from one chain's `warm_start` or at random."""

    def make_initial_weights() -> TopicWeights:
        assert warm_start is not None
        prior, word_weights, item_weights = map(np.ascontiguousarray, warm_start)
        indptr = purchases.indptr.astype(np.int64)
        user_weights = infer_topic_counts(indptr, purchases.indices, purchases.data, item_weights, prior)
        user_weights += prior
        return TopicWeights(users=user_weights[:, 0], words=word_weights, items=item_weights)

    return GibbsChain(
        purchases,
        tags,
        topic_count=options.tastes,
        priors=priors,
        rng=np.random.default_rng(seed),
        thread_count=options.threads,
        make_initial_weights=make_initial_weights if warm_start else None,
    )


def _run_chain(
    chain: Partitions[GibbsChain],
    out: _MeanCounts,
    *,
    user_count: int,
    sweep_count: int,
    burn_in_sweeps: int,
    should_record_curve: bool,
    report_progress: Callable[[str], None],
) -> list[float]:
    """Run `sweep_count` sweeps of `chain`, and add the mean of its thinned states after burn-in to `out`.

    Returns the training curve, which is empty unless `should_record_curve`.
    """
    mean_item_counts, mean_word_counts, mean_purchase_counts = out
    sampled_sweeps = range(sweep_count, burn_in_sweeps - 1, -THINNING_INTERVAL_SWEEPS)
    sample_count = len(sampled_sweeps)
    curve_interval = sweep_count // MAX_CURVE_POINTS + 1
    is_distributed = len(chain) > 1
    training_curve = []
    for sweep in range(sweep_count + 1):
        if sweep:
            chain.map_collect(GibbsChain.run_sweep)
            report_progress("Gibbs sweep")
        is_curve_point = should_record_curve and sweep % curve_interval == 0
        if not (is_distributed or is_curve_point or sweep in sampled_sweeps):
            continue
        item_counts, purchase_counts = chain.map_sum(GibbsChain.get_local_counts)
        if is_distributed:
            chain.map_collect(GibbsChain.sync_global_counts, item_counts, purchase_counts, user_count)
        if is_curve_point:
            training_curve.append(_compute_log_likelihood(item_counts))
        if sweep in sampled_sweeps:
            mean_item_counts += np.divide(item_counts, sample_count, dtype=np.float32)
            mean_word_counts += chain.map_sum(lambda partition: partition.words.get_counts()) / sample_count
            mean_purchase_counts += purchase_counts / sample_count
    return training_curve


def _compute_log_likelihood(item_counts: Array) -> float:
    """Return the mean of log p(item | topic) over the tokens counted in `item_counts` (items × topics)."""
    counts = item_counts[item_counts > 0]
    totals = item_counts.sum(axis=0)
    return float((counts @ np.log(counts) - totals @ np.log(totals.clip(1))) / max(totals.sum(), 1))
