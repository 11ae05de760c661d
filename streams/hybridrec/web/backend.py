"""The worker's components that route handlers use."""

from aiohttp import web

from hybridrec.domain.scenarios import Scenarios
from hybridrec.errors import UnreachableError
from hybridrec.ops.metrics import MetricsExporter
from hybridrec.ops.monitor import Monitor
from hybridrec.runtime import kafka
from hybridrec.runtime.scheduler import Scheduler
from hybridrec.serve.recommender import Recommender
from hybridrec.settings import Settings
from hybridrec.store.changelog import ItemIdReader

NOT_READY_MESSAGE = "the worker is still starting, or cannot reach Redis"
READY_TIMEOUT_SECONDS = 5  # how long a request waits for a new worker to load its model


class Backend:
    """What route handlers take as their first argument. It exists before any server has been reached.

    Attributes:
        producer: For events that arrive over HTTP.
        item_id_reader: Counts the items of the recommender's store; None until a recommender is attached.
    """

    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self.settings = settings
        self.scenarios = Scenarios(settings)
        self.monitor = Monitor(settings, scheduler)
        self.metrics = MetricsExporter(self.monitor)
        self.producer = kafka.Producer(settings)
        self.item_id_reader: ItemIdReader | None = None
        self._scheduler = scheduler
        self._recommender: Recommender | None = None

    def attach_recommender(self, recommender: Recommender) -> None:
        """Serve from `recommender` once it is ready, instead of from any earlier one."""
        self._recommender = recommender
        self.monitor.recommender = recommender
        self.item_id_reader = ItemIdReader(recommender.store)

    @property
    def is_ready(self) -> bool:
        """Whether a recommender is attached, and has loaded the catalogue and any active model."""
        return self._recommender is not None and self._recommender.follower.is_ready

    async def require_recommender(self) -> Recommender:
        """Return the recommender, or raise `UnreachableError` if not ready within READY_TIMEOUT_SECONDS."""
        if not self.is_ready:
            await self._scheduler.wait_until(self._check_readiness, READY_TIMEOUT_SECONDS)
        if self._recommender is None or not self.is_ready:
            raise UnreachableError(NOT_READY_MESSAGE)
        return self._recommender

    async def require_item(self, item_id: str) -> Recommender:
        """Return the recommender, after syncing it with the store if its state does not know `item_id`.

        Raises:
            UnreachableError: The recommender is not ready, or the sync cannot reach Redis.
            web.HTTPNotFound: The store does not know the item either.
        """
        recommender = await self.require_recommender()
        follower = recommender.follower
        if follower.state.find_item_row(item_id) is None:
            await follower.sync_state()
        if follower.state.find_item_row(item_id) is None:
            raise web.HTTPNotFound(reason="no such item")
        return recommender

    async def _check_readiness(self) -> bool:
        return self.is_ready
