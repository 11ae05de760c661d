"""Running every check."""

from collections.abc import AsyncIterator

from hybridrec.errors import Problem
from hybridrec.ops.checks.kafka import check_kafka
from hybridrec.ops.checks.redis import check_redis
from hybridrec.ops.checks.result import CheckResult
from hybridrec.ops.lag import describe_recreated_topic
from hybridrec.ops.status import read_input_progress
from hybridrec.settings import Settings
from hybridrec.store.connection import open_store


async def run_checks(settings: Settings) -> AsyncIterator[CheckResult]:
    """Yield the result of each check as it completes. Missing hybridrec topics are created.

    A server's `Problem` becomes a failed result, and skips the remaining checks of that server.
    """
    has_all_passed = True
    for server_checks in (check_redis(settings), check_kafka(settings)):
        async for result in _report_problem(server_checks):
            has_all_passed &= result.passed
            yield result
    if has_all_passed:
        async for result in _report_problem(_check_recreated_topics(settings)):
            yield result


async def _check_recreated_topics(settings: Settings) -> AsyncIterator[CheckResult]:
    """Yield a failed result for each input topic that is not the one that the store has read."""
    async with open_store(settings) as store:
        progress = await read_input_progress(store)
    for topic in sorted(progress.recreated_topics):
        yield CheckResult(False, describe_recreated_topic(topic))


async def _report_problem(results: AsyncIterator[CheckResult]) -> AsyncIterator[CheckResult]:
    """Yield `results`, and a failed result if they raise a `Problem`."""
    try:
        async for result in results:
            yield result
    except Problem as problem:
        yield CheckResult(False, str(problem))
