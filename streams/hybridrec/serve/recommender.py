"""A worker's lists and user profiles: reading what a request needs from the store, and caching the result."""

from collections import Counter
from collections.abc import Mapping

import msgspec
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from hybridrec.domain.filters import create_filter_error, parse_filters
from hybridrec.domain.requests import Ask, FilterDocument, ListQuery
from hybridrec.domain.responses import Recommendations, User, get_current_time
from hybridrec.domain.scenarios import Scenarios
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.serve.audiences import AudienceIndex
from hybridrec.serve.default_lists import ListPolicy, build_list_policy
from hybridrec.serve.experiments import ExperimentTracker, enroll_user, select_arm
from hybridrec.serve.follower import StateFollower
from hybridrec.serve.histories import HistoryReader
from hybridrec.serve.items import describe_topic
from hybridrec.serve.lists import build_response
from hybridrec.serve.ranker import RequestRanker
from hybridrec.serve.state import StoreServingState
from hybridrec.serve.surfaces import PERSONAL_SURFACE, Surface
from hybridrec.serve.trending import TrendingIndex
from hybridrec.settings import EXTERNAL_SCENARIO
from hybridrec.store.connection import Store
from hybridrec.store.histories import read_histories
from hybridrec.store.records import unpack_records
from hybridrec_core.data.interactions import Events
from hybridrec_core.numeric.topk import find_top_indices
from hybridrec_core.ranking.pipeline import recommend_items
from hybridrec_core.ranking.topics import infer_user_topics

CACHE_CAPACITY_ITEMS = 200_000  # over all cached lists
MAX_PROFILE_TOPICS = 8
MIN_PROFILE_TOPIC_SHARE = 0.03


class Recommender:
    """One worker's recommendations from one store.

    Attributes:
        follower: Holds the current serving state.
        audiences: Finds the users for an item.
        experiments: Reports the results of experiments.
        trending: Counts recent buyers.
    """

    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self.store = store
        self.scheduler = scheduler
        self.follower = StateFollower(store, scheduler)
        self.audiences = AudienceIndex(store, self.follower, scheduler)
        self.experiments = ExperimentTracker(store, self.follower, scheduler)
        self.trending = TrendingIndex(store, self.follower, scheduler)
        self._histories = HistoryReader(store)
        self._ranker = RequestRanker(self.follower, self._histories)
        self._scenarios = Scenarios(store.settings)
        self._default_query = self._scenarios.apply_defaults(Ask())
        self._list_policy: ListPolicy | None = None
        self._cache_generation = -1
        self._cache: LRUCache[bytes, Recommendations] = LRUCache(0)

    def get_list_policy(self, state: StoreServingState) -> ListPolicy:
        """Return what published lists follow in `state`."""
        if self._list_policy is None or self._list_policy.state is not state:
            self._list_policy = build_list_policy(state, self._default_query, self._list_policy)
        return self._list_policy

    def list_scenario_problems(self) -> list[str]:
        """Return a message for each condition of a scenario that matches nothing in the catalogue."""
        return self._scenarios.list_problems(self.follower.state.offers)

    def rank_default_lists(
        self, state: StoreServingState, histories: Mapping[str, bytes], events: Events
    ) -> dict[str, Recommendations]:
        """Return, and cache, the list of each user in `histories` under the default scenario.

        `events` are those packed histories, decoded by `state`.
        """
        request = self.get_list_policy(state).request
        ranked = recommend_items(state, events.to_histories(), request, threads=self.store.settings.threads)
        lists = {user: build_response(state, user, ranked, index) for index, user in enumerate(histories)}
        if self._default_query.candidates is None and not self._default_query.explain:
            cache = self._get_cache(state)
            for user, history in histories.items():
                query = msgspec.structs.replace(self._default_query, user=user)
                cache[_build_cache_key(PERSONAL_SURFACE, query, history)] = lists[user]
        return lists

    async def recommend_list(
        self, request: ListQuery, surface: Surface = PERSONAL_SURFACE, *, ignore_store: bool = False
    ) -> Recommendations:
        """Return the list of `surface` for `request`, and enroll its user in its experiment.

        With `ignore_store`, the user has no history and is not enrolled, and Redis is not needed.

        Raises:
            InvalidEventError: A filter, the scenario, the experiment or the page is invalid.
            ConflictError: The request's `tastes` are not those of the served model.
        """
        self.scheduler.record_request()
        user = None if request.user is None else str(request.user)
        if filters := request.list_filters():
            await self._validate_filters(filters, ignore_store=ignore_store)
        arm = None
        scenario_name = None
        if experiment := self._scenarios.get_experiment(request):
            assert request.experiment is not None and user is not None
            self._scenarios.apply_defaults(request)  # an invalid request must enroll in no arm
            if ignore_store:
                arm = select_arm(request.experiment, experiment, user)
            else:
                arm = await enroll_user(self.store, request.experiment, experiment, user)
            scenario_name = experiment.arms[arm]
        if scenario_name == EXTERNAL_SCENARIO:
            version = self.follower.state.model.version
            return Recommendations(user=user, items=[], source="external", model=version, arm=arm)

        query = self._scenarios.apply_defaults(request, scenario_name)
        history = b""
        if user is not None and not ignore_store:
            history = await self._histories.read_history(user)
        cache_key = _build_cache_key(surface, query, history)
        response = self._get_cache(self.follower.state).get(cache_key)
        if response is None:
            state, response = await self._ranker.rank_request(surface, query, history)
            if surface.is_cacheable and state is self.follower.state:
                self._get_cache(state)[cache_key] = response
        return msgspec.structs.replace(response, timestamp=get_current_time(), arm=arm)

    async def describe_user(self, user: str) -> User | None:
        """Return the purchases of `user`, net of returns, and their main topics; None if they are unknown."""
        histories = await read_histories(self.store, [user])
        if not histories[0]:
            return None
        state, events = await self.follower.decode_events(histories)
        item_keys = unpack_records(histories).item_keys[events.compute_net_quantities() > 0]
        purchases = Counter(self.follower.replica.item_ids_by_key[key] for key in item_keys.tolist())
        topics = []
        if state.model.version:
            shares = infer_user_topics(state.model, events.to_histories())[0]
            min_share = min(MIN_PROFILE_TOPIC_SHARE, shares.max())
            for topic in find_top_indices(shares, MAX_PROFILE_TOPICS):
                if shares[topic] >= min_share:
                    topics.append(describe_topic(state, topic, shares[topic]))
        return User(user=user, purchases=dict(purchases), tastes=topics, model=state.model.version)

    def _get_cache(self, state: StoreServingState) -> LRUCache[bytes, Recommendations]:
        """Return the cached lists of `state`'s generation. A list depends on nothing but that and its key."""
        if state.generation != self._cache_generation:
            self._cache_generation = state.generation
            self._cache = LRUCache(CACHE_CAPACITY_ITEMS, lambda response: len(response.items) + 1)
        return self._cache

    async def _validate_filters(self, filters: list[FilterDocument], *, ignore_store: bool) -> None:
        """Raise `InvalidEventError` if one of `filters` is malformed, or does not fit the catalogue."""
        expression = parse_filters(filters)
        if self.follower.state.offers.list_problems(expression) and not ignore_store:
            await self.follower.sync_state()  # the attribute may have just arrived
        if problems := self.follower.state.offers.list_problems(expression):
            raise create_filter_error(problems[0])


def _build_cache_key(surface: Surface, query: ListQuery, history: bytes) -> bytes:
    return xxh3_128_digest(msgspec.json.encode((repr(surface), query)) + history)
