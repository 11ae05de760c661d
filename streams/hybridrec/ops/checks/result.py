"""The result of one check."""

from typing import NamedTuple


class CheckResult(NamedTuple):
    """The result of one check. If it has not `passed`, the `message` names the cause or the remedy."""

    passed: bool
    message: str
