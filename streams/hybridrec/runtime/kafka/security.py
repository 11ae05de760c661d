"""TLS, SASL and OAuth for connections to Kafka."""

import asyncio
import ssl
import time
from typing import Any, NamedTuple
from urllib.parse import quote_plus

import msgspec
from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
lazy import aiohttp  # slow to import, and only a token request needs it

from hybridrec.errors import Problem
from hybridrec.settings import Settings

TOKEN_TIMEOUT_SECONDS = 5
TOKEN_REUSE_SHARE = 0.8  # of a token's lifetime
# The error codes of RFC 6749, section 5.2. Any other text of a response could repeat a secret.
OAUTH_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
)


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 60


class _CachedToken(NamedTuple):
    token: str
    refresh_time: float  # on the monotonic clock


_cached_tokens: dict[tuple[object, ...], _CachedToken] = {}  # shared by all clients of the process


def create_ssl_context(settings: Settings) -> ssl.SSLContext:
    """Return a client context that trusts `settings.kafka_ca`, or else the system's certificates.

    It presents `settings.kafka_certificate`, if that is set.
    """
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca)
    except OSError as error:
        raise Problem(f"cannot read the certificates in {settings.kafka_ca}: {error}") from error
    # The chain and the host name are still verified. Strict mode also demands extensions such as keyUsage,
    # which private CAs often lack, and which Java and librdkafka do not require.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if settings.kafka_certificate:
        key_password = settings.kafka_key_password
        try:
            context.load_cert_chain(
                settings.kafka_certificate,
                settings.kafka_key,
                password=key_password.get_secret_value() if key_password else "",  # None would prompt
            )
        except OSError as error:
            raise Problem(
                f"cannot load the client certificate {settings.kafka_certificate} with its key: "
                f"{error.strerror}; check kafka_certificate, kafka_key and kafka_key_password"
            ) from error
    return context


def build_security_options(settings: Settings) -> dict[str, Any]:
    """Return the security arguments that every aiokafka client and connection takes."""
    transport = "SSL" if settings.kafka_tls else "PLAINTEXT"
    uses_oauth = settings.kafka_sasl == "OAUTHBEARER"
    uses_sasl = uses_oauth or settings.kafka_username is not None
    return {
        "security_protocol": f"SASL_{transport}" if uses_sasl else transport,
        "ssl_context": create_ssl_context(settings) if settings.kafka_tls else None,
        "sasl_mechanism": settings.kafka_sasl,
        "sasl_plain_username": settings.kafka_username,
        "sasl_plain_password": _get_password(settings),
        "sasl_oauth_token_provider": TokenProvider(settings) if uses_oauth else None,
    }


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """The OAUTHBEARER token: from `kafka_token_file`, or else by the client credentials grant."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache_key = (
            settings.kafka_token_url,
            settings.kafka_username,
            settings.kafka_password,
            settings.kafka_token_scope,
        )

    async def token(self) -> str:
        """Return an unexpired token. Raise AuthenticationFailedError if there is none to be had."""
        if token_path := self._settings.kafka_token_file:
            try:
                return (await asyncio.to_thread(token_path.read_text, errors="replace")).strip()
            except OSError as error:
                message = f"cannot read kafka_token_file {token_path}: {error.strerror}"
                raise errors.AuthenticationFailedError(message) from error
        cached = _cached_tokens.get(self._cache_key)
        if not cached or time.monotonic() >= cached.refresh_time:
            response = await self._request_token()
            refresh_time = time.monotonic() + TOKEN_REUSE_SHARE * response.expires_in
            cached = _cached_tokens[self._cache_key] = _CachedToken(response.access_token, refresh_time)
        return cached.token

    def extensions(self) -> dict[str, str]:
        """Return the SASL extensions that accompany the token."""
        return self._settings.kafka_sasl_extensions or {}

    def discard_token(self) -> None:
        """Make the next connection request a new token, because a broker has rejected the cached one."""
        _cached_tokens.pop(self._cache_key, None)

    async def _request_token(self) -> _TokenResponse:
        settings = self._settings
        form = {"grant_type": "client_credentials"}
        if settings.kafka_token_scope:
            form["scope"] = settings.kafka_token_scope
        credentials = map(quote_plus, (settings.kafka_username or "", _get_password(settings)))
        ssl_context = create_ssl_context(settings)
        ssl_context.load_default_certs()  # an identity provider is often public where the brokers are not
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TOKEN_TIMEOUT_SECONDS)) as session,
                session.post(
                    str(settings.kafka_token_url),
                    data=form,
                    headers={"Authorization": aiohttp.encode_basic_auth(*credentials)},
                    ssl=ssl_context,
                    allow_redirects=False,
                ) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            reason = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            raise errors.AuthenticationFailedError(f"cannot reach kafka_token_url: {reason}") from error
        try:
            return msgspec.json.decode(body, type=_TokenResponse, strict=False)
        except msgspec.DecodeError:
            error_code = next((code for code in OAUTH_ERROR_CODES if code.encode() in body), "no token")
            raise errors.AuthenticationFailedError(
                f"kafka_token_url answered {response.status} ({error_code}); "
                "check kafka_username, kafka_password and kafka_token_scope"
            ) from None


def _get_password(settings: Settings) -> str:
    return settings.kafka_password.get_secret_value() if settings.kafka_password else ""
