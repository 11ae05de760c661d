"""Checks of Redis."""

from collections.abc import AsyncIterator

from hybridrec.ops.checks.result import CheckResult
from hybridrec.settings import Settings
from hybridrec.store.client.server_info import ConfigAccess, ServerInfo
from hybridrec.store.connection import open_store


async def check_redis(settings: Settings) -> AsyncIterator[CheckResult]:
    """Check that Redis is reachable, is a primary with free memory, evicts no keys and is durable."""
    async with open_store(settings) as store:
        await store.execute_control_command("EXISTS", "state")  # a replica refuses it
        yield CheckResult(True, f"Redis at {settings.redis_address} answers, and runs scripts")
        server_info = await store.read_server_info()
        config_access = await store.read_config_access()
    if any(node.is_append_only is None for node in server_info.nodes):
        yield CheckResult(
            True,
            "could not verify Redis's eviction, persistence and maxmemory, because INFO is refused: "
            "allow +info, or ensure maxmemory-policy noeviction and appendonly yes",
        )
        return
    if 0 < server_info.limit_bytes <= server_info.used_bytes:
        yield CheckResult(False, "Redis is full: raise maxmemory, or set horizon_days to trim the histories")
    yield _check_eviction(server_info)
    yield _check_durability(server_info, config_access)


def _check_eviction(server_info: ServerInfo) -> CheckResult:
    policies = {node.eviction_policy for node in server_info.nodes}
    if unsafe_policies := [policy for policy in policies if policy not in (None, "noeviction")]:
        message = f"Redis may evict histories ({unsafe_policies[0]}): set maxmemory-policy noeviction"
        return CheckResult(False, message)
    if None in policies:
        return CheckResult(True, "could not verify Redis's maxmemory-policy: ensure that it is noeviction")
    return CheckResult(True, "Redis evicts nothing")


def _check_durability(server_info: ServerInfo, config_access: ConfigAccess) -> CheckResult:
    """Require an append-only file, except of a managed service, which may offer none."""
    volatile_nodes = [node for node in server_info.nodes if not node.is_append_only]
    if not volatile_nodes:
        return CheckResult(True, "Redis keeps an append-only file")
    if config_access != "allowed" and all(node.replica_count for node in volatile_nodes):
        return CheckResult(True, "Redis keeps no append-only file, but each primary has a replica")
    if config_access == "disabled":
        return CheckResult(
            True,
            "could not verify that this managed Redis survives a restart, as it has no append-only file "
            "and no replica: add a replica or the provider's snapshots, and schedule `hybridrec backup`",
        )
    return CheckResult(False, "Redis would lose histories on a restart: set appendonly yes")
