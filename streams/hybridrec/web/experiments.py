"""The route for the results of experiments. A handler's docstring is its summary in the OpenAPI document."""

from hybridrec.domain.experiments import Experiments
from hybridrec.web.backend import Backend
from hybridrec.web.routing import RouteTable

ROUTES = RouteTable()


@ROUTES.register_route("GET", "/v1/experiments", Experiments)
async def get_experiments(backend: Backend) -> Experiments:
    """Each experiment's users, conversion, purchases and revenue by arm, with intervals and any winner."""
    recommender = await backend.require_recommender()
    return await recommender.experiments.build_report()
