"""The mapping flags mean what a source's mapping does, and each applies to the files that it fits."""

import click
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from file_reading import parse_flags, read_content, read_file
from hybridrec import Problem, Settings
from hybridrec.domain.mapping import FieldMapping
from hybridrec.files.loading import load_files

CELLS = st.sampled_from(["a", "b", "c", None])


@given(
    cells=st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=8),
    allowed_values=st.lists(st.sampled_from(["b", "c", "*", "null"]), max_size=2),
    replacements=st.dictionaries(st.sampled_from(["a", "b", "*", "null"]), st.sampled_from(["x", "y"])),
)
def test_flat_table_is_mapped_as_a_source_record_is(tmp_path_factory, cells, allowed_values, replacements):
    rows = [("u", *row) for row in [("a", "a", "a"), *cells]]
    frame = pl.DataFrame(rows, dict.fromkeys(["user", "first", "second", "shop"], pl.String), orient="row")
    where = ["a", *allowed_values]
    mapping = FieldMapping(
        fields={"item": ["first", "second"]}, where={"shop": where}, values={"item": replacements}
    )
    mapped_items = [
        fields.get("item") for record in frame.to_dicts() for fields in mapping.map_record(record)
    ]
    flags = f"--column item=first --column item=second --where shop={','.join(where)}"
    flags += "".join(f" --value item:{source}={target}" for source, target in replacements.items())
    actual = read_content(tmp_path_factory.getbasetemp(), frame.write_csv(), flags)
    assert actual.frame["item"].to_list() == [item for item in mapped_items if item is not None]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_nested_records_are_read_by_path(tmp_path, suffix):
    lines = [{"code": "a", "n": 2, "kind": "goods"}, {"code": "post", "n": 1, "kind": "fee"}]
    frame = pl.DataFrame([{"who": {"ids": ["u", "v"]}, "cart": {"lines": lines}}])
    path = tmp_path / f"orders{suffix}"
    (frame.write_ndjson if suffix == ".jsonl" else frame.write_parquet)(path)
    flags = "--each cart.lines --column user=who.ids.0 --column item=cart.lines.code"
    flags += " --column quantity=cart.lines.n"
    assert read_file(path, f"{flags} --where cart.lines.kind=goods").frame.rows() == [("u", "a", 2)]


def test_several_arrays_of_items_need_each(tmp_path):
    records = [{"user": "u", "bought": [{"sku": "a"}], "shown": [{"sku": "b"}]}]
    with pytest.raises(Problem, match=r"'bought', 'shown'.*--each"):
        read_content(tmp_path, records)
    assert read_content(tmp_path, records, "--each bought").frame.rows() == [("u", "a")]
    assert read_content(tmp_path, [records[0] | {"item": "c"}]).frame.rows() == [("u", "c")]


@pytest.mark.parametrize(
    "flags", ["--column colour=x", "--where status", "--value type=x", "--value type:x="]
)
def test_malformed_flag_is_refused(flags):
    with pytest.raises(click.BadParameter):
        parse_flags(flags)


@pytest.fixture
def load_shop(tmp_path):
    """A function from flags to the LoadedFiles of an orders file and a products file."""
    (tmp_path / "orders.csv").write_text("user,Artikel,status\nu,a,K1\nu,b,K2\n")
    (tmp_path / "products.csv").write_text("Nummer,name,status\na,Pan,active\nc,Lid,draft\n")
    paths = (tmp_path / "orders.csv", None, tmp_path / "products.csv")
    common_flags = "--column item=Artikel --column item=Nummer --where status=K1"
    return lambda flags: load_files(Settings(), *paths, parse_flags(f"{common_flags} {flags}"))


def test_shared_flag_applies_to_the_file_that_it_fits(load_shop):
    files = load_shop("--column items.title=")
    assert {item.id: item.title for item in files.dataset.items} == {"a": "", "c": ""}
    assert len(files.dataset.histories.items) == 1
    assert files.catalogue.find_ineligible(0) == {"c"}


@pytest.mark.parametrize(
    "flags", ["--column title=Titel", "--where shop=north", "--each lines", "--sheet May"]
)
def test_shared_flag_that_fits_no_file_is_an_error(load_shop, flags):
    with pytest.raises(Problem, match=r"no file|any file"):
        load_shop(flags)
