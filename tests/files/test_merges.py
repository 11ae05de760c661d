"""Rows of the types `merge` and `dismiss`, for `send` and for the offline commands."""

import pytest

from file_reading import get_purchase_records, parse_flags, read_content
from hybridrec import Settings
from hybridrec.files.loading import load_files


def load_rows(directory, rows):
    """Load `rows`, each `user,item,type,into`, whose order is their time order."""
    path = directory / "purchases.csv"
    path.write_text("user,item,type,into\n" + "\n".join(rows.split()))
    return load_files(Settings(), path, None, None, parse_flags(""))


def test_merges_and_dismissals_are_sent(tmp_path):
    content = (
        "visitor,item,event,login\nv,a,purchase,7\nv,b,Not interested,7\nv,,Merge,7.0\n"
        "w,,merge,\nw,,merge,NULL\nw,a,merge,7\nw,,dismiss,7\n"
    )
    rows = read_content(tmp_path, content, "--column user=visitor --column into=login")
    events = [
        (record.get("item"), record["type"], record.get("into")) for record in get_purchase_records(rows)
    ]
    assert events == [("a", "purchase", None), ("b", "dismiss", None), (None, "merge", "7")]
    assert rows.report.skipped_counts == {
        "a merge into no user": 2,
        "a merge that has an item": 1,
        "no item": 1,
    }


def test_file_of_users_and_into_holds_merges(tmp_path):
    (record,) = get_purchase_records(read_content(tmp_path, "user,into\nv,u\n"))
    assert (record["user"], record["type"], record["into"]) == ("v", "merge", "u")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("v,a,, v,,merge,u v,b,, u,c,,", {"u": "abc"}),
        ("v,a,, v,,merge,u v,,merge,w w,b,,", {"u": "a", "w": "b"}),
        ("v,a,, u,,merge,w v,,merge,u u,b,,", {"w": "ab"}),
        ("v,a,, v,,merge,u u,,merge,v u,b,, w,,merge,w w,c,,", {"u": "ab", "w": "c"}),
        ("v,a,, v,,merge,u u,b,, u,,forget, v,c,,", {"v": "c"}),
        ("v,a,, v,,merge,u u,b,, v,,forget,", {"u": "b"}),
    ],
)
def test_offline_dataset_joins_merged_users(tmp_path, rows, expected):
    dataset = load_rows(tmp_path, rows).dataset
    indptr, item_rows = dataset.histories.indptr, dataset.histories.items
    assert {
        user: "".join(dataset.items[row].id for row in item_rows[indptr[index] : indptr[index + 1]])
        for index, user in enumerate(dataset.users)
    } == expected


def test_dismissal_reaches_the_dataset_and_makes_no_item_eligible(tmp_path):
    files = load_rows(tmp_path, "u,a,, u,b,dismiss,")
    dataset = files.dataset
    assert [dataset.items[row].id for row in dataset.histories.get_dismissals().items] == ["b"]
    assert files.catalogue.find_ineligible(0) == {"b"}
