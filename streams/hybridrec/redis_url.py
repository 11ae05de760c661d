"""The syntax of the `redis` setting. No error quotes any part of it, since any part may be a secret."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

DEFAULT_PORT = 6379
DEFAULT_SENTINEL_PORT = 26379
MAX_PORT = 65535
SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel")
SYNTAX = "redis://[USER:PASSWORD@]HOST[:PORT][/DB][?OPTION=VALUE]"
SENTINEL_SYNTAX = "redis+sentinel://[USER:PASSWORD@]HOST[:PORT],.../SERVICE[/DB][?OPTION=VALUE]"

_HOST = r"(?:\[[0-9A-Fa-f:.]+(?:%\w+)?\]|[\w.-]+)(?::[0-9]{1,5})?"
_OPTION = (
    r"(?:(?:ssl|socket|retry)_\w+|(?:sentinel_)?(?:username|password)"
    r"|db|protocol|client_name|max_connections|health_check_interval)=[^&]*"
)
_HOSTS = rf"(?P<hosts>{_HOST}(?:,{_HOST})*)"
_SERVICE = r"/(?P<service>[^/?@]+)"
_TAIL = rf"(?:/(?P<database>[0-9]*))?(?:\?(?P<query>{_OPTION}(?:&{_OPTION})*)?)?"
# The credentials end at the first `@` that a valid remainder follows, so they need no percent-encoding.
_CREDENTIALS = r"(?:(?P<credentials>.*?)@)??"
_PATTERN = re.compile(_CREDENTIALS + _HOSTS + _TAIL)
_SENTINEL_PATTERN = re.compile(_CREDENTIALS + _HOSTS + _SERVICE + _TAIL)

type Address = tuple[str, int]


@dataclass(frozen=True, kw_only=True)
class RedisUrl:
    """The parts of a `redis` setting.

    Attributes:
        hosts_text: The hosts and ports as they were written, which is safe to show.
        addresses: One server, or several nodes of a cluster, or the Sentinels.
        service_name: The name under which the Sentinels monitor the primary; None without Sentinel.
        options: The query's options, with `username`, `password` and `db` if the URL has them.
    """

    hosts_text: str
    addresses: tuple[Address, ...]
    uses_tls: bool
    service_name: str | None
    options: dict[str, str] = field(repr=False)


def parse_redis_url(text: str) -> RedisUrl:
    """Return the parts of the URL `text`. Raise ValueError, naming the expected syntax, if it is invalid."""
    scheme, _, remainder = text.strip().partition("://")
    if scheme not in SCHEMES:
        raise ValueError("must start with redis:// or rediss://, or with either and +sentinel")
    uses_sentinel = scheme.endswith("+sentinel")
    match = (_SENTINEL_PATTERN if uses_sentinel else _PATTERN).fullmatch(remainder)
    if not match:
        raise ValueError(f"must be {SENTINEL_SYNTAX if uses_sentinel else SYNTAX}, with known options")

    username, _, password = (match["credentials"] or "").partition(":")
    parts = {"username": unquote(username), "password": unquote(password), "db": match["database"]}
    options = dict(parse_qsl(match["query"] or ""))
    options.update((name, value) for name, value in parts.items() if value)
    default_port = DEFAULT_SENTINEL_PORT if uses_sentinel else DEFAULT_PORT
    return RedisUrl(
        hosts_text=match["hosts"],
        addresses=tuple(_parse_address(host, default_port) for host in match["hosts"].split(",")),
        uses_tls=scheme.startswith("rediss"),
        service_name=unquote(match["service"]) if uses_sentinel else None,
        options=options,
    )


def _parse_address(text: str, default_port: int) -> Address:
    """Return the host, without brackets, and the port of `text`. Raise ValueError for an invalid port."""
    if text.endswith("]") or ":" not in text:
        return text.strip("[]"), default_port
    host, _, port = text.rpartition(":")
    if not 0 < int(port) <= MAX_PORT:
        raise ValueError(f"a port must be from 1 to {MAX_PORT}")
    return host.strip("[]"), int(port)
