"""Faust agents that take their input from an in-process channel.

Faust's own consumer acknowledges an event even when its agent fails, so no agent here reads a Kafka topic
through it. The batch consumer, a Faust timer and the wake-up stream send requests to the agents instead.
"""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, override

import faust
from mode.utils.queues import FlowControlEvent, ThrowableQueue

from hybridrec.errors import Problem


class AgentCrashedError(Problem):
    """An agent raised an unexpected exception. Faust logs its traceback, and restarts the agent."""


class _LocalChannel(faust.Channel[Any]):
    """A channel that the app's rebalances neither pause nor clear."""

    def __init__(self, app: faust.App, *, topic_name: str, **options: Any) -> None:
        super().__init__(app, **options)
        self._topic_name = topic_name

    @cached_property
    @override
    def queue(self) -> ThrowableQueue[Any]:
        return ThrowableQueue(flow_control=FlowControlEvent(initially_suspended=False))

    @override
    def get_topic_name(self) -> str:
        """Return the topic shown by `faust agents`, which omits an agent without one."""
        return self._topic_name

    @override
    def _clone_args(self) -> Mapping[str, Any]:
        return {**super()._clone_args(), "topic_name": self._topic_name}


@dataclass
class _Envelope[Request, Result]:
    request: Request
    reply: asyncio.Future[Result]
    context: contextvars.Context  # the caller's, so that heartbeats reach its TaskHealth
    handler_task: asyncio.Task[Result] | None = None


class Agent[Request, Result]:
    """A Faust agent that handles requests one at a time, and replies to each.

    A `Problem` from the handler becomes the reply's exception. Any other exception also crashes the agent,
    which Faust's supervisor restarts.
    """

    def __init__(
        self,
        app: faust.App,
        handler: Callable[[Request], Coroutine[Any, Any, Result]],
        *,
        name: str,
        topic_name: str,
    ) -> None:
        """Register the agent with `app`.

        `faust agents` shows its `name`, the `topic_name` that it reads or writes, and the first line of
        `handler`'s docstring.
        """
        self._handler = handler
        self._channel = _LocalChannel(app, topic_name=topic_name)

        async def handle_stream(envelopes: AsyncIterable[_Envelope[Request, Result]]) -> None:
            async for envelope in envelopes:
                await self._handle_envelope(envelope)

        handle_stream.__doc__ = (inspect.getdoc(handler) or "").partition("\n")[0]
        app.agent(self._channel, name=name)(handle_stream)

    async def call_handler(self, request: Request) -> Result:
        """Send `request` to the agent, and return the handler's result.

        Cancelling the caller cancels the handler, and waits until the handler has cleaned up.
        """
        reply: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        envelope: Any = _Envelope(request, reply, contextvars.copy_context())
        await self._channel.put(envelope)
        try:
            return await reply
        finally:
            if envelope.handler_task and not envelope.handler_task.done():
                await asyncio.wait([envelope.handler_task])

    async def _handle_envelope(self, envelope: _Envelope[Request, Result]) -> None:
        """Run the handler on one request, and complete its reply unless the caller has cancelled it."""
        reply = envelope.reply
        if reply.done():
            return
        task = asyncio.create_task(self._handler(envelope.request), context=envelope.context)
        envelope.handler_task = task
        reply.add_done_callback(lambda _: task.cancel())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:  # Faust is stopping the agent
            reply.cancel()
            raise
        if task.cancelled():
            reply.cancel()
            return
        error = task.exception()
        if reply.done():
            return
        if error is None:
            reply.set_result(task.result())
        elif isinstance(error, Problem):
            reply.set_exception(error)
        else:
            reply.set_exception(AgentCrashedError(f"unexpected {type(error).__name__}"))
            raise error
