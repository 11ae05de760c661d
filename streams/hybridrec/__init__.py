"""A recommender that plugs into Kafka."""

lazy from hybridrec.client import AsyncClient, Client
lazy from hybridrec.domain.responses import ColdStart, DeadLetter, ModelRecord, Recommendations, ScoredItem
lazy from hybridrec.errors import ConflictError, InvalidRequestError, NotFoundError, Problem, UnreachableError
lazy from hybridrec.plugin import Plugin
lazy from hybridrec.settings import Settings
lazy from hybridrec.worker import mount

__all__ = [
    "AsyncClient",
    "Client",
    "ColdStart",
    "ConflictError",
    "DeadLetter",
    "InvalidRequestError",
    "ModelRecord",
    "NotFoundError",
    "Plugin",
    "Problem",
    "Recommendations",
    "ScoredItem",
    "Settings",
    "UnreachableError",
    "mount",
]
