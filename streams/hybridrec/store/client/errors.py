"""Translating redis-py's exceptions into errors that name the cause, and hold no secret and no user data."""

import socket
import ssl

from redis import exceptions
from redis.asyncio.sentinel import MasterNotFoundError

from hybridrec.errors import Problem, UnreachableError

CLIENT_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
# In order of precedence: the errors after which a later attempt may succeed, and their causes.
OUTAGE_CAUSES: dict[type[Exception], str] = {
    exceptions.ReadOnlyError: "it is a read-only replica, not the primary",
    exceptions.BusyLoadingError: "it is loading its data",
    exceptions.MasterDownError: "it is a replica that has lost its primary",
    exceptions.ClusterDownError: "the cluster is down, or is failing over",
    exceptions.SlotNotCoveredError: "no node of the cluster serves a slot",
    MasterNotFoundError: "no Sentinel reports a live primary for the service",
    exceptions.TimeoutError: "it did not respond in time",
    TimeoutError: "it did not respond in time",
}
CONNECTION_FAILURES: dict[type[OSError], str] = {
    ssl.SSLError: "TLS failed",
    FileNotFoundError: "a TLS certificate or key file of the URL is missing",
    socket.gaierror: "its host name does not resolve",
}


def is_migration_error(reply: object) -> bool:
    """Return whether `reply` says that a command did not run, because its slot is migrating."""
    # redis-py raises a plain ClusterError once it has followed too many ASK and TRYAGAIN replies.
    return type(reply) is exceptions.ClusterError or isinstance(
        reply, exceptions.TryAgainError | exceptions.AskError
    )


def translate_error(error: BaseException, address: str) -> Problem:
    """Return the error to raise for `error`, one of CLIENT_ERRORS from the Redis at `address`.

    It is an `UnreachableError` for an outage, and a plain `Problem` for a refusal.
    """
    server = f"Redis at {address}"
    if isinstance(error, exceptions.OutOfMemoryError):
        return Problem(
            f"{server} is full (maxmemory), so new events wait in Kafka: "
            "raise maxmemory, or set horizon_days to trim the histories"
        )
    if is_migration_error(error):
        return UnreachableError(
            f"{server} is migrating a slot of the store. If no reshard is running, "
            "finish the interrupted one with `redis-cli --cluster fix`"
        )
    for error_type, cause in OUTAGE_CAUSES.items():
        if isinstance(error, error_type):
            return UnreachableError(f"cannot reach {server}: {cause}")
    if isinstance(error, exceptions.ResponseError | exceptions.AuthenticationError):
        # redis-py quotes a command's arguments before the reply, and Redis those of an unknown command.
        reply = str(error).rpartition("caused error: ")[2].partition(", with args beginning")[0]
        return Problem(f"{server} refused: {reply}")
    if "max number of clients" in str(error):
        return UnreachableError(f"cannot reach {server}: it has as many clients as maxclients allows")
    return UnreachableError(f"cannot reach {server}{_describe_connection_failure(error)}")


def _describe_connection_failure(error: BaseException | None) -> str:
    """Return ": CAUSE" for the first of `error` and its causes that is in CONNECTION_FAILURES, or else ""."""
    while error:
        for error_type, description in CONNECTION_FAILURES.items():
            if isinstance(error, error_type):
                return f": {description} ({error.strerror})"
        error = error.__cause__ or error.__context__
    return ""
