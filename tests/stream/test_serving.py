"""How responses and the output topics change as events arrive."""

import signal
import time
from collections import Counter

import pytest

from harness import get_item_ids, wait_until
from hybridrec.local.process import find_free_port
from synthetic import get_theme, make_catalogue, make_purchases


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A shared deployment. An id that a test adds starts with its theme, so other tests' checks hold."""
    with make_deployment(audience=20, train_every=3600, visitors=False) as deployment:
        yield deployment.start_with_model()


def read_published_lists(deployment):
    """Return the item ids of each user's latest published list."""
    records = deployment.read_latest_records("recommendations")
    return {user: get_item_ids(record) for user, record in records.items() if record}


def find_users_with_item(deployment, item):
    """Return the users whose latest published list contains `item`."""
    return [user for user, items in read_published_lists(deployment).items() if item in items]


def wait_for_cold_start_record(deployment, item):
    return wait_until(lambda: deployment.read_latest_records("cold-start").get(item))


def count_themes(entries, id_field):
    return Counter(get_theme(entry[id_field]) for entry in entries)


def test_first_model_gives_each_user_a_full_list_of_unbought_items(make_deployment):
    with make_deployment(train_every=3600, visitors=False) as deployment:
        deployment.start_with_model()
        for user, items in list(read_published_lists(deployment).items())[:30]:
            assert len(items) == 10
            assert not set(items) & deployment.get_purchases(user).keys()
            assert get_theme(items[0]) == get_theme(user)
        model_record = wait_until(lambda: deployment.read_values("models"))[0]
        assert model_record["model"] == 1
        assert model_record["purchases"] == 1200
        assert model_record["published"] is True


@pytest.mark.list_freshness
def test_purchase_updates_the_list_without_a_new_model(deployment):
    user = "tea-fan0"
    top_item = read_published_lists(deployment)[user][0]
    deployment.produce_records("purchases", [{"user": user, "item": top_item}])
    wait_until(lambda: top_item not in read_published_lists(deployment)[user])
    assert read_published_lists(deployment)[user] == deployment.get_recommended_items(user)
    assert deployment.read_latest_records("recommendations")[user]["model"] == 1


def test_low_rating_excludes_an_item_and_a_view_does_not(deployment):
    user = "toys-fan2"
    viewed_item, disliked_item = deployment.get_recommended_items(user)[:2]
    view = {"user": user, "item": viewed_item, "type": "view"}
    low_rating = {"user": user, "item": disliked_item, "rating": 2}
    deployment.produce_records("purchases", [view, low_rating])
    deployment.wait_for_zero_lag()
    items = deployment.get_recommended_items(user, "top=100")
    assert viewed_item in items
    assert disliked_item not in items


def test_visitor_gets_responses_but_no_published_list_before_a_purchase(deployment):
    visitor = "books-visitor"
    view = {"user": visitor, "item": "books-1", "type": "view"}
    later_purchase = {"user": "tea-sentinel", "item": "tea-1"}
    deployment.produce_records("purchases", [view, later_purchase], partition=0)
    wait_until(lambda: "tea-sentinel" in read_published_lists(deployment))
    assert get_theme(deployment.get_recommended_items(visitor)[0]) == "books"
    assert visitor not in deployment.read_latest_records("recommendations")
    audience = deployment.fetch_body("/v1/items/books-2/audience?top=1000")["users"]
    assert visitor not in [entry["user"] for entry in audience]

    deployment.produce_records("purchases", [{"user": visitor, "item": "books-1"}])
    wait_until(lambda: visitor in read_published_lists(deployment))


def test_cold_item_gets_an_audience_and_enters_lists(deployment):
    deployment.produce_records("items", [{"item": "tools-new", "tags": ["TOOLS", "toolskind1", "unknown"]}])
    record = wait_for_cold_start_record(deployment, "tools-new")
    assert count_themes(record["users"], "user") == {"tools": 20}
    assert count_themes(record["similar"], "item") == {"tools": 10}
    relevance_by_tag = {entry["tag"]: entry["relevance"] for entry in record["tags"]}
    assert relevance_by_tag["tools"] > 0.5
    assert relevance_by_tag["unknown"] == 0.5
    assert "tools-new" in deployment.get_recommended_items("tools-fan1", "top=15")

    deployment.produce_records("purchases", [{"user": "tools-newcomer", "item": "tools-new"}])
    items = wait_until(lambda: read_published_lists(deployment).get("tools-newcomer"))
    assert get_theme(items[0]) == "tools"


@pytest.mark.parametrize(("field", "value"), [("group", "toys maker 0"), ("features", [0, 0, 4, 0])])
def test_group_or_features_alone_give_an_audience(deployment, field, value):
    item = f"toys-by-{field}"
    deployment.produce_records("items", [{"item": item, field: value}])
    assert count_themes(wait_for_cold_start_record(deployment, item)["users"], "user")["toys"] >= 18


@pytest.mark.dead_letters
def test_feature_vector_of_the_wrong_length_becomes_a_dead_letter(deployment):
    deployment.produce_records("items", [{"item": "invalid", "features": [1, 2]}])
    (dead_letter,) = wait_until(lambda: deployment.read_values("dead-letters"))
    assert dead_letter["code"] == "wrong-length"
    assert dead_letter["error"] == "2 features, where the catalogue's items have 4"


@pytest.mark.parametrize(
    ("field", "ineligible_value", "eligible_value"),
    [("available", False, True), ("deleted", True, False), ("expires", "2020-01-01", None)],
)
def test_ineligible_item_leaves_every_response_until_it_is_eligible_again(
    deployment, field, ineligible_value, eligible_value
):
    top_item_counts = Counter(
        item for items in read_published_lists(deployment).values() for item in items[:3]
    )
    item = top_item_counts.most_common(1)[0][0]
    user = find_users_with_item(deployment, item)[0]
    related_item = f"{get_theme(item)}-14"
    deployment.produce_records("items", [{"item": item, field: ineligible_value}])
    deployment.wait_for_zero_lag()
    assert item not in deployment.get_recommended_items(user, "top=100&repeats=true")
    assert item not in deployment.get_recommended_items("unknown", "top=100")
    assert item not in get_item_ids(deployment.fetch_body(f"/v1/items/{related_item}/similar?top=100"))
    assert deployment.fetch_body(f"/v1/items/{item}/audience")["users"] == []
    wait_until(lambda: not find_users_with_item(deployment, item))
    assert len(read_published_lists(deployment)[user]) == 10

    deployment.produce_records("items", [{"item": item, field: eligible_value}])
    deployment.wait_for_zero_lag()
    assert item in deployment.get_recommended_items(user, "top=20")


def test_item_has_an_audience_before_launch_and_a_tombstone_after_expiry(deployment):
    item = "tea-upcoming"

    def is_recommended():
        return item in deployment.get_recommended_items("tea-fan4", "top=100")

    deployment.produce_records("items", [{"item": item, "tags": ["tea"], "launches": time.time() + 3600}])
    assert count_themes(wait_for_cold_start_record(deployment, item)["users"], "user") == {"tea": 20}
    assert not is_recommended()
    now = time.time()
    deployment.produce_records("items", [{"item": item, "launches": now + 1, "expires": now + 4}])
    wait_until(is_recommended)
    wait_until(lambda: deployment.read_latest_records("cold-start")[item] is None)
    assert not is_recommended()


def test_variants_merge_into_their_parent(deployment):
    parent = "toys-shirt"

    def get_recommended_shirts(user):
        deployment.wait_for_zero_lag()
        return [item for item in deployment.get_recommended_items(user, "top=100") if item.startswith(parent)]

    variants = [{"item": f"{parent}-{size}", "parent": parent, "tags": ["toys"]} for size in "SM"]
    deployment.produce_records("items", variants)
    deployment.produce_records("purchases", [{"user": "toys-buyer", "item": f"{parent}-S"}])
    assert get_recommended_shirts("toys-fan6") == [parent]
    assert get_recommended_shirts("toys-buyer") == []
    for size, expected_items in (("S", [parent]), ("M", [])):
        deployment.produce_records("items", [{"item": f"{parent}-{size}", "available": False}])
        assert get_recommended_shirts("toys-fan6") == expected_items


def test_removed_tag_leaves_the_cold_start_record(deployment):
    item = "books-mislabelled"

    def read_tags():
        return [entry["tag"] for entry in wait_for_cold_start_record(deployment, item)["tags"]]

    deployment.produce_records("items", [{"item": item, "tags": ["books"]}])
    deployment.produce_records("tags", [{"item": item, "tag": "tea"}])
    wait_until(lambda: len(read_tags()) == 2)
    deployment.produce_records("tags", [{"item": item, "tag": "tea", "remove": True}])
    wait_until(lambda: read_tags() == ["books"])


def test_backlog_without_a_model_publishes_one_popular_list_for_each_user(make_deployment):
    with make_deployment(roles="ingest,serve") as deployment:
        assert deployment.run_command("check").returncode == 0  # creates the topics
        backlog = [{"user": index % 300, "item": f"hit{index % 300 // 100}"} for index in range(60_000)]
        deployment.produce_records("purchases", backlog)
        deployment.produce_records("purchases", [{"user": 299, "item": "hit2"}, {"user": 0, "item": "rare"}])
        deployment.start_worker()
        deployment.wait_for_zero_lag()
        wait_until(lambda: len(deployment.read_latest_records("recommendations")) == 300)
        assert len(deployment.read_records("recommendations")) == 300
        record = deployment.read_latest_records("recommendations")["150"]
        assert record["source"] == "popular"
        assert record["model"] == 0
        assert get_item_ids(record) == ["hit2", "hit0", "rare"]


def test_complete_feed_republishes_nothing_if_unchanged_and_hides_missing_items(make_deployment, tmp_path):
    def send_complete_feed(rows):
        path = tmp_path / "items.csv"
        path.write_text("sku,title\n" + "".join(f"{row['item']},{row['title']}\n" for row in rows))
        result = deployment.run_command("send", "items", path, "--complete")
        deployment.wait_for_zero_lag()
        return result

    def read_catalogue_sequence_numbers():
        return {key: state.get(b"catalogue_changed") for key, state in deployment.read_shard_states().items()}

    catalogue = make_catalogue()
    with make_deployment(train_every=3600) as deployment:
        deployment.start_with_model()
        initial_sequence_numbers = read_catalogue_sequence_numbers()
        initial_list_count = len(deployment.read_records("recommendations"))
        assert send_complete_feed(catalogue).returncode == 0
        result = send_complete_feed(catalogue[:30])
        assert result.returncode == 1
        assert "would hide 30 of 60" in result.stderr
        assert read_catalogue_sequence_numbers() == initial_sequence_numbers
        assert len(deployment.read_records("recommendations")) == initial_list_count

        send_complete_feed(catalogue[1:])
        wait_until(lambda: not find_users_with_item(deployment, "tea-0"))
        send_complete_feed(catalogue)
        assert "tea-0" in deployment.get_recommended_items("unknown", "top=60")


@pytest.mark.erasure
def test_forget_erases_a_user_everywhere_and_resent_events_do_not_restore_them(make_deployment):
    def is_latest_model_without_user():
        model_record = deployment.read_values("models")[-1]
        return model_record["users"] == 199 and model_record["purchases"] == 1194

    with make_deployment(train_every=1, audience=60) as deployment:
        deployment.start_with_model()
        deployment.produce_records("items", [{"item": "tea-new", "tags": ["tea"]}])
        audience = wait_for_cold_start_record(deployment, "tea-new")["users"]
        # An id of the maximum length is not a substring of another.
        user = next(entry["user"] for entry in audience if len(entry["user"]) == len("tea-fan100"))
        deployment.produce_records("purchases", [{"user": user, "type": "forget"}])
        wait_until(lambda: deployment.read_latest_records("recommendations")[user] is None)
        wait_until(lambda: user not in str(deployment.read_latest_records("cold-start")))
        wait_until(is_latest_model_without_user)
        deployment.produce_records("purchases", [row for row in make_purchases() if row["user"] == user])
        assert deployment.wait_for_zero_lag()["users"] == 199
        assert deployment.get_purchases(user) is None

        deployment.redis.config_set("rdbcompression", "no")
        keys = deployment.redis.keys(f"{deployment.settings.name}:*")
        dumps = {key: deployment.redis.dump(key) or b"" for key in keys}
        # Another user's id shows that ids are visible in dumps.
        assert any(b"tea-fan0" in dump for key, dump in dumps.items() if b"history" not in key)
        assert not [key for key, dump in dumps.items() if user.encode() in key + dump]


@pytest.mark.fencing
@pytest.mark.faults
def test_paused_publisher_is_replaced_and_cannot_publish_a_stale_list(make_deployment):
    def buy_top_items():
        top_items = {user: items[0] for user, items in read_published_lists(deployment).items()}
        events = [{"user": user, "item": item} for user, item in top_items.items()]
        deployment.produce_records("purchases", events)
        return top_items

    def are_lists_current(bought_items):
        return all(
            bought_items[user] not in items for user, items in read_published_lists(deployment).items()
        )

    def count_publishers():
        return len({state.get(b"publisher") for state in deployment.read_shard_states().values()} - {None})

    with make_deployment(train_every=3600) as deployment:
        paused_worker = deployment.start_worker(roles=("serve",), http_port=find_free_port())
        deployment.start_with_model()
        paused_worker.child.send_signal(signal.SIGSTOP)
        bought_during_pause = buy_top_items()
        wait_until(lambda: are_lists_current(bought_during_pause))

        paused_worker.child.send_signal(signal.SIGCONT)
        wait_until(lambda: count_publishers() == 2)
        assert are_lists_current(bought_during_pause)
        bought_after_pause = buy_top_items()
        wait_until(lambda: are_lists_current(bought_after_pause))
