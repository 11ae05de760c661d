"""`hybridrec send` into a running deployment."""

import pytest

from harness import wait_until


@pytest.fixture
def deployment(make_deployment):
    with make_deployment(roles="ingest,serve") as deployment:
        deployment.start_worker()
        yield deployment


def send_text(deployment, kind, text, *flags):
    """Send `text` as a CSV file, wait until it is ingested, and return the command's standard error."""
    path = deployment.directory / f"{kind}.csv"
    path.write_text(text)
    result = deployment.run_command("send", kind, path, *flags)
    assert result.returncode == 0, result.stderr
    deployment.wait_for_zero_lag()
    return result.stderr


def wait_for_listed_items(deployment, expected_items):
    """Wait until the list of an unknown user, which holds every eligible product, is `expected_items`."""
    wait_until(lambda: set(deployment.get_recommended_items("visitor")) == expected_items, 20)


def test_each_purchase_counts_once(deployment):
    export = "user,item,timestamp\nann,a,2026-01-01 10:00\nann,b,2026-01-02 10:00\n"
    for text in (export, export + "bob,a,\n", export + "bob,a,\nbob,b,2026-01-03 10:00\n"):
        send_text(deployment, "purchases", text)
    assert deployment.get_purchases("ann") == {"a": 1, "b": 1}
    assert deployment.get_purchases("bob") == {"a": 1, "b": 1}

    # One order is known by its own id, and one by its line's id, which format 1 sends.
    deployment.produce_records(
        "purchases", [{"user": "cy", "item": "a", "id": event_id} for event_id in (8, 502)]
    )
    deployment.wait_for_zero_lag()
    send_text(deployment, "purchases", "id,order_id,user,item\n501,8,cy,a\n502,9,cy,a\n")
    assert deployment.get_purchases("cy") == {"a": 2}

    # Format 1 sends these records, without prices, for the file below.
    deployment.produce_records(
        "purchases", [{"user": "a", "item": "b", "id": f"2f71fc209353bcb0#{index}"} for index in range(2)]
    )
    deployment.wait_for_zero_lag()
    assert "price='price'" in send_text(deployment, "purchases", "user,item,price\na,b,5\na,b,6\n")
    assert deployment.get_purchases("a") == {"b": 2}

    send_text(deployment, "purchases", "order_id,user,item,qty\n1,di,a,1\n1,di,a,1\n1,di,a,-1\n")
    assert deployment.get_purchases("di") == {"a": 1}
    send_text(deployment, "purchases", "user,type\ndi,forget\n")
    assert deployment.get_purchases("di") is None


def test_report_is_printed_and_an_ambiguous_file_sends_nothing(deployment):
    path = deployment.directory / "orders.csv"
    text = (
        "Customer ID,SKU,event,status,aisle\nann,a,view,,5\nann,b,transaction,K1,5\nann,c,transaction,K2,5\n"
    )
    path.write_text(text)
    result = deployment.run_command("send", "purchases", path)
    assert result.returncode == 1
    assert "--where status=" in result.stderr
    assert deployment.read_values("purchases") == []
    report = send_text(deployment, "purchases", text, "--where", "status=K1,")
    assert "columns: user='Customer ID', item='SKU', type='event'" in report
    assert "ignored columns: 'aisle'" in report
    assert "1 purchase" in report
    assert "1 view" in report
    assert deployment.get_purchases("ann") == {"b": 1}


def test_complete_feed_restores_what_it_lists_again(deployment):
    send_text(deployment, "purchases", "user,item\nann,a\nann,b\nann,c\nann,p\n")
    header = "sku,parent,in_stock,timestamp\n"
    row_a = "a,,2,2026-01-01\n"
    feed = f"{header}{row_a}b,,1,2026-01-01\nc,,1,2026-01-01\nv,p,1,2026-01-01\n"
    send_text(deployment, "items", feed, "--complete")
    wait_for_listed_items(deployment, {"a", "b", "c", "p"})
    send_text(deployment, "items", f"{header}{row_a}c,,1,2026-01-01,extra cell\n", "--complete", "--force")
    wait_for_listed_items(deployment, {"a", "c"})
    send_text(deployment, "items", feed, "--complete")
    wait_for_listed_items(deployment, {"a", "b", "c", "p"})


@pytest.mark.parametrize(
    ("text", "flags"),
    [("sku,parent_id\na,0\nb,0\n", []), ("sku,parent_id\na,\nb,\n", []), ("sku\na\nb\n", ["--complete"])],
)
def test_items_file_undoes_a_stored_parent_of_zero(deployment, text, flags):
    deployment.produce_records("items", [{"item": item, "parent": "0"} for item in "ab"])
    send_text(deployment, "purchases", "user,item\nann,a\nbob,b\n")
    wait_for_listed_items(deployment, {"0"})
    send_text(deployment, "items", text, *flags)
    wait_for_listed_items(deployment, {"a", "b"})
