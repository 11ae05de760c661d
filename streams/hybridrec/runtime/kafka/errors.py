"""Translating the errors of aiokafka, TLS and sockets into messages that name their cause."""

import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka import errors

from hybridrec.errors import Problem, UnreachableError
from hybridrec.settings import Settings


@contextmanager
def translate_kafka_errors(settings: Settings) -> Iterator[None]:
    """Raise a final refusal as a `Problem`, and any other Kafka error as `UnreachableError`."""
    try:
        yield
    except (errors.KafkaError, OSError) as error:
        raise _translate_error(settings, _find_root_cause(error)) from error


def _find_root_cause(error: BaseException) -> BaseException:
    """Return the error that aiokafka has wrapped in the generic `error`, or else `error` itself."""
    while type(error) in (errors.KafkaError, errors.KafkaConnectionError) and error.__cause__:
        error = error.__cause__
    return error


def _translate_error(settings: Settings, error: BaseException) -> Problem:
    """Return the `Problem` for `error`. Its message does not vary between attempts, and holds no secret."""
    server = f"Kafka at {settings.kafka}"
    match error:
        case ssl.SSLCertVerificationError():
            return Problem(
                f"cannot verify the certificate of {server}: {error.verify_message}; check kafka_ca"
            )
        case ssl.SSLError():
            reason = (error.reason or type(error).__name__).lower().replace("_", " ")
            return Problem(f"TLS with {server} failed: {reason}; check kafka_tls and kafka_certificate")
        case errors.AuthenticationFailedError():
            return Problem(f"cannot authenticate to {server}: {error.args[0]}")
        case errors.SaslAuthenticationFailed():
            return Problem(f"{server} refused kafka_username and kafka_password: {error.args[0]}")
        case errors.UnsupportedSaslMechanismError():
            return Problem(f"{server} does not accept the mechanism {settings.kafka_sasl}; check kafka_sasl")
        case errors.IllegalSaslStateError():
            return Problem(f"{server} does not use SASL on this port; unset kafka_username and kafka_sasl")
        case errors.BrokerResponseError() if not error.retriable:
            return Problem(f"{server} refused: {error}")
    return UnreachableError(f"cannot reach {server}: {_describe_outage(settings, error)}")


def _describe_outage(settings: Settings, error: BaseException) -> str:
    match error:
        case TimeoutError() | errors.KafkaTimeoutError():
            return str(error) or "a request timed out"
        case EOFError() | ConnectionResetError() | BrokenPipeError() | errors.KafkaConnectionError():
            credentials = "kafka_certificate and kafka_username" if settings.kafka_tls else "kafka_username"
            return f"the broker closed the connection (if it is up, check kafka_tls, {credentials})"
        case socket.gaierror():
            return f"a broker's host name does not resolve ({error.strerror})"
        case OSError(errno=int(error_number)):
            return os.strerror(error_number).lower()
    return str(error)
