"""The mapping language, which selects events' fields from nested records. Sources and files share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from hybridrec.domain.events import InvalidEventError
from hybridrec.settings import Scalar

WILDCARD = "*"
ATTRIBUTE_PREFIX = "attributes."  # of the field that is one attribute of an item
ABSENT: Final[Any] = msgspec.UNSET  # the value at a path that a record lacks, as distinct from null


@dataclass(frozen=True, kw_only=True)
class FieldMapping:
    """How to read events from a record. A path is object keys and array indices, joined by dots.

    Attributes:
        fields: For each event field, its path, or several of which the first with a value is used.
            The field `attributes.NAME` is one attribute, which adds to the object `attributes`.
        each: The path of an array with one event for each element. A path through it means that element.
        values: For an event field, a translation of its values. WILDCARD matches any other value, or none.
        where: The values allowed at each path. WILDCARD allows any value but null and "".
    """

    fields: Mapping[str, str | Sequence[str]]
    each: str | None = None
    values: Mapping[str, Mapping[str, Scalar]] = field(default_factory=dict)
    where: Mapping[str, Scalar | Sequence[Scalar]] = field(default_factory=dict)

    def map_record(self, record: Any) -> list[dict[str, Any]]:
        """Return the fields of each event in `record` that `where` allows.

        A field whose paths are all absent is omitted, and one that is null is None.

        Raises:
            InvalidEventError: `where` allows the record, and it has no array at `each`.
        """
        events = []
        for element in self._get_elements(record):
            if self._matches_filter(record, element):
                values = {name: self._map_field(record, element, name) for name in self.fields}
                fields = {name: value for name, value in values.items() if value is not ABSENT}
                events.append(nest_attributes(fields))
        return events

    def get_paths(self, name: str) -> Sequence[str]:
        """Return the paths of the event field `name`, in order of preference."""
        paths = self.fields.get(name, ())
        return [paths] if isinstance(paths, str) else paths

    def _get_elements(self, record: Any) -> list[Any]:
        """Return the array at `each`, or one placeholder if there is no `each`."""
        if self.each is None:
            return [None]
        elements = resolve_path(record, self.each)
        if isinstance(elements, list):
            return elements
        if self._matches_filter(record, None):
            raise InvalidEventError("invalid", f"the record has no array at `{self.each}`")
        return []

    def _matches_filter(self, record: Any, element: Any) -> bool:
        """Return whether each path of `where` holds one of its allowed values."""
        for path, allowed in self.where.items():
            allowed_keys = list(
                map(format_value, allowed if isinstance(allowed, list | tuple) else [allowed])
            )
            value = self._get_value(record, element, path)
            has_value = value not in (ABSENT, None, "")
            if format_value(value) not in allowed_keys and not (has_value and WILDCARD in allowed_keys):
                return False
        return True

    def _map_field(self, record: Any, element: Any, name: str) -> Any:
        """Return the event field `name`: the first value at its paths, translated by `values`."""
        value = ABSENT
        for path in self.get_paths(name):
            candidate = self._get_value(record, element, path)
            if candidate is not ABSENT:
                value = candidate
                if value is not None:
                    break
        if translations := self.values.get(name):
            return translations.get(format_value(value), translations.get(WILDCARD, value))
        return value

    def _get_value(self, record: Any, element: Any, path: str) -> Any:
        """Return the value at `path`: in `element` if it starts with `each`, else in `record`."""
        if self.each is not None and f"{path}.".startswith(f"{self.each}."):
            return resolve_path(element, path[len(self.each) + 1 :])
        return resolve_path(record, path)


def nest_attributes(fields: dict[str, Any]) -> dict[str, Any]:
    """Move each field `attributes.NAME` of `fields` into its object `attributes`, and return `fields`."""
    if names := [name for name in fields if name.startswith(ATTRIBUTE_PREFIX)]:
        attributes = fields.get("attributes")
        single_attributes = {name.removeprefix(ATTRIBUTE_PREFIX): fields.pop(name) for name in names}
        fields["attributes"] = (attributes if isinstance(attributes, dict) else {}) | single_attributes
    return fields


def resolve_path(value: Any, path: str) -> Any:
    """Return the part of `value` at the dotted `path`, or ABSENT. A key may itself contain dots."""
    if not path:
        return value
    if isinstance(value, dict) and path in value:
        return value[path]
    segment, _, remainder = path.partition(".")
    if isinstance(value, dict) and segment in value:
        return resolve_path(value[segment], remainder)
    if isinstance(value, list) and segment.isdecimal() and int(segment) < len(value):
        return resolve_path(value[int(segment)], remainder)
    return ABSENT


def format_value(value: Any) -> str:
    """Return `value` as `values` and `where` spell it: a string unchanged, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return "null" if value is ABSENT else msgspec.json.encode(value).decode()
