"""The migration of snapshot format 1, whose two rankers are stored by position and name no features."""

from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from msgspec import field
from msgspec.structs import asdict

from hybridrec_core.data.baskets import BasketStatistics
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.ranker import Objective
from hybridrec_core.snapshot.schema import (
    StoredAls,
    StoredAlsScore,
    StoredBasketStatistics,
    StoredContentKnn,
    StoredContentTopics,
    StoredModel,
    StoredModelBase,
    StoredNetwork,
    StoredRanker,
    StoredSignal,
    StoredSvd,
    StoredSvdScore,
)

# By type tag: each signal's name, and its features in the order of a format 1 ranker's inputs.
# This describes stored data, so it must not follow changes to the signals' order of features.
_FEATURES_BY_TAG = {
    "Trend": (
        "popularity",
        "buyers sales_short sales_medium sales_long age has_buyers "
        "history_size recent_history_size history_popularity_mean history_popularity_std",
    ),
    "Relevance": ("relevance", "binary slow_decay fast_decay"),
    "Plsi": ("plsi", "binary slow_decay fast_decay"),
    "Als": ("als_score", "binary slow_decay fast_decay"),
    "Svd": ("svd_score", "binary frequency slow_decay fast_decay"),
    "Together": ("ease", "binary frequency slow_decay fast_decay"),
    "Follows": ("cooccurrence", "binary frequency slow_decay fast_decay"),
    "Words": ("term_match", "binary frequency slow_decay fast_decay coherence"),
    "Group": ("group_match", "binary frequency slow_decay fast_decay coherence peer_count peer_mean_buyers"),
    "Kin": (
        "content_knn",
        "neighbors_binary neighbors_frequency neighbors_slow_decay neighbors_fast_decay "
        "embedding_binary embedding_frequency embedding_slow_decay embedding_fast_decay "
        "topics_binary topics_slow_decay topics_fast_decay "
        "popularity total_weight tag_votes term_count",
    ),
    "Ridge": ("content_ridge", "binary slow_decay fast_decay popularity"),
    "Repeats": (
        "repurchase",
        "in_history event_count total_weight time_decayed_short time_decayed_medium time_decayed_long "
        "last_event_age mean_interval basket_decayed_short basket_decayed_long repurchase_rate",
    ),
}
_WEIGHTED_ITEM_COUNT = 512  # of a history, which every signal of format 1 reads
_RENAMED_FEATURES = {
    f"content_knn.topics_{name}": f"content_topics.{name}" for name in ("binary", "slow_decay", "fast_decay")
}


class StoredContentKnnV1(StoredContentKnn, tag="Kin"):
    """The fields of both `StoredContentKnn` and `StoredContentTopics`."""

    mean_topic_roots: Array = field(name="usual")
    predicted_topics: Array = field(name="tastes")


AnyStoredSignalV1: Any = reduce(
    or_, set(StoredSignal.__subclasses__()) - {StoredContentKnn}, StoredContentKnnV1
)


class StoredModelV1(StoredModelBase):
    """The body of a snapshot in format 1."""

    signals: list[AnyStoredSignalV1]
    networks: tuple[StoredNetwork, StoredNetwork] = field(name="blends")  # without repeats, then with them


def migrate_format_1(stored: StoredModelV1) -> StoredModel:
    """Return `stored` in the current format. Raises ValueError for a signal that format 1 does not have."""
    feature_names: list[str] = []
    for signal in stored.signals:
        tag = signal.__struct_config__.tag
        if tag not in _FEATURES_BY_TAG:
            raise ValueError(f"format 1 has no signal {tag!r}")
        signal_name, names = _FEATURES_BY_TAG[tag]
        feature_names += [f"{signal_name}.{name}" for name in names.split()]
    feature_names = [_RENAMED_FEATURES.get(name, name) for name in feature_names]
    fields = asdict(stored)
    fields["signals"] = [part for signal in stored.signals for part in _split_signal(signal)]
    networks = zip((Objective.NEW_ITEMS, Objective.REPEATS), fields.pop("networks"), strict=True)
    rankers = {
        objective: StoredRanker(
            feature_names=tuple(feature_names), curvature=np.zeros((0, 0), np.float32), **asdict(network)
        )
        for objective, network in networks
    }
    return StoredModel(
        rankers=rankers,
        recent_item_count=_WEIGHTED_ITEM_COUNT,
        exploration=None,
        baskets=StoredBasketStatistics(**vars(BasketStatistics())),
        latest_event_time=np.inf,
        launch_times=np.full(len(stored.item_ids), np.nan),
        rejected_signals={},
        return_only_ids=[],
        full_fit_time_seconds=0,
        full_fit_duration_seconds=0,
        **fields,
    )


def _split_signal(signal: StoredSignal) -> list[StoredSignal]:
    """Return the format 1 `signal` in the current format, followed by the signal of its retired features."""
    if isinstance(signal, StoredAls):
        return [signal, StoredAlsScore()]
    if isinstance(signal, StoredSvd):
        return [signal, StoredSvdScore()]
    if isinstance(signal, StoredContentKnnV1):
        fields = asdict(signal)
        topics = StoredContentTopics(
            mean_topic_roots=fields.pop("mean_topic_roots"), predicted_topics=fields.pop("predicted_topics")
        )
        return [StoredContentKnn(**fields), topics]
    return [signal]
