"""Decoding a query string into a request. A structured value is JSON, and a list may also be repeated."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from hybridrec.domain.events import InvalidEventError

JSON_PARAMETERS = ("filter", "boosts", "promotions")
LIST_PARAMETERS = ("candidates", "category", "exclude", "tags")


def decode_query[Request](parameters: Iterable[tuple[str, str]], request_type: type[Request]) -> Request:
    """Return the (name, value) `parameters` as a `request_type`.

    Raises:
        InvalidEventError: A parameter of JSON_PARAMETERS is repeated, or is not JSON.
        msgspec.ValidationError: A parameter is unknown or invalid.
    """
    texts_by_name = defaultdict(list)
    for name, text in parameters:
        texts_by_name[name].append(text)
    values = {name: _decode_parameter(name, texts) for name, texts in texts_by_name.items()}
    return msgspec.convert(values, request_type, strict=False)


def _decode_parameter(name: str, texts: list[str]) -> Any:
    """Return the value of the parameter `name`, which occurs once for each of `texts`."""
    if name in LIST_PARAMETERS:
        with suppress(msgspec.DecodeError):  # an id may look like anything but a JSON array
            return msgspec.json.decode(texts[0], type=list) if len(texts) == 1 else texts
        return texts
    if name not in JSON_PARAMETERS:
        return texts[0]
    if len(texts) > 1:
        raise InvalidEventError("invalid", f"`{name}` is repeated: give one JSON value that combines them")
    try:
        return msgspec.json.decode(texts[0])
    except msgspec.DecodeError as error:
        raise InvalidEventError("invalid", f"`{name}` must be JSON: {error}") from None
