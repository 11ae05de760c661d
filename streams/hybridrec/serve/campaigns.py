"""Campaigns: the audiences of several items, in which each user gets only their best item."""

import asyncio
import heapq
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from hybridrec.domain.requests import Campaign
from hybridrec.domain.responses import round_score
from hybridrec.serve.audiences import USER_BATCH_SIZE
from hybridrec.serve.recommender import Recommender
from hybridrec_core.numeric.arrays import Array

type _BestItems = dict[str, tuple[int, float]]  # by user: the index and the score of their best item


class CampaignRow(NamedTuple):
    item: str
    user: str
    score: float


async def assign_campaign(recommender: Recommender, campaign: Campaign) -> list[CampaignRow]:
    """Return each candidate user under their best item of `campaign`, by item and then by score."""
    item_ids = list(dict.fromkeys(map(str, campaign.items)))
    best_items: _BestItems = {}
    if campaign.users is None:
        size = campaign.top or recommender.store.settings.audience
        audiences, scores_by_user = await recommender.audiences.find_audiences(item_ids, size)
        for users in audiences:
            best_items |= _find_best_items(
                {user: scores_by_user[user] for user in users if user not in best_items}
            )
            await recommender.scheduler.yield_to_requests()
    else:
        size = campaign.top or len(campaign.users)
        for batch in batched(map(str, campaign.users), USER_BATCH_SIZE, strict=False):
            new_users = [user for user in dict.fromkeys(batch) if user not in best_items]
            best_items |= _find_best_items(await recommender.audiences.score_users(item_ids, new_users))
            await recommender.scheduler.yield_to_requests()
    return await asyncio.to_thread(_build_campaign_rows, item_ids, best_items, size)


def _find_best_items(scores_by_user: Mapping[str, Array]) -> _BestItems:
    """Return the best item of each user who has a score above 0."""
    if not scores_by_user:
        return {}
    scores = np.array(list(scores_by_user.values()))
    columns = zip(scores_by_user, scores.argmax(axis=1).tolist(), scores.max(axis=1).tolist(), strict=True)
    return {user: (index, score) for user, index, score in columns if score > 0}


def _build_campaign_rows(item_ids: Sequence[str], best_items: _BestItems, size: int) -> list[CampaignRow]:
    """Return the `size` best users of each of `item_ids`."""
    sort_keys: list[list[tuple[float, str]]] = [[] for _ in item_ids]
    for user, (index, score) in best_items.items():
        heapq.heappush(sort_keys[index], (-score, user))  # unlike one long sort, it lets other threads run
    rows = []
    for item_id, heap in zip(item_ids, sort_keys, strict=True):
        for _ in range(min(size, len(heap))):
            negated_score, user = heapq.heappop(heap)
            rows.append(CampaignRow(item_id, user, round_score(-negated_score)))
    return rows
