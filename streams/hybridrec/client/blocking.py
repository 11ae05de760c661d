"""The blocking client, which runs the methods of `AsyncClient` on an event loop of its own."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack
from functools import wraps
from typing import Any, Concatenate, Self

from hybridrec.client.http import REQUEST_TIMEOUT_SECONDS, AsyncClient
from hybridrec.client.records import RecordDecoder, decode_cold_start, decode_list, follow_records
from hybridrec.domain.responses import ColdStart, Recommendations
from hybridrec.errors import Problem
from hybridrec.settings import OutputKind, Settings


def _make_blocking[**Parameters, Result](
    method: Callable[Concatenate[AsyncClient, Parameters], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[Client, Parameters], Result]:
    """Return the method of `Client` that runs `method`, with the same signature and docstring."""

    @wraps(method)
    def run_method(self: Client, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._run_coroutine(method(self._async_client, *args, **kwargs))

    return run_method


class Client:
    """`AsyncClient` with blocking methods, which threads may share. Use it in a `with`, or `close` it."""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        url: str | None = None,
        timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
    ) -> None:
        self._async_client = AsyncClient(settings, url=url, timeout_seconds=timeout_seconds)
        self.settings = self._async_client.settings
        self.url = self._async_client.url
        self._exit_stack = AsyncExitStack()
        self._exit_stack.push_async_callback(self._async_client.aclose)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="hybridrec")
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections, and stop the background thread. Any later call raises `Problem`."""
        if self._loop.is_closed():
            return
        self._run_coroutine(self._exit_stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    send = _make_blocking(AsyncClient.send)
    submit_events = _make_blocking(AsyncClient.submit_events)
    purchase = _make_blocking(AsyncClient.purchase)
    tag = _make_blocking(AsyncClient.tag)
    item = _make_blocking(AsyncClient.item)
    dismiss = _make_blocking(AsyncClient.dismiss)
    merge = _make_blocking(AsyncClient.merge)
    forget = _make_blocking(AsyncClient.forget)

    recommend = _make_blocking(AsyncClient.recommend)
    recommend_for_user = _make_blocking(AsyncClient.recommend_for_user)
    similar = _make_blocking(AsyncClient.similar)
    bought_together = _make_blocking(AsyncClient.bought_together)
    buy_again = _make_blocking(AsyncClient.buy_again)
    trending = _make_blocking(AsyncClient.trending)
    new_arrivals = _make_blocking(AsyncClient.new_arrivals)
    audience = _make_blocking(AsyncClient.audience)
    campaign = _make_blocking(AsyncClient.campaign)
    user = _make_blocking(AsyncClient.user)

    status = _make_blocking(AsyncClient.status)
    check_liveness = _make_blocking(AsyncClient.check_liveness)
    check_readiness = _make_blocking(AsyncClient.check_readiness)
    get_metrics = _make_blocking(AsyncClient.get_metrics)
    get_overview = _make_blocking(AsyncClient.get_overview)
    list_dead_letters = _make_blocking(AsyncClient.list_dead_letters)
    get_outcome_report = _make_blocking(AsyncClient.get_outcome_report)
    get_model_report = _make_blocking(AsyncClient.get_model_report)
    search_ids = _make_blocking(AsyncClient.search_ids)
    get_product = _make_blocking(AsyncClient.get_product)
    get_sales = _make_blocking(AsyncClient.get_sales)
    get_history = _make_blocking(AsyncClient.get_history)
    get_products = _make_blocking(AsyncClient.get_products)
    get_titles = _make_blocking(AsyncClient.get_titles)
    get_experiments = _make_blocking(AsyncClient.get_experiments)
    list_scenarios = _make_blocking(AsyncClient.list_scenarios)
    list_models = _make_blocking(AsyncClient.list_models)
    request_training = _make_blocking(AsyncClient.request_training)
    pin_model = _make_blocking(AsyncClient.pin_model)

    def lists(self, *, idle: float | None = None) -> Iterator[Recommendations]:
        """Yield the published lists, as `AsyncClient.lists` does."""
        return self._follow_topic("recommendations", decode_list, idle)

    def cold_starts(self, *, idle: float | None = None) -> Iterator[ColdStart]:
        """Yield the cold-start records, as `AsyncClient.cold_starts` does."""
        return self._follow_topic("cold-start", decode_cold_start, idle)

    def _run_coroutine[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run `coroutine` on the background loop, and return its result. An interrupt cancels it."""
        if self._loop.is_closed():
            coroutine.close()
            raise Problem("the client is closed")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _follow_topic[Record](
        self, kind: OutputKind, decode: RecordDecoder[Record], idle_timeout_seconds: float | None
    ) -> Iterator[Record]:
        """Yield each record of the topic of `kind`. Records cross between the threads in batches."""
        batches = follow_records(self.settings, kind, decode, idle_timeout_seconds)
        self._exit_stack.push_async_callback(batches.aclose)

        async def fetch_batch() -> list[Record]:
            return await anext(batches, [])

        while records := self._run_coroutine(fetch_batch()):
            yield from records
