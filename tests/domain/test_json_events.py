"""The one-pass decoder of JSON events, against the normalizer."""

import json
import random
from collections import Counter

import pytest

from hybridrec import Settings
from hybridrec.domain.events import DECODE_ERRORS, Purchase
from hybridrec.domain.normalize import normalize_event
from hybridrec.ingest.json_events import MAX_DECLARED_FIELDS, JsonEventDecoder


def test_events_and_unknown_fields_are_those_of_the_normalizer():
    generator = random.Random(0)
    settings = Settings()
    decoder = JsonEventDecoder("purchases")
    common_names = ["currency", "", "unknown_0", "größe", "x" * 70, "x" * 71]
    name_sets = [[], common_names, ['a"b', "a\n"], [f"n{index}" for index in range(2 * MAX_DECLARED_FIELDS)]]
    for _ in range(40):
        names = generator.choice([*name_sets, common_names])
        records = [
            {"user": index, "item": "a", "price": 2}
            | {name: generator.choice([None, 0, "", {"a": []}]) for name in names if generator.random() < 0.5}
            for index in range(5)
        ]
        events, unknown_fields = decoder.decode_values([json.dumps(record).encode() for record in records])
        expected = [normalize_event("purchases", record, settings) for record in records]
        for event, result in zip(events, expected, strict=True):
            assert Purchase(*(getattr(event, name) for name in Purchase.__struct_fields__)) == result.event
        expected_counts = Counter(name for result in expected for name in result.unknown_fields)
        assert dict(unknown_fields) == dict(expected_counts)


def test_invalid_field_raises_although_the_unknown_ones_are_declared():
    decoder = JsonEventDecoder("purchases")
    decoder.decode_values([b'{"user": 1, "item": 2, "currency": "EUR"}'])
    with pytest.raises(DECODE_ERRORS, match="price"):
        decoder.decode_values([b'{"user": 1, "item": 2, "currency": "EUR", "price": -1}'])
