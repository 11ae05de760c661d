"""The dashboard's on-demand reports: online quality, and a summary of the model.

The struct names are public, as OpenAPI schema names.
"""

import asyncio
from collections import Counter
from contextlib import aclosing
from itertools import islice

import numpy as np
from msgspec import Struct

from hybridrec.domain.responses import ScoredItem, ScoredUser, TagRelevance, Taste, round_score
from hybridrec.serve.items import describe_topic
from hybridrec.serve.recommender import Recommender
from hybridrec.serve.state import StoreServingState
from hybridrec.store import changelog, publications
from hybridrec.store.connection import Store
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.explain import compute_signal_importance
from hybridrec_core.ranking.metrics import compute_entropy
from hybridrec_core.ranking.model import Model
from hybridrec_core.ranking.topics import compute_topic_shares, get_tag_relevance

MAX_SAMPLED_LISTS = 20_000  # for coverage and hubness
MAX_REPORTED_DAYS = 60
MAX_HUBS = 8
MAX_TOPICS = 256
MAX_NOISE_TAGS = 60
RELEVANCE_THRESHOLD = 0.5  # a tag below it is noise
MAX_COLD_ITEMS = 6
COLD_AUDIENCE_SIZE = 5
SAMPLED_HISTORY_COUNT = 128  # for signal importance; rounded up to a whole number for each shard


class Day(Struct):
    """One UTC date's evaluated purchases (`judged`), and how many were in the user's and the popular list."""

    day: str
    judged: int = 0
    hits: int = 0
    popular_hits: int = 0


class Outcome(Struct):
    """The online hit rate by day, and the diversity of a sample of `lists` published lists.

    `shown` of the `on_sale` eligible items occur in the sample, and `entropy` is that of its first items.
    `hubs` are its most frequent items, each scored by the share of the lists that hold it.
    """

    days: list[Day]
    lists: int
    on_sale: int
    shown: int
    entropy: float
    hubs: list[ScoredItem]


class Arrival(Struct):
    """A cold item and its audience."""

    item: str
    users: list[ScoredUser]


class Learned(Struct):
    """A summary of the served model. `signals` is each signal's importance in a sample of users' lists."""

    model: int
    tastes: list[Taste]
    irrelevant: list[TagRelevance]
    irrelevant_count: int
    signals: dict[str, float]
    arrivals: list[Arrival]


async def build_outcome_report(recommender: Recommender) -> Outcome:
    """Return the daily hit counts, and the coverage and hubness of a sample of the published lists."""
    counts_by_day = await publications.read_daily_hit_counts(recommender.store)
    lists = await _sample_published_lists(recommender.store)
    return await asyncio.to_thread(_summarize_outcome, recommender.follower.state, counts_by_day, lists)


def _summarize_outcome(
    state: StoreServingState, counts_by_day: dict[str, Counter[str]], lists: list[list[bytes]]
) -> Outcome:
    """Return the report of the daily hit counts and of the item hashes of some published `lists`."""
    eligible_ids = [state.model.item_ids[row] for row in state.eligible.rows]
    ids_by_hash = dict(zip(publications.compute_short_hashes(eligible_ids), eligible_ids, strict=True))
    list_counts = Counter(
        ids_by_hash[item_hash]
        for item_hashes in lists
        for item_hash in item_hashes
        if item_hash in ids_by_hash
    )
    first_items = np.array([int.from_bytes(item_hashes[0]) for item_hashes in lists if item_hashes])
    return Outcome(
        days=[Day(day, **counts_by_day[day]) for day in sorted(counts_by_day)[-MAX_REPORTED_DAYS:]],
        lists=len(lists),
        on_sale=len(eligible_ids),
        shown=len(list_counts),
        entropy=compute_entropy(first_items),
        hubs=[
            ScoredItem(item_id, round_score(list_count / len(lists)))
            for item_id, list_count in list_counts.most_common(MAX_HUBS)
        ],
    )


async def build_model_report(recommender: Recommender) -> Learned:
    """Return the served model's topics, noise tags, signal importances and cold items; empty without one."""
    follower = recommender.follower
    settings = recommender.store.settings
    if not follower.state.model.version:
        return Learned(model=0, tastes=[], irrelevant=[], irrelevant_count=0, signals={}, arrivals=[])
    cold_items = [
        Arrival(item_id, await recommender.audiences.find_audience(item_id, COLD_AUDIENCE_SIZE))
        for item_id in await _find_newest_cold_items(recommender)
    ]
    state, events = await follower.decode_events(await _sample_histories(recommender.store))

    model = state.model
    topic_shares = compute_topic_shares(model)
    largest_topics = find_top_indices(topic_shares, MAX_TOPICS)
    noise_tags, noise_tag_count = _find_noise_tags(model)
    return Learned(
        model=model.version,
        tastes=[describe_topic(state, topic, topic_shares[topic]) for topic in largest_topics],
        irrelevant=noise_tags,
        irrelevant_count=noise_tag_count,
        signals=await asyncio.to_thread(
            compute_signal_importance, state, events.to_histories(), settings.repeats, settings.unseen
        ),
        arrivals=cold_items,
    )


async def _sample_published_lists(store: Store) -> list[list[bytes]]:
    """Return the item hashes of up to MAX_SAMPLED_LISTS published lists, spread evenly over the shards."""
    lists: list[list[bytes]] = []
    for shard in store.shards:
        cumulative_quota = MAX_SAMPLED_LISTS * (shard + 1) / len(store.shards)
        async with aclosing(publications.scan_list_publications(store, shard)) as shard_publications:
            async for _, publication in shard_publications:
                if len(lists) >= cumulative_quota:
                    break
                lists.append(publications.split_entries(publication.item_hashes))
    return lists


async def _sample_histories(store: Store) -> list[bytes]:
    """Return about SAMPLED_HISTORY_COUNT packed histories, from the start of each shard's changelog."""
    page_size = SAMPLED_HISTORY_COUNT // len(store.shards) + 1
    pages = await changelog.read_pages(store, "users", dict.fromkeys(store.shards, 0), page_size)
    return [history for page in pages.values() for history in page.values.values() if history]


async def _find_newest_cold_items(recommender: Recommender) -> list[str]:
    """Return up to MAX_COLD_ITEMS of the products that have a cold-start record, last model row first."""
    audiences = recommender.audiences
    await audiences.sync_index()
    item_ids = reversed(recommender.follower.state.model.item_ids)
    cold_ids = (item_id for item_id in item_ids if audiences.find_cold_customers(item_id) is not None)
    return list(islice(cold_ids, MAX_COLD_ITEMS))


def _find_noise_tags(model: Model) -> tuple[list[TagRelevance], int]:
    """Return the MAX_NOISE_TAGS most-voted tags below RELEVANCE_THRESHOLD, and the count of all such tags."""
    relevance = get_tag_relevance(model)
    vote_counts = model.encoder.tag_counts
    noise_terms = np.flatnonzero((relevance < RELEVANCE_THRESHOLD) & (vote_counts > 0))
    top_terms = noise_terms[find_top_indices(vote_counts[noise_terms], MAX_NOISE_TAGS)]
    tags = [TagRelevance(model.encoder.term_labels[term], round_score(relevance[term])) for term in top_terms]
    return tags, len(noise_terms)
