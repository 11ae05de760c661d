"""A column that decides what a purchases row means is read, or stops the command."""

import pytest

from file_reading import read_content
from hybridrec import Problem

MARCH_1_MS = 1_772_323_200_000


def make_csv(column_name, values):
    """Return a purchases file in which the user `uN` has the Nth of the comma-separated `values`."""
    rows = (f"u{index},pan,{value}\n" for index, value in enumerate(values.split(",")))
    return f"user,item,{column_name}\n{''.join(rows)}"


@pytest.mark.parametrize(
    ("column_name", "values", "field_name", "expected_values"),
    [
        (
            "event_name",
            "view_item,add_to_cart,purchase,refund",
            "type",
            ["view", "cart", "purchase", "return"],
        ),
        ("event", "addtocart,transaction,remove_from_cart", "type", ["cart", "purchase"]),
        ("what", "pv,buy", "type", ["view", "purchase"]),
        ("type", "purchase,quote", "type", ["purchase"]),
        ("t_dat", "2026-03-01", "timestamp", [MARCH_1_MS]),
        ("event_timestamp", f"{MARCH_1_MS}000", "timestamp", [MARCH_1_MS]),
        ("weight", "900,2", "quantity", [900, 2]),
        ("rating:float", "1,5", "rating", [1, 5]),
        ("status", "Completed,failed,wc-cancelled,refunded,pending,shipped,", "user", ["u0", "u5", "u6"]),
        ("Fulfillment Status", "pending,restocked,label printed", "user", ["u0", "u2"]),
        ("Cancelled at", ",2026-03-01 10:00", "user", ["u0"]),
        ("is_cancelled", "false,true", "user", ["u0"]),
        ("deleted_at", "NULL,2026-03-01", "user", ["u0"]),
        ("Bestellstatus", "bezahlt,storniert", "user", ["u0"]),
        ("qty_canceled", "0,1", "user", ["u0"]),
    ],
)
def test_unambiguous_column_is_read(tmp_path, column_name, values, field_name, expected_values):
    rows = read_content(tmp_path, make_csv(column_name, values))
    assert rows.frame[field_name].to_list() == expected_values
    assert rows.report.ignored_columns == []


@pytest.mark.parametrize(
    ("column_name", "values", "flags", "expected_rows"),
    [
        ("Bestellstatus", "erledigt,offen", "--where Bestellstatus=erledigt", [("u0", "pan")]),
        ("État", "Livré,Annulé", "--where État=Livré", [("u0", "pan")]),
        ("Belegart", "Rechnung,Gutschrift", "--where Belegart=Rechnung", [("u0", "pan")]),
        ("Storniert", "nein,ja", "--where Storniert=nein", [("u0", "pan")]),
        ("is_test", "0,1", "--where is_test=0", [("u0", "pan")]),
        ("status", "gold,silver", "--column status=", [("u0", "pan"), ("u1", "pan")]),
        ("status", "1,2", "--value status:1=paid --value status:*=failed", [("u0", "pan")]),
        ("outcome", "ok,failed", "--where outcome=ok", [("u0", "pan")]),
        ("purchased", "0,1", "--where purchased=1", [("u1", "pan")]),
        (
            "event",
            "view,kauf",
            "--value type:kauf=purchase",
            [("u0", "pan", "view"), ("u1", "pan", "purchase")],
        ),
        (
            "activity",
            "a,b",
            "--column type=activity --where activity=b --value type:b=cart",
            [("u1", "pan", "cart")],
        ),
        ("shipped_at", "2026-03-01", "--column timestamp=shipped_at", [("u0", "pan", MARCH_1_MS)]),
        ("Menge", "2", "--column quantity=Menge", [("u0", "pan", 2)]),
        ("score", "1,5", "--column rating=score", [("u0", "pan", 1), ("u1", "pan", 5)]),
        ("rating", "0,1,0,0,0", "--where rating=1 --column rating=", [("u1", "pan")]),
    ],
)
def test_ambiguous_column_stops_until_flags_settle_it(tmp_path, column_name, values, flags, expected_rows):
    text = make_csv(column_name, values)
    with pytest.raises(Problem, match=f"'{column_name}'.* --(column|where|value) "):
        read_content(tmp_path, text)
    assert read_content(tmp_path, text, flags).frame.rows() == expected_rows


@pytest.mark.parametrize(
    ("column_name", "values"),
    [
        ("State", "OK,CA,TX"),
        ("Marital Status", "single,married"),
        ("email_status", "ok,failed"),
        ("payment_type", "card,cash"),
        ("birth_date", "1990-01-02,1985-03-04"),
        ("phone", "1212555010,1212555011"),
        ("amount", "19.99,5"),
        ("reordered", "0,1"),
        ("add_to_cart_order", "1,2"),
        ("days_since_prior_order", "7,30"),
        ("sales_channel_id", "1,2"),
        ("average_rating", "4.5,3"),
        ("weight", "500,500,500,500,500,500"),
    ],
)
def test_harmless_column_is_ignored_and_reported(tmp_path, column_name, values):
    rows = read_content(tmp_path, make_csv(column_name, values))
    assert rows.frame.shape == (len(values.split(",")), 2)
    assert rows.report.ignored_columns == [column_name]


def test_suggested_flag_ignores_one_status_column_and_no_other(tmp_path):
    text = "user,item,order_status,outcome\nann,pan,paid,failed\nbob,pan,canceled,ok\ncy,pan,paid,ok\n"
    with pytest.raises(Problem) as raised:
        read_content(tmp_path, text)
    flag = str(raised.value).partition("ignore it with ")[2]
    assert read_content(tmp_path, text, flag).frame.rows() == [("ann", "pan"), ("cy", "pan")]


def test_refunded_units_are_subtracted_from_their_line(tmp_path):
    rows = read_content(
        tmp_path, "user,item,qty_ordered,qty_refunded\nann,pan,3,1\nann,lid,2,2\nann,pot,2,\n"
    )
    assert rows.frame.rows() == [("ann", "pan", 2), ("ann", "pot", 2)]


@pytest.mark.parametrize(
    ("users", "flags", "expected_users"),
    [
        ("NULL,7,guest,8.0", "", ["7", "8"]),
        ("\\N,ann,#N/A", "", ["ann"]),
        ("null,ann,NA,None", "", ["null", "ann", "NA", "None"]),
        ("NULL,7", "--value user:NULL=NULL", ["NULL", "7"]),
    ],
)
def test_null_word_is_no_user_among_numbers(tmp_path, users, flags, expected_users):
    text = "user,item\n" + "".join(f"{user},pan\n" for user in users.split(","))
    assert read_content(tmp_path, text, flags).frame["user"].to_list() == expected_users


@pytest.mark.parametrize(
    ("text", "flags", "expected_rows"),
    [
        ("item_id,user,sku\n1,ann,pan\n2,bob,pan\n", "--column item=sku", [("ann", "pan"), ("bob", "pan")]),
        (
            "customer_id,customer_unique_id,sku\nc1,ann,pan\n",
            "--column user=customer_unique_id",
            [("ann", "pan")],
        ),
        ("customer,sku\nguest,pan\nguest,lid\nann,pot\n", "--value user:guest=", [("ann", "pot")]),
    ],
)
def test_doubtful_id_column_stops_and_names_the_flag(tmp_path, text, flags, expected_rows):
    with pytest.raises(Problem, match=flags):
        read_content(tmp_path, text)
    assert read_content(tmp_path, text, flags).frame.rows() == expected_rows


def test_order_number_0_is_no_id_if_several_users_have_it(tmp_path):
    rows = read_content(tmp_path, "order_id,user,item\n0,ann,pan\n0,bob,pan\n1,bob,lid\n")
    assert rows.frame["id"].to_list() == [None, None, "1"]


def test_equal_ratings_are_implicit_feedback_unless_their_column_is_named(tmp_path):
    text = make_csv("rating", "1,1,1,1,1,1")
    assert read_content(tmp_path, text).frame.columns == ["user", "item"]
    assert read_content(tmp_path, text, "--column rating=rating").frame["rating"].to_list() == [1] * 6


def test_wider_rating_scale_needs_a_neutral_rating(tmp_path):
    text = make_csv("Book-Rating", "0,4,10")
    with pytest.raises(Problem, match=r"'Book-Rating' go up to 10.*--neutral-rating 5"):
        read_content(tmp_path, text)
    assert read_content(tmp_path, text, neutral_rating=5).frame["rating"].to_list() == [0, 4, 10]


def test_guest_customer_zero_is_not_one_user(tmp_path):
    text = "order_id,customer_id,sku\n1,0,a\n2,0,b\n3,7,c\n"
    with pytest.raises(Problem, match="--value user:0="):
        read_content(tmp_path, text)
    assert read_content(tmp_path, text, "--value user:0=").frame["user"].to_list() == ["7"]


@pytest.mark.parametrize(
    ("text", "expected_events"),
    [
        ("order_id,user,item\n8,u,a\n8,u,a\n8,u,b\n9,u,a\n", [("8", 2), ("8", None), ("9", None)]),
        ("invoice,user,item,qty\n8,u,a,2\n8,u,a,3\n8,u,a,-1\n", [("8", 5), ("8", -1)]),
        ("id,order_id,user,item,qty\n1,8,u,a,1\n2,8,u,a,1\n2,8,u,a,1\n3,,u,a,1\n", [("8", 2), ("3", 1)]),
        ("event_id,user,item,qty\n8,u,a,1\n8,u,a,1\n", [("8", 1), ("8", 1)]),
        ("order_id,user,item,qty,status\n8,u,a,1,paid\n8,u,a,1,shipped\n", [("8", 1), ("8", 1)]),
        ("order_id,user,item,qty,rating\n8,u,a,1,\n8,u,a,1,5\n", [("8", 1), ("8", 1)]),
    ],
)
def test_equal_lines_of_an_order_add_up_and_resends_do_not(tmp_path, text, expected_events):
    assert read_content(tmp_path, text).frame.select("id", "quantity").rows() == expected_events


def test_repeated_record_is_a_resend_and_its_equal_elements_add_up(tmp_path):
    order = {"id": 8, "customer": {"id": 7}, "lines": [{"id": 1, "sku": "a"}, {"id": 2, "sku": "a"}]}
    assert read_content(tmp_path, [order, order]).frame.rows() == [("7", "a", 2, "8")] * 2


def test_report_counts_rows_by_event_type(tmp_path):
    text = "user,item,type,qty,rating\nu,a,,1,\nu,b,purchase,1,5\nu,a,purchase,-1,\nu,c,view,,\nu,d,view,,\n"
    row_counts = read_content(tmp_path, text).report.row_counts
    assert row_counts == {"purchase": 1, "rated purchase": 1, "return": 1, "view": 2}
