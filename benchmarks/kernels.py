"""Gibbs sweeps against tomotopy's LDA, and EM steps against scikit-learn's NMF, on the same purchases."""

import warnings
from itertools import product
from statistics import median

import numpy as np
import tomotopy
from sklearn.decomposition import NMF
from threadpoolctl import threadpool_limits

import data
from data import measure_seconds
from hybridrec_core import Options, Shop
from hybridrec_core.data.content import ContentEncoder
from hybridrec_core.evaluation.baselines import remove_content
from hybridrec_core.numeric.arrays import Array, CsrMatrix, normalize_l1
from hybridrec_core.numeric.partitions import Partitions
from hybridrec_core.signals.topics.gibbs import GibbsChain, Priors
from hybridrec_core.signals.topics.plsi import PlsiTrainer

USER_PRIOR = 0.1  # LDA's α, for both samplers
ITEM_PRIOR = 0.02  # LDA's η
TOPIC_COUNTS = (16, 80, 256)
THREAD_COUNTS = (1, 2)
SWEEPS_PER_MEASUREMENT = 10
TARGET_SWEEPS = 100  # of tomotopy, whose held-out likelihood our sampler must then reach
SEED_COUNT = 10  # chains differ by as much as 25 sweeps gain, so fewer seeds would mostly measure noise


class HybridrecSampler:
    """The relevance model without tags, which is LDA."""

    def __init__(self, shop: Shop, topic_count: int, thread_count: int, seed: int) -> None:
        no_tags = CsrMatrix((0, len(shop.items)), dtype=np.float32)
        priors = Priors(item=ITEM_PRIOR, user=USER_PRIOR, topic=USER_PRIOR * len(shop.users))
        rng = np.random.default_rng(seed)
        self.chain = GibbsChain(shop.build_count_matrix(), no_tags, topic_count, priors, rng, thread_count)

    def run_sweeps(self, sweep_count: int) -> None:
        for _ in range(sweep_count):
            self.chain.run_sweep()

    def get_counts(self) -> tuple[Array, Array]:
        """Return the token counts as users × topics and items × topics."""
        return self.chain.users.get_counts(), self.chain.items.get_counts()


class TomotopySampler:
    """tomotopy's LDA, with one document per user."""

    def __init__(self, shop: Shop, topic_count: int, thread_count: int, seed: int) -> None:
        self.shop = shop
        self.thread_count = thread_count
        self.model = tomotopy.LDAModel(k=topic_count, alpha=USER_PRIOR, eta=ITEM_PRIOR, seed=seed)
        self.model.optim_interval = 0
        histories = shop.positive_histories
        for items in np.split(histories.items, histories.indptr[1:-1]):
            self.model.add_doc(list(map(str, items)), ignore_empty_words=True)
        self.run_sweeps(0)  # initializes the model outside the timed calls

    def run_sweeps(self, sweep_count: int) -> None:
        self.model.train(sweep_count, workers=self.thread_count)

    def get_counts(self) -> tuple[Array, Array]:
        """Return the token counts as users × topics and items × topics."""
        topics = np.concatenate([document.topics for document in self.model.docs])
        vocabulary_items = np.array(list(map(int, self.model.vocabs)))
        items = vocabulary_items[np.concatenate([document.words for document in self.model.docs])]
        user_counts = np.zeros((len(self.shop.users), self.model.k))
        item_counts = np.zeros((len(self.shop.items), self.model.k))
        np.add.at(user_counts, (self.shop.positive_histories.users, topics), 1)
        np.add.at(item_counts, (items, topics), 1)
        return user_counts, item_counts


def compare_sweeps(shop: Shop) -> None:
    """Print the time of one sweep per purchase."""
    data.print_header("tastes", "threads", "ours, ns a purchase", "tomotopy", "ratio", "against one thread")
    token_count = SWEEPS_PER_MEASUREMENT * len(shop.positive_histories.items)
    for topic_count in TOPIC_COUNTS:
        samplers = [
            sampler_class(shop, topic_count, thread_count, seed=0)
            for thread_count in THREAD_COUNTS
            for sampler_class in (HybridrecSampler, TomotopySampler)
        ]
        seconds = [
            [measure_seconds(sampler.run_sweeps, SWEEPS_PER_MEASUREMENT) for sampler in samplers]
            for _ in range(8)
        ]
        # The first round is a warm-up.
        nanoseconds = np.median(seconds[1:], axis=0).reshape(len(THREAD_COUNTS), 2) / token_count * 1e9
        for thread_count, (hybridrec_ns, tomotopy_ns) in zip(THREAD_COUNTS, nanoseconds, strict=True):
            data.print_row(
                topic_count,
                thread_count,
                round(hybridrec_ns, 1),
                round(tomotopy_ns, 1),
                round(tomotopy_ns / hybridrec_ns, 2),
                round(nanoseconds[0, 0] / hybridrec_ns, 2),
            )


def compare_convergence(shop: Shop) -> None:
    """Print the time that each sampler takes to reach tomotopy's held-out likelihood at `TARGET_SWEEPS`."""
    is_held_out = np.random.default_rng(0).random(len(shop.histories.items)) < 0.1
    train = shop.filter_events(~is_held_out)
    holdout = shop.histories.filter_events(is_held_out)

    def compute_log_likelihood(sampler: HybridrecSampler | TomotopySampler) -> float:
        user_counts, item_counts = sampler.get_counts()
        mixtures = normalize_l1(user_counts + USER_PRIOR)[holdout.users]
        item_probabilities = normalize_l1(item_counts + ITEM_PRIOR, axis=0)[holdout.items]
        return float(np.log((mixtures * item_probabilities).sum(axis=1)).mean())

    data.print_header("tastes", "threads", "held-out log-likelihood", "ours, s", "tomotopy, s", "ratio")
    for topic_count, thread_count in product(TOPIC_COUNTS, THREAD_COUNTS):
        peers = [TomotopySampler(train, topic_count, thread_count, seed) for seed in range(SEED_COUNT)]
        chains = [HybridrecSampler(train, topic_count, thread_count, seed) for seed in range(SEED_COUNT)]
        peer_seconds = median(measure_seconds(peer.run_sweeps, TARGET_SWEEPS) for peer in peers)
        target = np.mean(list(map(compute_log_likelihood, peers)))
        seconds = 0.0
        while np.mean(list(map(compute_log_likelihood, chains))) < target and seconds < 2 * peer_seconds:
            seconds += median(measure_seconds(chain.run_sweeps, SWEEPS_PER_MEASUREMENT) for chain in chains)
        ratio = peer_seconds / seconds
        data.print_row(
            topic_count, thread_count, target, round(seconds, 2), round(peer_seconds, 2), round(ratio, 2)
        )


def compare_em_steps(shop: Shop) -> None:
    """Print the time of one EM step, and of one multiplicative update of NMF with the same objective."""
    data.print_header("tastes", "EM step, ms", "NMF step, ms", "ratio")
    shop = remove_content(shop)
    counts = shop.build_weight_matrix()
    content = ContentEncoder.fit(shop, Options()).encode_items(shop.items)

    def measure_nmf_seconds(topic_count: int, step_count: int) -> float:
        nmf = NMF(
            topic_count, solver="mu", beta_loss="kullback-leibler", init="random", max_iter=step_count, tol=0
        )
        return measure_seconds(nmf.fit, counts)

    for topic_count in TOPIC_COUNTS:
        options = Options(tastes=topic_count, threads=1, tempering=1, smoothing=())
        trainer = PlsiTrainer(Partitions([counts]), content, options)
        em_ms = median(measure_seconds(trainer.run_step) for _ in range(11)) * 1000
        short_fit_seconds = measure_nmf_seconds(topic_count, 2)  # subtracted, to remove the setup time
        nmf_ms = (measure_nmf_seconds(topic_count, 12) - short_fit_seconds) / 10 * 1000
        data.print_row(topic_count, round(em_ms, 1), round(nmf_ms, 1), round(nmf_ms / em_ms, 1))


COMPARISONS = {"sweeps": compare_sweeps, "convergence": compare_convergence, "em": compare_em_steps}

if __name__ == "__main__":
    parser = data.create_parser(__doc__)
    parser.add_argument("--only", choices=COMPARISONS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        for name, compare in COMPARISONS.items():
            if arguments.only in (None, name):
                compare(data.load_shop(arguments.directory))
