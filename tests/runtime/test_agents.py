"""Agents on a real Faust app, which has no Kafka topics."""

import asyncio

import faust
import pytest
from faust.app import base

from hybridrec import Problem
from hybridrec.runtime.agents import Agent, AgentCrashedError


class AgentsOnlyApp(faust.App):
    class BootStrategy(base.BootStrategy):
        enable_kafka = False


async def call_request(request):
    """Await the request."""
    return await request()


async def raise_error(error):
    raise error


@pytest.fixture
async def app(tmp_path):
    return AgentsOnlyApp("test", web_enabled=False, datadir=tmp_path, loop=asyncio.get_running_loop())


@pytest.fixture
async def agent(app):
    agent = Agent(app, call_request, name="test.agent", topic_name="test.topic")
    await app.start()
    yield agent
    await app.stop()


def get_actor(app):
    (actor,) = app.agents["test.agent"].supervisor._services
    return actor


async def test_problem_reaches_the_caller_without_a_restart(app, agent):
    actor = get_actor(app)
    with pytest.raises(Problem, match="outage"):
        await agent.call_handler(lambda: raise_error(Problem("outage")))
    assert await agent.call_handler(lambda: asyncio.sleep(0, "result")) == "result"
    assert get_actor(app) is actor


async def test_faust_restarts_an_agent_after_an_unexpected_error(app, agent):
    actor = get_actor(app)
    with pytest.raises(AgentCrashedError, match="unexpected KeyError"):
        await agent.call_handler(lambda: raise_error(KeyError()))
    async with asyncio.timeout(30):
        assert await agent.call_handler(lambda: asyncio.sleep(0, "result")) == "result"
    assert get_actor(app) is not actor


async def test_cancelled_caller_waits_for_the_handler_to_clean_up(agent):
    has_started = asyncio.Event()
    steps = []

    async def run_until_cancelled():
        try:
            has_started.set()
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            steps.append("cleaned up")

    caller = asyncio.create_task(agent.call_handler(run_until_cancelled))
    await has_started.wait()
    caller.cancel()
    await asyncio.wait([caller])
    assert steps == ["cleaned up"]
    assert await agent.call_handler(lambda: asyncio.sleep(0, "result")) == "result"
