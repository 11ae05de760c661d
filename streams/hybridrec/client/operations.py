"""The methods that inspect and control a deployment, as the dashboard does."""

from collections.abc import Iterable

from hybridrec.client.fields import Id
from hybridrec.client.transport import Transport
from hybridrec.domain.responses import DeadLetter, Health, Models, Status
lazy from hybridrec.domain.experiments import Experiments
lazy from hybridrec.ops.histories import History
lazy from hybridrec.ops.monitor import Overview
lazy from hybridrec.ops.products import Product, ProductSummary, Sales
lazy from hybridrec.ops.reports import Learned, Outcome
lazy from hybridrec.ops.scenarios import ScenarioListing
lazy from hybridrec.ops.search import Found


class OperationMethods(Transport):
    """Where keys are configured, all but the two probes need the API key."""

    async def status(self) -> Status:
        """Return the deployment's counts, its consumer lag and the model version."""
        return await self._get(Status, "/v1/status")

    async def check_liveness(self) -> Health:
        """Raise `UnreachableError` if an agent of the worker is stuck."""
        return await self._get(Health, "/healthz")

    async def check_readiness(self) -> Health:
        """Raise `UnreachableError` unless the worker can serve lists."""
        return await self._get(Health, "/readyz")

    async def get_metrics(self) -> str:
        """Return the worker's metrics, in the text format of Prometheus."""
        return await self._get(str, "/metrics")

    async def get_overview(self) -> Overview:
        """Return the workers, and samples of the last 15 minutes."""
        return await self._get(Overview, "/v1/overview")

    async def list_dead_letters(self) -> list[DeadLetter]:
        """Return a few recent dead letters of each error code."""
        return await self._get(list[DeadLetter], "/v1/dead-letters")

    async def get_outcome_report(self) -> Outcome:
        """Return the live hit rate by day, coverage and hubness."""
        return await self._get(Outcome, "/v1/outcome")

    async def get_model_report(self) -> Learned:
        """Return the model's tastes, irrelevant tags, signals and new items."""
        return await self._get(Learned, "/v1/learned")

    async def search_ids(self, text: str) -> Found:
        """Return the users whose id, and the items whose id or title, matches `text`."""
        return await self._get(Found, "/v1/search", q=text)

    async def get_product(self, item: Id) -> Product:
        """Return the catalogue fields, tag relevances and buyer count of the product of `item`."""
        return await self._get(Product, "/v1/items/{item}", item)

    async def get_sales(self, item: Id) -> Sales:
        """Return the purchases and buyers of the product of `item`, up to this moment."""
        return await self._get(Sales, "/v1/items/{item}/sales", item)

    async def get_history(self, user: Id, *, offset: int = 0, limit: int | None = None) -> History:
        """Return up to `limit` events of `user`, latest first, after the `offset` latest."""
        return await self._get(History, "/v1/users/{user}/history", user, offset=offset, limit=limit)

    async def get_products(self, items: Iterable[Id]) -> dict[str, ProductSummary]:
        """Return the title, price and attributes of each of `items` that is known."""
        return await self._post(dict[str, ProductSummary], "/v1/products", {"items": items})

    async def get_titles(self, items: Iterable[Id]) -> dict[str, str]:
        """Return the title of each of `items` that has one."""
        return await self._post(dict[str, str], "/v1/titles", {"items": items})

    async def get_experiments(self) -> Experiments:
        """Return each arm's users, conversion, purchases and revenue, with intervals."""
        return await self._get(Experiments, "/v1/experiments")

    async def list_scenarios(self) -> ScenarioListing:
        """Return the configured scenarios and experiments, and the fields that a filter can test."""
        return await self._get(ScenarioListing, "/v1/scenarios")

    async def list_models(self) -> Models:
        """Return the stored models, and the latest trainings."""
        return await self._get(Models, "/v1/models")

    async def request_training(self, *, afresh: bool = False) -> Models:
        """Ask for a training, and return without waiting for it. With `afresh`, it is a full fit."""
        return await self._post(Models, "/v1/models", {"afresh": afresh})

    async def pin_model(self, model: int | None) -> Models:
        """Serve the version `model` until further notice; with None, serve the latest again."""
        return await self._post(Models, "/v1/models/pin", {"model": model})
