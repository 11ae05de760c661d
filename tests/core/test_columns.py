"""`Shop.of` reads pandas and Polars columns as they come, with the result that a file gives."""

import subprocess
import sys
import time
import uuid
from dataclasses import asdict
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from hybridrec import Settings
from hybridrec.files.loading import load_files
from hybridrec.files.options import ReadOptions
from hybridrec_core import InvalidInputError, Item, Shop

LARGE_ID = 2**60 + 1  # no float64 holds it
NOON = datetime(2024, 3, 13, 12, tzinfo=UTC)
NOON_MS = 1_710_331_200_000
MIDNIGHT_MS = NOON_MS - 12 * 3_600_000
ORDERS_CSV = """\
InvoiceNo,StockCode,Quantity,InvoiceDate,CustomerID,Rating
1,85123A,6,2010-12-01 08:26:00,17850,
1,71053,2,2010-12-01 08:26:00,17850,
1,71053,3,2010-12-01 08:27:00,17850,
2,71053,1,2010-12-01 08:27:00,17850,0
3, 85123A ,,2010-12-02 09:00:00,12427,
3,guests-only,1,2010-12-02 09:00:00,,
3,,1,2010-12-02 09:00:00,12427,
C4,85123A,-1,2010-12-03 10:00:00,17850,5
C4,71053,-1,2010-12-03 10:00:00,17850,
C4,71053,-1,2010-12-03 10:00:00,17850,
C4,POST,-1,2010-12-03 10:00:00,17850,
,22633,4,2010-12-04 10:00:00,12427,5
,22634,1,2010-12-04 10:00:00,12427,
,22634,1,2010-12-04 10:00:00,12427,
0,22635,1,2010-12-05 10:00:00,12427,
0,22635,1,2010-12-05 10:00:00,12427,
0,22635,1,2010-12-05 10:00:00,17850,
"""


@pytest.mark.parametrize(
    "users",
    [
        pd.Series([7, None, 12], index=[9, 3, 5]),
        pd.Series([7, None, 12], dtype="float32"),
        pd.Series([7, None, 12], dtype="Int64"),
        pd.Series([7, None, 12], dtype="Float64"),
        pd.Series([7, None, 12], dtype="category"),
        pd.Series([7.0, None, 12.0], dtype="Sparse[float]"),
        pd.Series([7.0, pd.NA, "12"], dtype=object),
        pd.Series(["7", None, "12"], dtype="string"),
        pd.Series(["7", None, "12"], dtype="category"),
        pd.Index(["7.0", "nan", " 12 "]),
        pd.array([7, None, 12]),
        pl.Series([7, None, 12]),
        pl.Series([7.0, float("nan"), 12.0]),
        pl.Series(["7", "", "12"], dtype=pl.Categorical),
        pl.Series(["7", None, "12"], dtype=pl.Enum(["12", "7"])),
        pl.Series([Decimal(7), None, Decimal(12)]),
        np.array([7, np.nan, 12]),
        np.array([b"7", b"", b"12"]),
        [np.int64(7), pd.NaT, 12],
        ["7", "guest", "12"],
    ],
)
def test_ids_are_text_and_rows_without_one_are_skipped(users, caplog):
    shop = Shop.of(users, ["a", "b", "c"], quantities=pd.Series([1, 5, 1], index=[2, 1, 0]))
    assert shop.users == ["12", "7"]
    assert [shop.items[row].id for row in shop.histories.items] == ["c", "a"]
    assert shop.histories.weights.tolist() == [1, 1]
    assert "skipped 1 rows without a user or an item" in caplog.text


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        (pd.Series([LARGE_ID, None], dtype="Int64"), str(LARGE_ID)),
        (pd.Series([LARGE_ID, None], dtype="Int64").astype("category"), str(LARGE_ID)),
        ([LARGE_ID, np.nan], str(LARGE_ID)),
        ([2**70, None], str(2**70)),
        ([1e15, None], str(10**15)),
        (["007", None], "007"),
        (["None", "None"], "None"),
        ([1.5, None], "1.5"),
        ([uuid.UUID(int=1), None], str(uuid.UUID(int=1))),
    ],
)
def test_an_id_keeps_every_character(users, expected):
    assert Shop.of(users, "ab").users == [expected]


@pytest.mark.parametrize(
    ("times", "expected_ms"),
    [
        (pd.Series([NOON]).dt.tz_convert("Asia/Tokyo"), NOON_MS),
        (pd.Series([NOON]).dt.tz_localize(None).dt.as_unit("ns"), NOON_MS),
        (pd.Series([NOON]).dt.as_unit("s").astype("category"), NOON_MS),
        (pd.DatetimeIndex([NOON]), NOON_MS),
        (pd.Series(["2024-03-13 04:00:00 PST"]), NOON_MS),
        (pd.Series(["13/03/2024 12:00"], dtype="category"), NOON_MS),
        (pl.Series([NOON]).dt.convert_time_zone("America/Lima"), NOON_MS),
        (pl.Series([NOON.date()]), MIDNIGHT_MS),
        (np.array(["2024-03-13"], "datetime64[D]"), MIDNIGHT_MS),
        ([NOON.astimezone(timezone(timedelta(hours=5)))], NOON_MS),
        ([np.datetime64("2024-03-13T12:00")], NOON_MS),
        ([NOON.date()], MIDNIGHT_MS),
        ([NOON_MS // 1000], NOON_MS),
        ([NOON_MS * 1e6], NOON_MS),
        ([20240313], MIDNIGHT_MS),
        (NOON, NOON_MS),
        ("2024-03-13T13:00:00+01:00", NOON_MS),
    ],
)
def test_calendar_times_become_epoch_milliseconds(times, expected_ms):
    shop = Shop.of("u", [1.0], times=times, launches={1: "2024-03-13"})
    assert shop.histories.times.tolist() == [expected_ms]
    assert shop.launch_times.tolist() == [MIDNIGHT_MS]


@pytest.mark.parametrize(
    "times",
    [
        pd.Series([pd.NaT, NOON]),
        pl.Series([None, NOON]),
        [np.nan, NOON_MS],
        ["soon", NOON],
        ["2999-01-01", NOON],
    ],
)
def test_a_missing_or_future_time_is_now(times):
    start_ms = time.time_ns() // 10**6
    earlier_ms, later_ms = Shop.of("uu", "ab", times=times).histories.times
    assert earlier_ms == NOON_MS
    assert start_ms <= later_ms <= time.time() * 1000


def test_small_numbers_keep_their_unit():
    shop = Shop.of("uuu", "abc", times=[-2, None, 0.5], launches={"a": -3})
    assert shop.histories.times.tolist() == [-2, 0.5, 0.5]
    assert shop.launch_times[0] == -3
    assert Shop.of("uu", "ab", times=pd.Series([pd.NaT, pd.NaT])).histories.times.tolist() == [0, 1]


def test_date_order_resolves_an_ambiguous_date():
    assert Shop.of("u", "a", times=["01/02/1970"], date_order="mdy").histories.times[0] == 86_400_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"items": "abc"}, "items has 3 values, but users has 2"),
        ({"times": [1, 2, 3]}, "times has 3 values, but users has 2"),
        ({"users": pd.DataFrame({"user": [1, 2]})}, "users must be one column, not a DataFrame"),
        ({"users": [None, np.nan]}, "none of the 2 rows has both a user and an item"),
        ({"users": pd.Series([LARGE_ID, None])}, "too large to be exact"),
        ({"items": ["1.23E+12", "b"]}, "a spreadsheet has rounded the items 1.23E"),
        ({"times": ["01/02/2024", "03/04/2024"]}, 'pass date_order="dmy"'),
        ({"times": ["red", "blue"]}, "2 times are unreadable or before 1970, such as 'red'"),
        ({"quantities": ["1", "two"]}, "quantities must be finite numbers, but has 'two'"),
        ({"ratings": [1, np.inf]}, "ratings must be finite numbers, but has inf"),
        ({"catalogue": ["a"]}, "catalogue must hold Item objects, but has 'a'"),
    ],
)
def test_invalid_columns_raise_an_error_that_names_the_cause(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        Shop.of(**{"users": "uv", "items": "ab"} | arguments)


def test_catalogue_items_may_be_built_from_cells():
    catalogue = [
        Item(7.0, tags=["tea"], title=np.nan, group=3.0, categories="kitchen", features=np.array([1, 2])),
        Item(8, tags=np.nan, title="Cup", group=None, categories=pd.NA, features=None),
    ]
    assert Shop.of("u", [7], catalogue=catalogue).items == [
        Item("7", tags={"tea": 1.0}, group="3", categories=("kitchen",), features=(1.0, 2.0)),
        Item("8", title="Cup"),
    ]


@pytest.mark.parametrize(
    "read_frame",
    [
        pd.read_csv,
        lambda path: pd.read_csv(path, parse_dates=["InvoiceDate"]).convert_dtypes(),
        lambda path: pd.read_csv(path, dtype="category"),
        lambda path: pl.read_csv(path, try_parse_dates=True),
    ],
)
def test_a_data_frame_gives_the_dataset_of_its_file(tmp_path, read_frame):
    path = tmp_path / "orders.csv"
    path.write_text(ORDERS_CSV)
    files = load_files(Settings(), path, None, None, ReadOptions())
    frame = read_frame(path)
    shop = Shop.of(
        frame["CustomerID"],
        frame["StockCode"],
        times=frame["InvoiceDate"],
        quantities=frame["Quantity"],
        ratings=frame["Rating"],
        orders=frame["InvoiceNo"],
    )
    assert shop.users == files.dataset.users == ["12427", "17850"]
    assert shop.items == files.dataset.items
    np.testing.assert_equal(asdict(shop.histories), asdict(files.dataset.histories))
    assert shop.return_only_ids == files.catalogue.find_ineligible(0) == {"POST"}


def test_the_core_does_not_import_pandas():
    source = "import sys, hybridrec_core; hybridrec_core.Shop.of([1], [2]); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False\n"


@pytest.mark.parametrize(
    "times",
    [
        [0, 5e7, 1.1e8, 1.3e8, 1.5e8],
        [0, 3e9, 8e9, 2e10, 3e10],
        pd.Series(pd.to_timedelta([0, 2, 30, 60, 90], unit="D")),
    ],
)
def test_times_from_a_start_of_the_callers_keep_their_order(times):
    histories = Shop.of([1] * 5, range(5), times=times).histories
    assert histories.items.tolist() == [0, 1, 2, 3, 4]
    assert (np.diff(histories.times) > 0).all()
