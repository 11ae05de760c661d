"""Responses about items and latent topics, computed from one serving state."""

from hybridrec.domain.responses import ScoredItem, TagRelevance, Taste, round_score
from hybridrec.serve.state import StoreServingState
from hybridrec_core.numeric.arrays import Array
from hybridrec_core.ranking.similar import find_similar_items
from hybridrec_core.ranking.topics import get_tag_relevance, summarize_topic

TOPIC_SUMMARY_SIZE = 5  # items, and tags
UNKNOWN_TAG_RELEVANCE = 0.5


def build_scored_items(state: StoreServingState, item_rows: Array, scores: Array) -> list[ScoredItem]:
    """Return the ids and rounded `scores` of `item_rows`, without the padding of -1."""
    item_ids = state.model.item_ids
    pairs = zip(item_rows.tolist(), scores.tolist(), strict=True)
    return [ScoredItem(item_ids[row], round_score(score)) for row, score in pairs if row >= 0]


def list_similar_items(state: StoreServingState, item_id: str, top: int) -> list[ScoredItem]:
    """Return the `top` eligible items most similar to `item_id`; none if it or the model is absent."""
    row = state.find_item_row(item_id)
    if row is None or not state.model.version:
        return []
    return build_scored_items(state, *find_similar_items(state.model, row, state.eligible, top))


def describe_tags(state: StoreServingState, product_id: str) -> list[TagRelevance]:
    """Return the tags of a product in their commonest spellings, the most relevant first."""
    product = state.catalogue.products.get(product_id)
    encoder = state.model.encoder
    term_relevance = get_tag_relevance(state.model)
    relevance_by_tag = {}
    for tag, vote_count in product.tags.items() if product else ():
        if vote_count <= 0:
            continue
        term = encoder.find_term_index(tag)
        if term >= 0:
            relevance_by_tag[encoder.term_labels[term]] = round_score(term_relevance[term])
        else:
            relevance_by_tag[tag] = UNKNOWN_TAG_RELEVANCE
    tags = [TagRelevance(tag, relevance) for tag, relevance in relevance_by_tag.items()]
    return sorted(tags, key=lambda entry: (-entry.relevance, entry.tag))


def describe_topic(state: StoreServingState, topic: int, share: float) -> Taste:
    """Return the latent `topic`'s most typical eligible items and tags, with its given `share`."""
    item_rows, tags = summarize_topic(state.model, topic, state.eligible, TOPIC_SUMMARY_SIZE)
    item_ids = [state.model.item_ids[row] for row in item_rows]
    return Taste(number=int(topic), share=round_score(share), items=item_ids, tags=tags)
