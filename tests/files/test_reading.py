"""A file reads the same in every format, locale and spreadsheet dialect."""

import gzip
import uuid
from datetime import UTC, datetime

import polars as pl
import pytest
import xlsxwriter

from file_reading import get_item_fields, read_content, read_file
from hybridrec import Problem
from hybridrec.files.writing import format_csv

CLEAN_CSV = (
    "user,item,timestamp,quantity\n"
    "17850,007,2026-01-02T03:04:00Z,2\n"
    "NA,12345678901234567890,2026-01-25T15:04:00Z,1.5\n"
    "é,a b,2026-02-01T00:00:00Z,-1\n"
)
TIMESTAMPS = [
    datetime(2026, 1, 2, 3, 4, tzinfo=UTC),
    datetime(2026, 1, 25, 15, 4, tzinfo=UTC),
    datetime(2026, 2, 1, tzinfo=UTC),
]
EXPECTED_COLUMNS = {
    "user": ["17850", "NA", "é"],
    "item": ["007", "12345678901234567890", "a b"],
    "timestamp": [int(timestamp.timestamp() * 1000) for timestamp in TIMESTAMPS],
    "quantity": [2, 1.5, -1],
}
DATE_FORMATS = (
    "%d/%m/%Y %H:%M",
    "%m/%d/%y %I:%M %p",
    "%d.%m.%Y %H:%M:%S",
    "%Y/%m/%d %H:%M",
    '"%b %d, %Y %H:%M"',
    "%d-%b-%Y %H:%M",
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%d %H:%M:%S UTC",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M",
    "%a %b %d %H:%M:%S UTC %Y",
)


def reformat_timestamps(timestamp_format):
    """Return CLEAN_CSV with its timestamps in a strftime format, or mapped by a function of epoch seconds."""
    text = CLEAN_CSV
    for timestamp in TIMESTAMPS:
        if isinstance(timestamp_format, str):
            replacement = timestamp.strftime(timestamp_format)
        else:
            replacement = str(timestamp_format(timestamp.timestamp()))
        text = text.replace(timestamp.strftime("%Y-%m-%dT%H:%M:%SZ"), replacement)
    return text


CSV_DIALECTS = {
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace("1.5", "1,5"),
    "full-width digits": CLEAN_CSV.replace("1.5", "\uff11\uff0e\uff15"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "title and empty rows": "Sales report, January\n\n" + CLEAN_CSV.replace("\nNA", "\n\n,,,\nNA") + "\n\n",
    "column aliases": CLEAN_CSV.replace("user,item,timestamp,quantity", "Customer ID,SKU,InvoiceDate,QTY"),
    "typed header": CLEAN_CSV.replace(
        "user,item,timestamp,quantity", "user_id:token,item_id:token,timestamp:float,quantity:float"
    ),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "spreadsheet ids": CLEAN_CSV.replace("17850", "17850.0").replace("007", '"=""007"""'),
    "repeated header": CLEAN_CSV.replace("\nNA", "\nuser,item,timestamp,quantity\nNA"),
    "trailing delimiters": CLEAN_CSV.replace("2\nNA", "2,\nNA"),
    "date and time columns": reformat_timestamps("%Y-%m-%d,%H:%M").replace("timestamp", "Date,Time"),
    **{date_format: reformat_timestamps(date_format) for date_format in DATE_FORMATS},
    "epoch seconds": reformat_timestamps(int),
    "epoch milliseconds": reformat_timestamps(lambda seconds: int(seconds * 1000)),
    "grouped epoch seconds": reformat_timestamps(lambda seconds: f'"{seconds:,.0f}"'),
    "spreadsheet serial dates": reformat_timestamps(lambda seconds: seconds / 86400 + 25569),
}


@pytest.mark.parametrize("text", CSV_DIALECTS.values(), ids=CSV_DIALECTS)
def test_csv_dialect_reads_as_clean_csv(tmp_path, text):
    rows = read_content(tmp_path, text)
    assert rows.frame.to_dict(as_series=False) == EXPECTED_COLUMNS
    assert rows.report.skipped_counts == {}


@pytest.mark.parametrize("suffix", [".csv.gz", ".jsonl", ".parquet", ".xlsx"])
def test_file_format_reads_as_clean_csv(tmp_path, suffix):
    naive_timestamps = [timestamp.replace(tzinfo=None) for timestamp in TIMESTAMPS]
    frame = pl.DataFrame(EXPECTED_COLUMNS | {"timestamp": naive_timestamps}, strict=False)
    writers = {
        ".csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN_CSV.encode())),
        ".jsonl": frame.write_ndjson,
        ".parquet": frame.write_parquet,
        ".xlsx": frame.write_excel,
    }
    path = tmp_path / f"purchases{suffix}"
    writers[suffix](path)
    rows = read_file(path)
    assert rows.frame.to_dict(as_series=False) == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("content", "error_pattern", "flags"),
    [
        (CLEAN_CSV.encode("cp1252"), "--encoding", "--encoding cp1252"),
        (CLEAN_CSV.encode("utf-16"), "--encoding", "--encoding utf-16"),
        ("user,item,date\na,b,01/02/2026\n", "01/02/2026 .* --date-order", "--date-order dmy"),
        ("user;item;qty\na;b;1,200\n", "--decimal", "--decimal point"),
        ("user;item;qty\na;b;9.000\na;c;40\n", "9.000 .* --decimal", "--decimal comma"),
        ("who,item\na,b\n", "--column user=", "--column user=WHO"),
    ],
)
def test_ambiguous_file_error_names_the_flag_that_resolves_it(tmp_path, content, error_pattern, flags):
    with pytest.raises(Problem, match=error_pattern):
        read_content(tmp_path, content)
    assert len(read_content(tmp_path, content, flags).frame)


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("", "no column"),
        ("user,item\n1.23457E+11,b\n", "rounded the user"),
        ("user,item\n,b\n", "no row can be used"),
        ('user,item\na,"b\nc,d\n', "quotes do not pair up"),
        ("<html><body>Sign in</body></html>", "XML, but not an RSS or Atom feed"),
        ("user,item,time\na,b,2026-11-30 10:15 IST\n", "time zone of .*IST"),
        ("user,item,quantity\n" + "a,b,lots\n" * 5, "'quantity' are no quantity.*--column quantity="),
    ],
)
def test_unreadable_file_error_names_the_cause(tmp_path, content, error_pattern):
    with pytest.raises(Problem, match=error_pattern):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "expected_time"),
    [
        ("11/30/2026 10:15 PST", "18:15"),
        ("11/30/2026 10:15 pm EST", "03:15"),
        ("2026-11-30 10:15:00 CET", "09:15"),
        ("11/30/2026 10:15 GMT+2", "08:15"),
        ("11/30/2026 10:15 UTC-03:30", "13:45"),
        ("11/30/2026 10:15 +0200", "08:15"),
        ("2026-11-30 10:15:00 -0500", "15:15"),
        ("Mon Nov 30 10:15:00 PST 2026", "18:15"),
        ("Mon Nov 30 2026 10:15:00 GMT+0100 (Central European Standard Time)", "09:15"),
    ],
)
def test_time_zone_is_applied(tmp_path, text, expected_time):
    timestamp_ms = read_content(tmp_path, f"user,item,timestamp\na,b,{text}\n").frame["timestamp"][0]
    assert datetime.fromtimestamp(timestamp_ms / 1000, UTC).strftime("%Y %H:%M") == f"2026 {expected_time}"


def test_invalid_row_is_skipped_and_invalid_cell_is_dropped(tmp_path):
    rows = read_content(tmp_path, CLEAN_CSV + ",x,,\n,y,,\nu,x,soon,1\nu,y,64,lots\nu,x,,1,extra\n")
    assert rows.frame.rows()[3:] == [("u", "x", None, 1), ("u", "y", None, None)]
    assert rows.report.skipped_counts == {"no user": 2, "more cells than the header": 1}
    assert rows.report.dropped_counts == {
        "an unreadable timestamp, such as 'soon'": 2,
        "an unreadable quantity, such as 'lots'": 1,
    }


def test_only_an_erasure_may_omit_the_item(tmp_path):
    rows = read_content(tmp_path, "user,item,type\na,,Forget\nb,,view\nc,,\n")
    assert rows.frame.rows() == [("a", None, "forget")]
    assert rows.report.skipped_counts == {"no item": 2}
    assert read_content(tmp_path, "user,type\na,forget\n").frame.rows() == [("a", None, "forget")]
    with pytest.raises(Problem, match="no column for the item"):
        read_content(tmp_path, "user,type\na,view\n")


def test_tags_file_yields_one_row_per_tag(tmp_path):
    text = '{"item": 1, "tags": ["a", "b"]}\n{"item": "1", "tag": "c"}\n'
    rows = read_content(tmp_path, text, kind="tags", file_name="tags.jsonl")
    assert rows.frame.rows() == [("1", "a"), ("1", "b"), ("1", "c")]


def test_unreadable_remove_skips_its_row(tmp_path):
    rows = read_content(tmp_path, "item,tag,remove\n1,a,\n1,b,perhaps\n1,c,yes\n", kind="tags")
    assert rows.frame.rows() == [("1", "a", None), ("1", "c", True)]


@pytest.mark.parametrize(
    ("text", "expected_titles"),
    [
        ('id\tname\na\t"Big" pan\nb\tPan 9"\nc\t"Pan ""XL"""\n', ['"Big" pan', 'Pan 9"', 'Pan "XL"']),
        ('id,name\na,Pan 7"\nb,"Lid, glass"\nc,Pan 9"\n', ['Pan 7"', "Lid, glass", 'Pan 9"']),
        ('id\tname\na\t"two\nlines"\n', ["two\nlines"]),
    ],
)
def test_quote_inside_a_cell_is_text(tmp_path, text, expected_titles):
    assert read_content(tmp_path, text, kind="items").frame["title"].to_list() == expected_titles


def test_binary_parquet_ids_are_uuids_or_text(tmp_path):
    user = uuid.UUID("8f14e45f-ceea-467f-a0e6-1a2b3c4d5e6f")
    pl.DataFrame({"user": [user.bytes], "item": [b"pan"]}).write_parquet(tmp_path / "file.parquet")
    assert read_file(tmp_path / "file.parquet").frame.rows() == [(str(user), "pan")]


@pytest.mark.parametrize("delimiter", ["::", "\t", ",", " "])
def test_file_without_a_header_keeps_its_first_row(tmp_path, delimiter):
    text = "1,20,4,1772359200\n2,21,2,1772359300\n".replace(",", delimiter)
    for flags in ("", "--column user=1 --column item=20"):
        with pytest.raises(Problem, match="--no-header"):
            read_content(tmp_path, text, flags)
    flags = "--no-header --column user=1 --column item=2"
    with pytest.raises(Problem, match="--column timestamp=4"):
        read_content(tmp_path, text, flags)
    with pytest.raises(Problem, match="--column rating=3"):
        read_content(tmp_path, text, f"{flags} --column timestamp=4")
    rows = read_content(tmp_path, text, f"{flags} --column timestamp=4 --column rating=3")
    assert rows.frame.rows() == [("1", "20", 1772359200000, 4), ("2", "21", 1772359300000, 2)]


def test_workbook_is_read_from_the_only_fitting_sheet_or_the_named_one(tmp_path):
    def write_workbook(*sheet_names):
        with xlsxwriter.Workbook(path) as workbook:
            workbook.add_worksheet("Notes").write(0, 0, "Exported on Monday")
            for name in sheet_names:
                pl.DataFrame({"user": [name], "item": ["pan"]}).write_excel(workbook, name)

    path = tmp_path / "file.xlsx"
    write_workbook("May")
    assert read_file(path).report.notes == ["read the sheet 'May', and ignored 'Notes'"]
    write_workbook("May", "June")
    with pytest.raises(Problem, match=r"'May', 'June'.*--sheet"):
        read_file(path)
    with pytest.raises(Problem, match="no sheet 'July'"):
        read_file(path, "--sheet July")
    assert read_file(path, "--sheet June").frame.rows() == [("June", "pan")]


def test_item_rows_merge_in_order_of_time(tmp_path):
    text = "item,title,group,timestamp\n1,New,,2026-02-01\n1,Old,Acme,2026-01-01\n"
    assert get_item_fields(read_content(tmp_path, text, kind="items")) == {
        "1": {"title": "New", "group": "Acme"}
    }


def test_formula_like_ids_are_escaped_and_round_trip(tmp_path):
    ids = ["=1+1", "+x", "-y", "@z", "'=a", "-5", "007", 'a,"b"']
    text = format_csv({"user": ids, "item": ids})
    assert [line[0] for line in text.splitlines()[1:6]] == ["'"] * 5
    assert read_content(tmp_path, text).frame["user"].to_list() == ids
