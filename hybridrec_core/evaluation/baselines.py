"""The baselines of Sumi et al., section 4.3. Each is fitted to a shop, and returns a scorer of its users."""

from collections.abc import Callable

import numpy as np

from hybridrec_core.data.content import ContentEncoder
from hybridrec_core.data.dataset import Item, Shop
from hybridrec_core.numeric.arrays import EPSILON, Array, CsrMatrix
from hybridrec_core.options import Options

type Scorer = Callable[[Array], Array]  # user indices -> a new array of scores, (those users, all items)


def remove_content(shop: Shop) -> Shop:
    """Return `shop` without item content. On it, the relevance model is LDA (equations 15-16)."""
    return Shop(shop.users, [Item(item.id) for item in shop.items], shop.histories)


def fit_unigram(shop: Shop) -> Scorer:
    """Score each item by its number of positive events (equation 19)."""
    event_counts = np.bincount(shop.positive_histories.items, minlength=len(shop.items)).astype(np.float32)
    return lambda users: np.tile(event_counts, (len(users), 1))


def fit_user_cf(shop: Shop) -> Scorer:
    """Score items by other users' counts, weighted by Pearson correlation (equations 17-18).

    Terms that are the same for all of one user's items are omitted.
    """
    counts = shop.build_count_matrix()
    item_count = len(shop.items)
    means = counts.sum(axis=1) / item_count
    centered_norms = np.sqrt(((counts * counts).sum(axis=1) - item_count * means**2).clip(0)) + EPSILON

    def score_items(users: Array) -> Array:
        centered_products = (counts @ counts[users].T).toarray() - item_count * np.outer(means, means[users])
        correlations = (centered_products / centered_norms[:, None] / centered_norms[users]).astype(
            np.float32
        )
        correlations[users, np.arange(len(users))] = 0
        return np.asarray((counts.T @ correlations).T)

    return score_items


def fit_naive_bayes(shop: Shop, options: Options) -> Scorer:
    """Score items by the log odds of their tags under each user's purchases (equation 20).

    If no item has tags, the terms of titles and categories are used. `options` gives their language.
    """
    encoder = ContentEncoder.fit(shop, options.model_copy(update={"priors": "paper"}))  # no tag filter
    content = encoder.encode_items(shop.items)
    term_counts = content.tag_votes if content.tag_votes.nnz else content.tfidf.sign()
    item_terms = CsrMatrix(term_counts.sign())
    total_counts = term_counts.sum(axis=0)
    purchases = shop.purchase_matrix.sign()

    def score_items(users: Array) -> Array:
        positive_counts = (purchases[users] @ term_counts).toarray()
        negative_counts = total_counts - positive_counts
        log_odds = _compute_log_probabilities(positive_counts) - _compute_log_probabilities(negative_counts)
        return np.asarray((item_terms @ log_odds.T).T)

    return score_items


def _compute_log_probabilities(counts: Array) -> Array:
    """Return the log of the distribution in each row of `counts`, with add-one smoothing."""
    return np.asarray(np.log((counts + 1) / (counts + 1).sum(axis=1, keepdims=True)))
