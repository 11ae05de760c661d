"""The Python clients. Each method is written once, for `AsyncClient`, `Client` and the plugin of `mount`."""

from hybridrec.client.blocking import Client
from hybridrec.client.http import AsyncClient

__all__ = ["AsyncClient", "Client"]
