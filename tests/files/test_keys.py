"""The idempotency keys of a file's rows: stable over overlapping exports, and compatible with format 1."""

import json

import pytest
from xxhash import xxh3_64_hexdigest

from file_reading import get_purchase_records, read_content
from hybridrec import Settings
from hybridrec.domain.events import compute_vote_key
from hybridrec.files.sending import encode_votes

MARCH_1_MS = 1_772_323_200_000


def derive_keys(directory, text, flags=""):
    """Return the (id, alternate_id) of each record of a purchases file."""
    records = get_purchase_records(read_content(directory, text, flags))
    return [(record["id"], record.get("alternate_id")) for record in records]


def hash_text(text):
    """Return format 1's prefix for a file without times, whose parsed columns are the CSV `text`."""
    return xxh3_64_hexdigest(text.encode())


@pytest.mark.parametrize("header", ["user,item", "user,item,timestamp"])
def test_keys_differ_for_equal_rows_and_repeat_on_resend(tmp_path, header):
    has_timestamps = "timestamp" in header
    row = "a,b,2026-01-01\n" if has_timestamps else "a,b\n"
    keys = derive_keys(tmp_path, f"{header}\n{row}{row}")
    assert len(set(keys)) == 2
    assert derive_keys(tmp_path, f"{header}\n{row}{row}") == keys
    # Only timestamps can show that a longer export holds the same purchases.
    assert (derive_keys(tmp_path, f"{header}\n{row * 3}")[:2] == keys) == has_timestamps


def test_blank_time_changes_no_other_key(tmp_path):
    text = "user,item,timestamp\na,b,2026-03-01\nc,d,\n"
    prefix = hash_text(f"user,item,timestamp\na,b,{MARCH_1_MS}\nc,d,\n")
    assert derive_keys(tmp_path, text) == [(f"{MARCH_1_MS}#0", f"{prefix}#0"), ("undated#0", f"{prefix}#0")]


@pytest.mark.parametrize(
    ("text", "flags", "expected_keys"),
    [
        ("id,order_id,user,item\n501,8,a,b\n", "", [("8", "501")]),
        ("user,item,weight\na,b,7\n", "", [(hash_text("user,item\na,b\n") + "#0", None)]),
        (
            "user,item,t_dat\na,b,2026-03-01\n",
            "",
            [(f"{MARCH_1_MS}#0", hash_text("user,item\na,b\n") + "#0")],
        ),
        (
            "user,item,shipped\na,b,2026-03-01\n",
            "--column timestamp=shipped",
            [(f"{MARCH_1_MS}#0", hash_text("user,item\na,b\n") + "#0")],
        ),
        (
            "user,item,date\na,b,1 Mar 2026 0:00 EST\n",
            "",
            [(f"{MARCH_1_MS + 5 * 3_600_000}#0", f"{MARCH_1_MS}#0")],
        ),
        (
            "user,item,status\na,b,paid\nc,d,failed\n",
            "",
            [(hash_text("user,item\na,b\nc,d\n") + "#0", None)],
        ),
        (  # format 1 skips the first row, and gives its key to the second
            "user,item,date,qty\na,b,2026-03-01,lots\na,b,2026-03-01,1\n",
            "",
            [(f"{MARCH_1_MS}#0", None), (f"{MARCH_1_MS}#1", None)],
        ),
    ],
)
def test_record_carries_the_key_of_format_1(tmp_path, text, flags, expected_keys):
    assert derive_keys(tmp_path, text, flags) == expected_keys


@pytest.mark.parametrize(
    ("text", "prefix"),
    [
        ("user,item,price\na,b,5\na,b,6\n", "2f71fc209353bcb0"),
        ("user,item,date,price\na,b,2026-03-01,£5\na,b,2026-03-01,£6\n", "1772323200000"),
        ('{"user":"a","item":"b","price":"12.99"}\n{"user":"a","item":"b","price":{}}\n', "2f71fc209353bcb0"),
        (
            "user,item,type,price,into\na,b,purchase,5,\na,,merge,,c\na,b,dismiss,,\na,b,purchase,5,\n",
            "9ccc14e343840ed1",
        ),
    ],
)
def test_file_with_prices_keeps_the_keys_that_format_1_sent(tmp_path, text, prefix):
    """Each `prefix` is what the program of format 1, which ignores `price`, sends for `text`."""
    records = get_purchase_records(read_content(tmp_path, text))
    purchases = [record for record in records if record.get("type", "purchase") == "purchase"]
    assert "price" in purchases[0]
    assert [record.get("alternate_id", record["id"]) for record in purchases] == [
        f"{prefix}#0",
        f"{prefix}#1",
    ]


def test_vote_carries_a_hash_of_its_format_1_identity_and_no_user(tmp_path):
    rows = read_content(tmp_path, "item,tag,user,timestamp\na,red,kim,17\n", kind="tags")
    vote_key = compute_vote_key("17#0", "a", "kim", None, ["red"])
    assert list(map(json.loads, encode_votes(rows, Settings()))) == [
        {"item": "a", "tag": "red", "vote_key": vote_key}
    ]


def test_early_timestamp_is_sent_in_a_form_that_is_not_taken_for_seconds(tmp_path):
    rows = read_content(tmp_path, "user,item,date\na,b,1971-01-01\na,c,2026-03-01\n")
    early_timestamp, late_timestamp = (record["timestamp"] for record in get_purchase_records(rows))
    assert early_timestamp.startswith("1971-01-01")
    assert late_timestamp == MARCH_1_MS
