"""Errors that the user can correct."""


class Problem(Exception):
    """A user-facing error. Its message names the cause and the remedy, and is shown without a traceback."""


class UnreachableError(Problem):
    """A server (Kafka, Redis, Dask, a schema registry or a worker) does not respond."""


class ConflictError(Problem):
    """The request is well formed, but conflicts with the current state of the deployment."""


class RecordTooLargeError(Problem):
    """A record exceeds its topic's `max.message.bytes`. Sending it again cannot succeed."""


class InvalidRequestError(Problem):
    """A field of a client's request or event is unknown or invalid. Sending it again cannot succeed."""


class NotFoundError(Problem):
    """A client's request names a user or an item that the deployment does not know."""
