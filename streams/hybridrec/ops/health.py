"""What is wrong with a deployment, from its workers' heartbeats.

The struct names are public, as OpenAPI schema names.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import get_args

import msgspec
from msgspec import Struct

from hybridrec.settings import Role
from hybridrec.store import coordination
from hybridrec.store.connection import Store


class Worker(Struct):
    """A live worker.

    `troubles` are its recent errors and the stalls that it observes. `failing` has the recent error of each
    agent that has one, and `stuck` its agents without a recent heartbeat. `gaps` are those of its troubles
    that `accept-gap` resolves, and `recreated_topics` the topics behind some of them. `training_since` is
    when its training in progress started, in epoch seconds.
    """

    name: str
    roles: list[str]
    started: float
    troubles: list[str]
    stuck: list[str]
    failing: dict[str, str] = {}
    recreated_topics: list[str] = []
    gaps: list[str] = []
    training_since: float | None = None


def decode_workers(heartbeats: Iterable[bytes]) -> list[Worker]:
    """Return the workers that the metadata of their `heartbeats` describe."""
    return [msgspec.json.decode(metadata, type=Worker) for metadata in heartbeats]


async def read_workers(store: Store) -> list[Worker]:
    """Return the live workers, without joining their group."""
    members = await coordination.send_heartbeat(store, "workers", "", session_timeout_ms=0)
    return decode_workers(members.values())


def remove_gap_reports(worker: Worker) -> Worker:
    """Return `worker` without what it reported about offset gaps."""
    return msgspec.structs.replace(
        worker,
        troubles=[trouble for trouble in worker.troubles if trouble not in worker.gaps],
        failing={agent: error for agent, error in worker.failing.items() if error not in worker.gaps},
        recreated_topics=[],
        gaps=[],
    )


def describe_problems(workers: Sequence[Worker], other_problems: Iterable[str]) -> list[str]:
    """Return one message for each missing role, stuck agent, distinct trouble, and of `other_problems`."""
    active_roles = {role for worker in workers for role in worker.roles}
    problems = [f"no worker has the role {role}" for role in get_args(Role) if role not in active_roles]
    if not workers:
        problems = ["no worker is running, so nothing is ingested or published"]
    agents_by_error = defaultdict(set)
    for worker in workers:
        problems += [f"{worker.name}: {agent} is stuck" for agent in worker.stuck]
        for agent, error in worker.failing.items():
            agents_by_error[error].add(agent)
    troubles = [trouble for worker in workers for trouble in worker.troubles]
    for trouble in dict.fromkeys([*troubles, *other_problems]):
        agent_names = ", ".join(sorted(agents_by_error[trouble]))
        problems.append(f"{agent_names}: {trouble}" if agent_names else trouble)
    return problems
