"""For any input, a parser returns a valid result or raises a documented error, in bounded time and memory."""

import json
import resource
import tracemalloc
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridrec import Settings
from hybridrec.domain import events
from hybridrec.domain.normalize import encode_event
from hybridrec.domain.sources import RecordReader
from hybridrec_core import Options, fit
from hybridrec_core.data.columns.timestamps import MAX_TIMESTAMP_MS, parse_timestamp_ms
from hybridrec_core.snapshot import CorruptSnapshotError, dump_snapshot, load_snapshot
from hybridrec_core.snapshot.codec import pack_snapshot, unpack_snapshot
from synthetic import make_purchases, make_shop

pytestmark = pytest.mark.faults

MAX_CPU_SECONDS = 5  # far more than any valid input takes
MAX_MEMORY_BYTES = 10**8

EVENT_FIELDS = {
    name for event_class in events.EVENT_CLASSES.values() for name in event_class.__struct_fields__
}
FIELD_NAMES = st.sampled_from(sorted(EVENT_FIELDS | {"0"}))
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20) | st.datetimes().map(str)
)
VALUES = st.recursive(
    SCALARS,
    lambda children: st.lists(children, max_size=4) | st.dictionaries(FIELD_NAMES, children, max_size=4),
    max_leaves=8,
)
RECORDS = st.dictionaries(FIELD_NAMES, VALUES, max_size=3).map(
    lambda fields: json.dumps({"user": "u", "item": "i", "tag": "t"} | fields).encode()
)
PATHS = st.lists(FIELD_NAMES, min_size=1, max_size=2).map(".".join)


@contextmanager
def assert_resource_limits():
    """Assert that the block stays within MAX_CPU_SECONDS and MAX_MEMORY_BYTES."""
    start_seconds = resource.getrusage(resource.RUSAGE_THREAD).ru_utime
    tracemalloc.start()
    try:
        yield
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < MAX_MEMORY_BYTES
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_utime < start_seconds + MAX_CPU_SECONDS
    finally:
        tracemalloc.stop()


def read_events(kind, reader_settings, topic, value):
    record = SimpleNamespace(key=None, value=value, headers=(), timestamp=0)
    return RecordReader(kind, reader_settings).read_events(topic, record).events


@st.composite
def mutate_bytes(draw, originals):
    """A value from the strategy `originals`, with up to three ranges of up to three bytes replaced."""
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


@pytest.mark.parametrize("kind", events.EVENT_CLASSES)
@settings(max_examples=300)
@given(value=mutate_bytes(RECORDS))
def test_event_is_rejected_with_a_code_or_round_trips(kind, value):
    default_settings = Settings()
    with assert_resource_limits():
        try:
            (event,) = read_events(kind, default_settings, default_settings.topic(kind), value)
        except events.DECODE_ERRORS as error:
            assert events.to_invalid_event_error(error).code in events.DEAD_LETTER_CODES
        else:
            encoded = encode_event(event)
            (decoded,) = read_events(kind, default_settings, default_settings.topic(kind), encoded)
            if kind == "tags":  # the user and the id are replaced by their hash
                event = msgspec.structs.replace(event, user=None, id=None)
            if kind == "items":
                decoded.checked = event.checked
            assert decoded == event


@settings(max_examples=300)
@given(
    value=mutate_bytes(RECORDS),
    kind=st.sampled_from(list(events.EVENT_CLASSES)),
    fields=st.dictionaries(FIELD_NAMES, PATHS, max_size=3),
    each=st.none() | PATHS,
    where=st.dictionaries(PATHS, st.integers(), max_size=1),
)
def test_any_mapping_rejects_a_record_or_returns_normalized_events(value, kind, fields, each, where):
    source = {
        "topic": "t",
        "kind": kind,
        "fields": {"user": "user", "item": "item"} | fields,
        "each": each,
        "where": where,
    }
    with assert_resource_limits(), suppress(*events.DECODE_ERRORS):
        for event in read_events(kind, Settings(sources=[source]), "t", value):
            assert type(event) is events.EVENT_CLASSES[kind]
            assert type(event.item) is str


@settings(max_examples=500)
@given(st.text("0123456789-+:.TZWe ٣²", max_size=30) | st.floats() | st.integers())
def test_timestamp_is_in_range_or_rejected(timestamp):
    with assert_resource_limits(), suppress(ValueError):
        assert 0 <= parse_timestamp_ms(timestamp) <= MAX_TIMESTAMP_MS


@given(st.datetimes(datetime(1974, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)))
def test_every_timestamp_format_parses_to_the_same_time(instant):
    instant = instant.replace(microsecond=0)
    epoch_seconds = instant.timestamp()
    representations = (
        instant.isoformat(),
        instant.strftime("%Y-%m-%d %H:%M:%S"),
        epoch_seconds,
        str(int(epoch_seconds)),
        epoch_seconds * 1000,
    )
    assert set(map(parse_timestamp_ms, representations)) == {epoch_seconds * 1000}


@pytest.fixture(scope="module")
def valid_snapshot():
    purchases = make_purchases(user_count=8, items_per_theme=2, purchases_per_user=2)
    shop = make_shop(purchases, items_per_theme=2)
    return dump_snapshot(fit(shop, Options(model="relevance", tastes=2, sweeps=2)))


def replace_body(snapshot, body):
    """Return `snapshot` with another `body`, and that body's checksum."""
    return pack_snapshot(body, [bytes(unpack_snapshot(snapshot).frames)])


def decode_body(snapshot):
    return msgspec.msgpack.decode(unpack_snapshot(snapshot).body)


def test_snapshot_with_its_original_body_round_trips(valid_snapshot):
    rebuilt_snapshot = replace_body(valid_snapshot, bytes(unpack_snapshot(valid_snapshot).body))
    assert decode_body(dump_snapshot(load_snapshot(rebuilt_snapshot))) == decode_body(valid_snapshot)


@settings(max_examples=500)
@given(data=st.data())
def test_snapshot_with_a_mutated_body_is_rejected_or_loads_exactly_what_it_stores(valid_snapshot, data):
    valid_body = bytes(unpack_snapshot(valid_snapshot).body)
    body = data.draw(mutate_bytes(st.just(valid_body)) | VALUES.map(json.dumps).map(msgspec.msgpack.encode))
    with assert_resource_limits():
        try:
            model = load_snapshot(replace_body(valid_snapshot, body))
        except CorruptSnapshotError:
            assert body != valid_body
            return
    # A field that was dropped, defaulted or reinterpreted would make the two bodies differ.
    assert decode_body(dump_snapshot(model)) == msgspec.msgpack.decode(body)
