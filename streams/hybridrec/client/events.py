"""The methods that send events."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from hybridrec.client.fields import EventFields, Id, ItemFields, PurchaseFields, TagFields
from hybridrec.client.transport import Transport, convert_to_json_values
from hybridrec.domain.events import DECODE_ERRORS, EVENT_CLASSES
from hybridrec.domain.normalize import encode_batch
from hybridrec.domain.responses import Accepted
from hybridrec.errors import InvalidRequestError
from hybridrec.runtime.logs import warn_rate_limited
from hybridrec.settings import InputKind


class EventMethods(Transport):
    """Each method returns once Kafka has acknowledged its events. Only `submit_events` needs a worker."""

    async def send(self, kind: InputKind, batch: Iterable[Mapping[str, Any]]) -> None:
        """Send a `batch` of events of `kind`.

        If any event is invalid, none is sent. An invalid optional field is left out, and logged.
        """
        _check_kind(kind)
        try:
            values, warnings = encode_batch(kind, map(convert_to_json_values, batch), self.settings)
        except (*DECODE_ERRORS, InvalidRequestError, TypeError) as error:
            raise InvalidRequestError(f"nothing was sent: {error}") from error
        for warning in warnings:
            warn_rate_limited(warning)
        await self._get_producer().send_records(kind, values)

    async def submit_events(self, kind: InputKind, batch: Iterable[Mapping[str, Any]]) -> Accepted:
        """Do as `send` does, but through a worker, for a program that cannot reach Kafka."""
        _check_kind(kind)
        return await self._post(Accepted, f"/v1/events/{kind}", list(batch))

    async def purchase(self, user: Id, item: Id, **fields: Unpack[PurchaseFields]) -> None:
        """Send one purchase, or one event of another `type`."""
        await self.send("purchases", [{"user": user, "item": item, **fields}])

    async def tag(self, item: Id, *tags: str, **fields: Unpack[TagFields]) -> None:
        """Send one vote on `item` for each of `tags`."""
        await self.send("tags", [{"item": item, "tags": tags, **fields}])

    async def item(self, item: Id, **fields: Unpack[ItemFields]) -> None:
        """Set the catalogue `fields` of `item`. None clears a field."""
        await self.send("items", [{"item": item, **fields}])

    async def dismiss(self, user: Id, item: Id, **fields: Unpack[EventFields]) -> None:
        """Send the event that keeps `item` out of every list of `user`."""
        await self.send("purchases", [{"user": user, "item": item, "type": "dismiss", **fields}])

    async def merge(self, user: Id, into: Id, **fields: Unpack[EventFields]) -> None:
        """Send the event that makes the events of `user`, earlier and later, count for the user `into`."""
        await self.send("purchases", [{"user": user, "into": into, "type": "merge", **fields}])

    async def forget(self, user: Id) -> None:
        """Send the event that erases `user`."""
        await self.send("purchases", [{"user": user, "type": "forget"}])


def _check_kind(kind: str) -> None:
    """Raise `InvalidRequestError` unless `kind` is a kind of input event."""
    if kind not in EVENT_CLASSES:
        raise InvalidRequestError(f"the kind {kind!r} is none of {', '.join(EVENT_CLASSES)}")
