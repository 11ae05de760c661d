"""Encoding items' tags, titles, categories, groups and feature vectors as matrices.

A term is a normalized tag, title word, title bigram or category.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np
import xxhash

from hybridrec_core.data.dataset import Item, Shop
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.tag_filter import estimate_tag_relevance
from hybridrec_core.data.tokens import normalize_term, tokenize_title
from hybridrec_core.errors import InvalidInputError
from hybridrec_core.numeric.arrays import (
    EPSILON,
    Array,
    CsrMatrix,
    build_csr_matrix,
    normalize_l2,
    replace_values,
    set_rows,
)
from hybridrec_core.options import Options

MAX_FEATURE_DIMENSIONS = 32  # longer feature vectors are reduced to this many principal components
MAX_STANDARDIZED_FEATURE = 30  # in absolute value
MIN_TAG_RELEVANCE = 0.5  # a tag below it is noise


@dataclass(frozen=True, eq=False, kw_only=True)
class ItemContent:
    """Encoded content, with one row for each item."""

    digests: Array  # uint64, (items,): `compute_digests` of the encoded items
    tag_votes: CsrMatrix  # (items, terms), without noise tags
    tfidf: CsrMatrix  # (items, terms), rows of unit norm
    group_matrix: CsrMatrix  # (items, groups + 1), one-hot; an item with no group stores a 0 in column 0
    features: Array  # float32, (items, dimensions), standardized; all zero for an item without features

    def __len__(self) -> int:
        return len(self.digests)

    @property
    def group_indices(self) -> Array:
        """Each item's group, numbered from 1; 0 if it has none."""
        return self.group_matrix.indices

    @property
    def has_content(self) -> bool:
        """Whether any item has a term, a group or features."""
        return bool(self.tfidf.nnz or self.group_indices.any() or self.features.any())

    def replace_rows(self, rows: Array, values: ItemContent) -> ItemContent:
        """Return this content with item `rows[n]` set to row n of `values`, grown if necessary."""
        return ItemContent(
            digests=set_rows(self.digests, rows, values.digests),
            tag_votes=set_rows(self.tag_votes, rows, values.tag_votes),
            tfidf=set_rows(self.tfidf, rows, values.tfidf),
            group_matrix=set_rows(self.group_matrix, rows, values.group_matrix),
            features=set_rows(self.features, rows, values.features),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ContentEncoder:
    """The vocabulary and projections that encode an `Item`. A refresh only appends to them."""

    language: str
    term_indices: Mapping[str, int]  # by `normalize_term` key
    term_labels: Sequence[str]  # each term's most common spelling
    tag_counts: Array  # (terms,): total votes as a tag
    tag_relevance: Array  # (terms,), from 0 to 1
    idf: Array  # (terms,)
    group_indices: Mapping[str, int]  # numbered from 1
    feature_mean: Array  # (input features,)
    feature_projection: Array  # (input features, dimensions)

    @classmethod
    def fit(cls, shop: Shop | PartitionedShop, options: Options) -> Self:
        """Fit an encoder to the items of `shop`, whose purchases determine the relevance of tags.

        Raises InvalidInputError if the items' feature vectors differ in length.
        """
        labels_by_key = _collect_terms(shop.items, options.language)
        groups = sorted({item.group for item in shop.items} - {""})
        feature_mean, feature_projection = _fit_feature_projection(shop.items)
        ones = np.ones(len(labels_by_key), np.float32)
        unweighted = cls(
            language=options.language,
            term_indices={key: index for index, key in enumerate(labels_by_key)},
            term_labels=list(labels_by_key.values()),
            tag_counts=ones,
            tag_relevance=ones,
            idf=ones,
            group_indices={group: index for index, group in enumerate(groups, start=1)},
            feature_mean=feature_mean,
            feature_projection=feature_projection,
        )
        tag_votes, text_counts = unweighted._count_terms(shop.items)
        tag_counts = tag_votes.sum(axis=0)
        tag_relevance = ones
        if options.priors != "paper":
            rng = np.random.default_rng(options.seed)
            estimates = estimate_tag_relevance(PartitionedShop.from_shop(shop), tag_votes, rng)
            tag_relevance = np.where(tag_counts > 0, estimates, ones)
        idf = _compute_idf(tag_votes + text_counts, len(shop.items))
        return replace(unweighted, tag_counts=tag_counts, tag_relevance=tag_relevance, idf=idf)

    def extend_vocabulary(self, items: Sequence[Item], item_count: int) -> Self:
        """Return an encoder that also knows the terms and groups of `items`, in a catalogue of `item_count`.

        They are appended, so what this encoder has encoded stays valid. A new tag counts as relevant.
        """
        labels_by_key = _collect_terms(items, self.language)
        new_keys = [key for key in labels_by_key if key not in self.term_indices]
        new_groups = sorted({item.group for item in items} - {"", *self.group_indices})
        if not (new_keys or new_groups):
            return self
        term_count = len(self.term_indices)
        new_group_indices = {group: n for n, group in enumerate(new_groups, len(self.group_indices) + 1)}
        extended = replace(
            self,
            term_indices={**self.term_indices, **{key: n for n, key in enumerate(new_keys, term_count)}},
            term_labels=[*self.term_labels, *(labels_by_key[key] for key in new_keys)],
            group_indices={**self.group_indices, **new_group_indices},
        )
        tag_votes, text_counts = extended._count_terms(items)
        new_idf = _compute_idf(tag_votes + text_counts, item_count)[term_count:]
        return replace(
            extended,
            tag_counts=np.append(self.tag_counts, tag_votes.sum(axis=0)[term_count:]),
            tag_relevance=np.append(self.tag_relevance, np.ones(len(new_keys), np.float32)),
            idf=np.append(self.idf, new_idf),
        )

    def encode_items(self, items: Sequence[Item]) -> ItemContent:
        """Encode `items`, ignoring unknown terms and groups, and feature vectors of another length."""
        tag_votes, text_counts = self._count_terms(items)
        tag_votes.data *= self.tag_relevance[tag_votes.indices] >= MIN_TAG_RELEVANCE
        tag_votes.eliminate_zeros()
        frequencies = CsrMatrix(tag_votes.maximum(text_counts.sign()))
        tfidf = replace_values(frequencies, np.log2(1 + frequencies.data) * self.idf[frequencies.indices])
        tfidf.eliminate_zeros()
        groups = np.array([self.group_indices.get(item.group, 0) for item in items], np.int32)
        group_shape = (len(items), len(self.group_indices) + 1)
        return ItemContent(
            digests=compute_digests(items),
            tag_votes=tag_votes,
            tfidf=normalize_l2(tfidf),
            group_matrix=build_csr_matrix(np.arange(len(items)), groups, groups > 0, group_shape),
            features=self._project_features(items),
        )

    def find_term_index(self, text: str) -> int:
        """Return the column of the term that `text` normalizes to, or -1 if it is unknown."""
        if not self.term_indices:
            return -1
        return self.term_indices.get(normalize_term(text, self.language), -1)

    def _project_features(self, items: Sequence[Item]) -> Array:
        """Return the standardized feature vectors of `items`: float32, (items, dimensions)."""
        features = np.zeros((len(items), self.feature_projection.shape[1]), np.float32)
        rows = [row for row, item in enumerate(items) if len(item.features) == len(self.feature_mean) > 0]
        if rows:
            vectors = np.array([items[row].features for row in rows])
            projected = (vectors - self.feature_mean) @ self.feature_projection
            features[rows] = np.clip(projected, -MAX_STANDARDIZED_FEATURE, MAX_STANDARDIZED_FEATURE)
        return features

    def _count_terms(self, items: Sequence[Item]) -> tuple[CsrMatrix, CsrMatrix]:
        """Return two (items, terms) matrices: tag votes, and occurrences in titles and categories."""
        find_term_index = cache(self.find_term_index)

        def build_matrix(occurrences: Iterable[tuple[int, str, float]]) -> CsrMatrix:
            values = (
                value for row, text, count in occurrences for value in (row, find_term_index(text), count)
            )
            triples = np.fromiter(values, np.float64).reshape(-1, 3)
            rows, columns, counts = triples[triples[:, 1] >= 0].T
            matrix = build_csr_matrix(rows, columns, counts, (len(items), len(self.term_indices)))
            return CsrMatrix(matrix.maximum(0))  # a vote may be retracted under another spelling

        tags = ((row, tag, votes) for row, item in enumerate(items) for tag, votes in item.tags.items())
        texts = (
            (row, text, 1)
            for row, item in enumerate(items)
            for text in (*_list_unigrams(item), *_iter_bigrams(item))
        )
        return build_matrix(tags), build_matrix(texts)


def compute_digests(items: Sequence[Item]) -> Array:
    """Return a uint64 hash of each item's id and content."""
    encode = msgspec.msgpack.Encoder(order="deterministic").encode
    return np.array([xxhash.xxh3_64_intdigest(encode(item)) for item in items], np.uint64)


def _compute_idf(term_counts: CsrMatrix, item_count: int) -> Array:
    """Return the weight of each column of `term_counts`, (items, terms), in a catalogue of `item_count`."""
    document_frequencies = term_counts.sign().sum(axis=0)
    idf = np.log((item_count + 1) / (document_frequencies + 1)) + 1
    return np.asarray(idf * np.minimum(document_frequencies / 2, 1))  # a term of a single item counts half


def _collect_terms(items: Sequence[Item], language: str) -> dict[str, str]:
    """Map each term's key to its preferred spelling: tags by votes, then unigrams, then repeated bigrams."""
    tag_votes: Counter[str] = Counter()
    for item in items:
        tag_votes.update(item.tags)
    bigram_counts = Counter(bigram for item in items for bigram in _iter_bigrams(item))
    labels_by_key: dict[str, str] = {}
    for text in [
        *sorted(tag_votes, key=lambda tag: (-tag_votes[tag], tag)),
        *sorted({unigram for item in items for unigram in _list_unigrams(item)}),
        *sorted(bigram for bigram, count in bigram_counts.items() if count > 1),
    ]:
        labels_by_key.setdefault(normalize_term(text, language), text)
    labels_by_key.pop("", None)
    return labels_by_key


def _list_unigrams(item: Item) -> list[str]:
    """Return the title's words and the categories."""
    return [*tokenize_title(item.title), *item.categories]


def _iter_bigrams(item: Item) -> Iterator[str]:
    """Iterate over the title's pairs of adjacent words."""
    return map(" ".join, pairwise(tokenize_title(item.title)))


def _fit_feature_projection(items: Sequence[Item]) -> tuple[Array, Array]:
    """Return the mean feature vector, and a matrix that standardizes centered vectors.

    The matrix drops constant features, and applies PCA if over `MAX_FEATURE_DIMENSIONS` remain.
    Raises InvalidInputError if the non-empty vectors differ in length.
    """
    items = [item for item in items if item.features]
    if not items:
        return np.zeros(0), np.zeros((0, 0))
    length = Counter(len(item.features) for item in items).most_common(1)[0][0]
    for item in items:
        if len(item.features) != length:
            raise InvalidInputError(
                f"item {item.id!r} has {len(item.features)} features where the others have {length}"
            )
    vectors = np.array([item.features for item in items])
    mean = vectors.mean(axis=0)
    deviation = vectors.std(axis=0)
    is_varying = deviation > 1e-9 * np.abs(mean) + EPSILON
    projection = np.diag(1 / (deviation + EPSILON))[:, is_varying]
    if projection.shape[1] > MAX_FEATURE_DIMENSIONS:
        standardized = (vectors - mean) @ projection
        variances, components = np.linalg.eigh(standardized.T @ standardized / len(vectors))
        largest = slice(-MAX_FEATURE_DIMENSIONS, None)
        projection = projection @ components[:, largest] / np.sqrt(variances[largest].mean())
    return mean, projection
