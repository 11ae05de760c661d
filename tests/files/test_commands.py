"""The commands that need no servers: recommend, relevance and evaluate."""

import csv
import json

import polars as pl
import pytest

import synthetic
from harness import run_command

USER_COUNT = 200


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory of input files, in which tea-0 is unavailable, and tea-new and toys-new have only tags."""
    directory = tmp_path_factory.mktemp("files")
    catalogue = synthetic.make_catalogue()
    pl.DataFrame(synthetic.make_purchases()).write_csv(directory / "purchases.csv")
    tags = [(row["item"], tag) for row in catalogue for tag in row["tags"]]
    tags += [("tea-new", "Tea"), ("toys-new", "toy")]
    pl.DataFrame(tags, ["item", "tag"], orient="row").write_csv(directory / "tags.csv")
    items = pl.DataFrame([row | {"available": row["item"] != "tea-0"} for row in catalogue])
    items.drop("tags").write_ndjson(directory / "items.jsonl")
    return directory


def run_on_files(directory, command, *flags):
    """Run `command` on the input files in `directory`, assert that it succeeds, and return its output."""
    file_flags = ["--purchases", "purchases.csv", "--tags", "tags.csv", "--items", "items.jsonl"]
    result = run_command(command, *file_flags, "--tastes", 8, "--sweeps", 60, *flags, cwd=directory)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_recommend_is_deterministic_and_lists_only_eligible_items(data_directory):
    for file_name in ("first.csv", "second.csv"):
        run_on_files(data_directory, "recommend", "--out", file_name, "--top", 3)
    rows = read_csv(data_directory / "first.csv")
    assert rows == read_csv(data_directory / "second.csv")
    assert list(rows[0]) == ["user", "item", "rank", "score"]
    assert len(rows) == 3 * USER_COUNT
    assert all(synthetic.get_theme(row["user"]) == synthetic.get_theme(row["item"]) for row in rows)
    assert all(row["item"] != "tea-0" for row in rows)


@pytest.mark.parametrize("model", ["hybrid", "relevance"])
def test_only_flag_ranks_cold_items_from_their_tags(data_directory, model):
    (data_directory / "only.txt").write_bytes(b"\xef\xbb\xbftea-new\r\ntoys-new\r\n\r\n")
    run_on_files(data_directory, "recommend", "--out", "out.csv", "--only", "only.txt", "--model", model)
    top_items = {
        row["user"]: row["item"]
        for row in read_csv(data_directory / "out.csv")
        if row["rank"] == "1" and row["user"].startswith(("tea", "toys"))
    }
    assert top_items
    assert top_items == {user: f"{synthetic.get_theme(user)}-new" for user in top_items}


def test_relevance_writes_counts_and_scores_of_normalized_tags(data_directory):
    run_on_files(data_directory, "relevance", "--out", "out.csv")
    rows_by_tag = {row["tag"]: row for row in read_csv(data_directory / "out.csv")}
    assert len(rows_by_tag) == 16
    assert rows_by_tag["tea"]["count"] == "16"
    assert float(rows_by_tag["tea"]["relevance"]) > 0.9


def test_evaluate_writes_every_experiment_as_text_json_and_html(data_directory):
    plsi_flags = ["--repeats", "--model", "plsi", "--smoothing", "none"]
    run_on_files(data_directory, "recommend", "--out", "external.csv", *plsi_flags)
    split_flags = ["--split", "2024-02-10", "--compare", "external.csv"]
    output = run_on_files(
        data_directory, "evaluate", *split_flags, "--smoothing-table", "--taste-range", "4,8"
    )
    results = json.loads((data_directory / "evaluation.json").read_text())
    assert len(results["warm"]) == 7
    assert len(results["cold"]) == 4
    assert len(results["smoothings"]) == 8
    assert list(results["tastes"]) == ["4", "8"]
    assert f"{results['warm'][0]['ndcg']['mean']:.4f}" in output
    assert (data_directory / "evaluation.html").read_text().count("<svg") == 3


def test_evaluate_cross_validates_over_folds(data_directory):
    output = run_on_files(data_directory, "evaluate", "--folds", 3, "--model", "relevance")
    assert "each of 3 random folds" in output


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--tastes", "0"], "tastes: Input should be greater"),
        (["--smoothing", "all"], "'multinomial', 'tying' or 'groups'"),
        (["--column", "user=nobody"], "no column for the user"),
        (["--out", "absent/out.csv"], "no directory"),
    ],
)
def test_invalid_flag_fails_with_a_one_line_error(data_directory, flags, expected_message):
    result = run_command(
        "recommend", "--purchases", "purchases.csv", "--out", "x.csv", *flags, cwd=data_directory
    )
    assert result.returncode
    assert expected_message in result.stderr.splitlines()[-1]


def test_flags_override_variables_which_override_the_settings_file(data_directory, tmp_path):
    def get_list_length(*flags, **variables):
        file_flags = ["--purchases", data_directory / "purchases.csv", "--out", "out.csv"]
        run_command("recommend", *file_flags, "--model", "plsi", *flags, env=variables, cwd=tmp_path)
        return len(read_csv(tmp_path / "out.csv")) // USER_COUNT

    (tmp_path / "hybridrec.toml").write_text("top = 2\n")
    assert get_list_length() == 2
    assert get_list_length(HYBRIDREC_TOP="3", HYBRIDREC_PORT="tcp://x") == 3
    assert get_list_length("--top", 4, HYBRIDREC_TOP="3") == 4


def test_recommend_omits_an_item_known_only_from_returns(tmp_path):
    rows = ["ada,mug,1", "bo,jug,1", "bo,vase,1", "bo,vase,-1", "bo,postage,-1", "bo,bowl,-1"]
    (tmp_path / "purchases.csv").write_text("\n".join(["user,item,quantity", *rows]))
    (tmp_path / "items.csv").write_text("item,title\nbowl,Bowl\nmug,Mug\n")
    flags = ["--purchases", "purchases.csv", "--items", "items.csv", "--out", "lists.csv"]
    result = run_command("recommend", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    items = {row["item"] for row in read_csv(tmp_path / "lists.csv") if row["user"] == "ada"}
    assert items == {"jug", "vase", "bowl"}
