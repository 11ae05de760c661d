"""The three kinds of input event, and their limits.

Constructing an event normalizes it: ids become strings, and timestamps become epoch milliseconds.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from xxhash import xxh3_64_hexdigest

from hybridrec.domain.timestamps import MAX_PLAIN_EPOCH_MS, extend_date_to_end_of_day
from hybridrec.settings import BUILTIN_EVENT_TYPES, InputKind, Settings
from hybridrec_core.data.columns.timestamps import MIN_EPOCH_MS, parse_timestamp_ms

MAX_RECORD_BYTES = 1_000_000
MAX_ID_LENGTH = 256  # characters
MAX_TAGS_PER_EVENT = 1000
MAX_FEATURE_COUNT = 4096
MAX_AMOUNT = 1e9  # the magnitude of a quantity or a rating
MAX_PRICE = 1e12
MAX_ATTRIBUTES_PER_UPDATE = 200
MAX_ATTRIBUTE_NAME_LENGTH = 128  # characters
MAX_ATTRIBUTE_TEXT_LENGTH = 1024  # characters; a list has the limits of `Labels`
DEAD_LETTER_CODES = {
    "not-json": "The value is not JSON, or is missing.",
    "not-avro": "The value does not follow an Avro schema in the registry.",
    "bad-schema": "The same in a source of any other format: the schema is unknown, invalid or not followed.",
    "invalid": "A field is missing, of the wrong type, or past a limit.",
    "bad-timestamp": "A time is neither ISO 8601 nor an epoch number, or is before 1970.",
    "unknown-type": "The event's type has no weight.",
    "wrong-length": "The feature vector is not as long as the catalogue's.",
    "too-large": "The record is past the limit on size.",
}
TIMESTAMP_FIELDS = ("timestamp", "launches", "expires")
RESERVED_ATTRIBUTE_NAMES = ("item", "price", "group", "categories", "tags")  # a filter reads these fields
_encode_msgpack = msgspec.msgpack.Encoder().encode

type Text = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
type Id = Text | int
type Timestamp = Annotated[str, Meta(max_length=64)] | int | float
type Amount = Annotated[float, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
type Labels = Annotated[list[Id], Meta(max_length=MAX_TAGS_PER_EVENT)]
type Vector = Annotated[list[Annotated[float, Meta(ge=-1e30, le=1e30)]], Meta(max_length=MAX_FEATURE_COUNT)]
type Price = Annotated[float, Meta(ge=0, le=MAX_PRICE)]
type AttributeName = Annotated[str, Meta(min_length=1, max_length=MAX_ATTRIBUTE_NAME_LENGTH)]
type AttributeText = Annotated[str, Meta(max_length=MAX_ATTRIBUTE_TEXT_LENGTH)]
type AttributeInput = AttributeText | Annotated[float, Meta(ge=-1e30, le=1e30)] | bool | Labels | None
type Attributes = Annotated[dict[AttributeName, AttributeInput], Meta(max_length=MAX_ATTRIBUTES_PER_UPDATE)]


class InvalidEventError(Exception):
    """An event that cannot be ingested. `code` is a key of DEAD_LETTER_CODES; the message gives the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Purchase(Struct, gc=False, omit_defaults=True):
    """An interaction of a user with an item. Without a `type`, it is a purchase.

    It is a resend if an earlier event of that user, item and type had its `id` or `alternate_id` as `id`.
    `price` is what was paid for one unit. A `merge` has no item: `user`'s events count for the user `into`.
    """

    user: Id
    item: Id | None = None
    timestamp: Timestamp | None = None
    quantity: Amount | None = None
    rating: Amount | None = None
    type: Text | None = None
    id: Id | None = None
    alternate_id: Id | None = None
    price: Price | None = None
    into: Id | None = None

    def __post_init__(self) -> None:
        if type(self.user) is int:
            self.user = normalize_id(self.user)
        if type(self.item) is int:
            self.item = normalize_id(self.item)
        if self.item is None or self.into is not None or self.type == "merge":
            self._validate_target()
        timestamp = self.timestamp
        if timestamp is None:
            return
        if type(timestamp) is not int or not 0 <= timestamp < MAX_PLAIN_EPOCH_MS:
            timestamp = self.timestamp = _parse_time_field("timestamp", timestamp)
        elif timestamp < MIN_EPOCH_MS:  # seconds, which are too common for the general parser
            timestamp = self.timestamp = timestamp * 1000
        if self.type == "forget":
            self.timestamp = extend_date_to_end_of_day(timestamp) if timestamp else None  # 0 is unset

    def _validate_target(self) -> None:
        """Raise InvalidEventError unless `item` and `into` are as `type` requires. Normalize `into`."""
        if self.type == "merge":
            if self.into is None:
                raise InvalidEventError("invalid", "a `merge` needs `into`, the user that `user` joins")
            if self.item is not None:
                raise InvalidEventError("invalid", "a `merge` joins `user` to `into`, and has no `item`")
            self.into = normalize_id(self.into)
        elif self.into is not None:
            raise InvalidEventError("invalid", "only an event of the type `merge` has `into`")
        elif self.type != "forget":
            raise InvalidEventError("invalid", "Object missing required field `item`")


class Tagging(Struct, gc=False, omit_defaults=True):
    """One vote on an item for `tag`, and for each of `tags`.

    hybridrec's own producers send `vote_key`, a hash of `id` and `user`, in place of those two.
    """

    item: Id
    tag: Id | None = None
    tags: Labels | None = None
    id: Id | None = None
    user: Id | None = None
    remove: bool | None = None
    vote_key: Annotated[str, Meta(pattern="^[0-9a-f]{1,16}$")] | None = None

    def __post_init__(self) -> None:
        if self.tag is None and self.tags is None:
            raise InvalidEventError("invalid", "Object missing required field `tag` or `tags`")
        self.item = normalize_id(self.item)
        self.tags = [normalize_id(tag) for tag in (self.tag, *(self.tags or ())) if tag is not None]
        self.tag = None
        if self.id is not None:
            self.vote_key = compute_vote_key(self.id, self.item, self.user, self.remove, self.tags)


class ItemUpdate(Struct, gc=False, omit_defaults=True):
    """An item's catalogue fields. An omitted field keeps its value; null clears it.

    The same holds for each of `attributes`, in which "" is null. A null `attributes` clears them all.

    hybridrec itself sets `tombstone`, for a source topic's tombstone, and `checked`, for a record that its
    own producer has accepted, which never becomes a dead letter.
    """

    item: Id
    title: Annotated[str, Meta(max_length=4096)] | int | UnsetType | None = UNSET
    group: Annotated[str, Meta(max_length=MAX_ID_LENGTH)] | int | UnsetType | None = UNSET
    parent: Annotated[str, Meta(max_length=MAX_ID_LENGTH)] | int | UnsetType | None = UNSET
    categories: Labels | Text | UnsetType | None = UNSET
    tags: Labels | UnsetType | None = UNSET
    features: Vector | UnsetType | None = UNSET
    available: bool | UnsetType | None = UNSET
    launches: Timestamp | UnsetType | None = UNSET
    expires: Timestamp | UnsetType | None = UNSET
    deleted: bool | UnsetType | None = UNSET
    timestamp: Timestamp | None = None
    tombstone: bool | UnsetType | None = UNSET
    checked: bool = False
    price: Price | UnsetType | None = UNSET
    attributes: Attributes | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        if self.deleted is False and self.tombstone is UNSET:
            self.tombstone = None
        if isinstance(self.categories, str):
            self.categories = [self.categories]
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if value is None or value is UNSET:
                continue
            if name in TIMESTAMP_FIELDS:
                setattr(self, name, _parse_time_field(name, value))
            elif name in ("categories", "tags"):
                setattr(self, name, sorted(set(map(normalize_id, value))))
            elif name == "attributes":
                self.attributes = {key: _normalize_attribute(key, value[key]) for key in value}
            elif type(value) is int and name != "price":
                setattr(self, name, normalize_id(value))

    def get_assigned_fields(self) -> dict[str, Any]:
        """Return the catalogue fields that this update sets or clears."""
        return {
            name: value
            for name, value in msgspec.structs.asdict(self).items()
            if value is not UNSET and name not in ("item", "timestamp", "checked")
        }


type Event = Purchase | Tagging | ItemUpdate
EVENT_CLASSES: dict[InputKind, type[Event]] = {"purchases": Purchase, "tags": Tagging, "items": ItemUpdate}
DECODE_ERRORS = (InvalidEventError, ValueError, RecursionError)


def to_invalid_event_error(error: Exception) -> InvalidEventError:
    """Convert `error`, one of DECODE_ERRORS, to an error that has a dead-letter code."""
    if isinstance(error, InvalidEventError):
        return error
    if isinstance(error, msgspec.ValidationError):
        return InvalidEventError("invalid", str(error))
    return InvalidEventError("not-json", f"not JSON: {error}")


def validate_event_type(event_type: str | None, settings: Settings) -> None:
    """Raise InvalidEventError unless `event_type` is None, built in, or a key of `settings.weights`."""
    if event_type is None or event_type in BUILTIN_EVENT_TYPES or event_type in settings.weights:
        return
    valid_types = ", ".join([*BUILTIN_EVENT_TYPES, *settings.weights])
    message = f"the type {event_type!r} is none of {valid_types}; the `weights` setting adds others"
    raise InvalidEventError("unknown-type", message)


def validate_record_size(value: bytes) -> None:
    """Raise InvalidEventError if the record `value` exceeds MAX_RECORD_BYTES."""
    if len(value) > MAX_RECORD_BYTES:
        raise InvalidEventError("too-large", f"the record is larger than {MAX_RECORD_BYTES:,} bytes")


def normalize_id(value: str | int) -> str:
    """Return the id `value` as a string. Raise InvalidEventError if that exceeds MAX_ID_LENGTH."""
    text = str(value)
    if len(text) > MAX_ID_LENGTH:
        raise InvalidEventError("invalid", f"an id is longer than {MAX_ID_LENGTH} characters")
    return text


def compute_vote_key(
    event_id: str | int, item: str, user: str | int | None, remove: bool | None, tags: Sequence[str | int]
) -> str:
    """Return the idempotency key of a tag event with these fields."""
    return next(hash_vote_identities([(str(event_id), item, str(user), -1 if remove else 1, tags)]))


def hash_vote_identities(identities: Iterable[tuple[Any, ...]]) -> Iterator[str]:
    """Return the idempotency key, a stored format, of each (id, item, user or "None", ±1, tags)."""
    hashes = map(xxh3_64_hexdigest, map(_encode_msgpack, identities))
    return map(str.lstrip, hashes, repeat("0"))


def validate_attribute_name(name: str) -> None:
    """Raise InvalidEventError if `name` is empty or too long, or is a filter's field or operator."""
    if not 0 < len(name) <= MAX_ATTRIBUTE_NAME_LENGTH:
        message = f"an attribute's name must have 1 to {MAX_ATTRIBUTE_NAME_LENGTH} characters"
        raise InvalidEventError("invalid", message)
    if name in RESERVED_ATTRIBUTE_NAMES:
        raise InvalidEventError("invalid", f"`{name}` is a field of an item, and cannot name an attribute")
    if name.startswith("$"):
        raise InvalidEventError("invalid", "an attribute's name cannot start with `$`, as operators do")


def _normalize_attribute(name: str, value: AttributeInput) -> AttributeInput:
    """Return the `value` of the attribute `name`, with None for "", and a list as a sorted set of strings."""
    validate_attribute_name(name)
    if isinstance(value, list):
        return [*sorted(set(map(normalize_id, value)))]
    return None if value == "" else value


def _parse_time_field(name: str, timestamp: str | float) -> int:
    """Return the field `name` in epoch milliseconds, or raise InvalidEventError."""
    try:
        return parse_timestamp_ms(timestamp)
    except ValueError as error:
        raise InvalidEventError("bad-timestamp", f"{error} - at `$.{name}`") from None
