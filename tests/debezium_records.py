"""Records as Debezium's PostgreSQL connector writes them, under the default replica identity."""

import json

from schema_registry import SourceRecord

START_TIME_MS = 1_750_000_000_000
LINE_SOURCE = {
    "topic": "lines",
    "format": "debezium",
    "where": {"status": "paid"},
    "fields": {"user": "customer", "item": "sku", "quantity": "qty"},
}


def make_line(row_id, customer, sku, **columns):
    return {"id": row_id, "customer": customer, "sku": sku, "qty": 1, "status": "paid"} | columns


def make_envelope(operation, after=None, before=None, time_ms=START_TIME_MS):
    return {"before": before, "after": after, "source": {"ts_ms": time_ms}, "op": operation, "ts_ms": time_ms}


def encode_change(key, envelope, value_schema=None):
    """Return a SourceRecord in JSON. An `envelope` of None is a tombstone."""
    value = {"schema": value_schema, "payload": envelope} if value_schema else envelope
    return SourceRecord(value=value and json.dumps(value).encode(), key=key and json.dumps(key).encode())


class Table:
    """A table with the primary key `id`, and the records of its changes, a millisecond apart.

    Attributes:
        rows: The current rows by id.
        records: Every change so far. A record's offset is its index.
    """

    def __init__(self, start_time_ms=START_TIME_MS):
        self.rows = {}
        self.records = []
        self.time_ms = start_time_ms

    def upsert_row(self, row):
        self._append_change(row["id"], "u" if row["id"] in self.rows else "c", after=row)
        self.rows[row["id"]] = row

    def delete_row(self, row_id):
        row = self.rows.pop(row_id)
        placeholders = {column: type(value)() for column, value in row.items()}  # as in NOT NULL columns
        self._append_change(row_id, "d", before=placeholders | {"id": row_id})
        self._append_record(encode_change({"id": row_id}, None))

    def truncate_rows(self):
        self.rows.clear()
        self._append_change(None, "t")

    def take_snapshot(self):
        for row_id, row in self.rows.items():
            self._append_change(row_id, "r", after=row)

    def resend_records(self, first_offset):
        """Repeat the records from `first_offset`, as a connector does that restarts after a crash."""
        for record in self.records[first_offset:]:
            if record.value:
                envelope = json.loads(record.value) | {"ts_ms": self.time_ms}
                record = record._replace(value=json.dumps(envelope).encode())
            self._append_record(record)

    def _append_change(self, row_id, operation, **images):
        key = None if row_id is None else {"id": row_id}
        self._append_record(encode_change(key, make_envelope(operation, time_ms=self.time_ms, **images)))

    def _append_record(self, record):
        self.records.append(record._replace(offset=len(self.records), timestamp=self.time_ms + 500))
        self.time_ms += 1
