"""Decoding plain JSON events and counting their unknown fields, in one pass over each value."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec

from hybridrec.domain.events import EVENT_CLASSES
from hybridrec.domain.normalize import MAX_FIELD_NAME_LENGTH
from hybridrec.settings import InputKind

MAX_DECLARED_FIELDS = 64  # unknown ones; with more, values are decoded twice
_decode_field_names = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class JsonEventDecoder:
    """Decodes to a subclass of the event that declares the unknown fields seen so far, and forbids others.

    A batch with any other field takes a second pass for the names, and they are declared for the next.
    """

    def __init__(self, kind: InputKind) -> None:
        self._event_class = EVENT_CLASSES[kind]
        self._decode_open_event = msgspec.json.Decoder(self._event_class, strict=False).decode
        self._declare_fields(())

    def decode_values(self, values: list[bytes]) -> tuple[list[Any], Counter[str]]:
        """Return the events in `values`, and how many have each unknown field. Raise one of DECODE_ERRORS."""
        try:
            events = list(map(self._decode_closed_event, values))
            counts = {
                name: sum(map(bool, map(attrgetter(attribute), events)))
                for attribute, name in self._names_by_attribute.items()
            }
        except msgspec.ValidationError:
            events = list(map(self._decode_open_event, values))
            counts = Counter(chain.from_iterable(map(_decode_field_names, values)))
            for name in self._event_class.__struct_fields__:
                counts.pop(name, None)
            names = {*counts, *self._names_by_attribute.values()}
            if len(counts) <= MAX_DECLARED_FIELDS:
                with suppress(ValueError):  # msgspec declares no name with a quote or a control character
                    self._declare_fields(names if len(names) <= MAX_DECLARED_FIELDS else counts)
        unknown_fields: Counter[str] = Counter()
        for name, count in counts.items():
            unknown_fields[name[:MAX_FIELD_NAME_LENGTH]] += count
        return events, +unknown_fields

    def _declare_fields(self, names: Iterable[str]) -> None:
        """Accept exactly the unknown fields `names`, each as raw JSON that is empty if it is absent."""
        names_by_attribute = {f"unknown_{index}": name for index, name in enumerate(names)}
        closed_class = msgspec.defstruct(
            self._event_class.__name__,
            [(attribute, msgspec.Raw, msgspec.Raw()) for attribute in names_by_attribute],
            bases=(self._event_class,),
            rename=names_by_attribute,
            forbid_unknown_fields=True,
        )
        self._decode_closed_event = msgspec.json.Decoder(closed_class, strict=False).decode
        self._names_by_attribute = names_by_attribute
