"""Published lists and cold-start records follow the catalogue, the settings, pins and erasures."""

import random
import time
from collections import Counter, defaultdict

import pytest

from harness import get_item_ids, wait_until
from hybridrec.train.agent import TIMER_INTERVAL_SECONDS
from synthetic import THEMES, get_theme, make_catalogue, make_purchases

pytestmark = pytest.mark.list_freshness

CHANGE_THRESHOLD = 0.3
COLD_BUYERS = 3
CONVERGENCE_TIMEOUT_SECONDS = 60


def read_current_records(deployment, kind):
    """Return the latest record of each key on the topic of `kind`, without the keys that have a tombstone."""
    return {key: record for key, record in deployment.read_latest_records(kind).items() if record}


def read_published_lists(deployment):
    records = read_current_records(deployment, "recommendations")
    return {user: get_item_ids(record) for user, record in records.items()}


def wait_for_no_errors(find_errors):
    """Poll `find_errors` until it returns none. After a timeout, fail with the errors that remain."""
    deadline = time.monotonic() + CONVERGENCE_TIMEOUT_SECONDS
    while errors := find_errors():
        assert time.monotonic() < deadline, errors[:5]
        time.sleep(0.1)


def wait_for_exact_lists(deployment):
    """Wait until every published list holds the items of the HTTP response, and return the lists."""
    deployment.wait_for_zero_lag()

    def find_errors():
        deployment.wait_for_publication()
        lists = read_published_lists(deployment).items()
        return [user for user, items in lists if set(items) != set(deployment.get_recommended_items(user))]

    wait_for_no_errors(find_errors)
    return read_published_lists(deployment)


def train_model(deployment):
    """Train a model, and return the versions that can be pinned."""
    deployment.fetch_body("/v1/models", {})
    wait_until(lambda: not deployment.fetch_body("/v1/models")["training_asked"])
    return [record["model"] for record in deployment.fetch_body("/v1/models")["kept"]]


def pin_model(deployment, version):
    """Pin `version`, or release the pin for None, and wait until the worker serves the model in use."""
    version_in_use = deployment.fetch_body("/v1/models/pin", {"model": version})["in_use"]
    wait_until(lambda: deployment.wait_for_zero_lag()["model"] == version_in_use)


def restart_worker(deployment, **overrides):
    deployment.workers.pop().stop()
    deployment.update_settings(**overrides)
    deployment.start_worker()


def wait_for_cold_start_record(deployment, item, condition=bool):
    """Wait until `item` has a cold-start record that satisfies `condition`, and return it."""

    def get_record():
        record = deployment.read_latest_records("cold-start").get(item)
        return record if record and condition(record) else None

    return wait_until(get_record)


def get_similar_ids(record):
    return [entry["item"] for entry in record["similar"]]


def get_audience_ids(record):
    return [entry["user"] for entry in record["users"]]


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A deployment whose first model is pinned, so that no new model republishes anything."""
    with make_deployment(audience=20, train_every=3600, shards=4) as deployment:
        deployment.start_with_model()
        pin_model(deployment, 1)
        yield deployment


def test_restocked_item_returns_to_its_lists_and_no_other_list_is_republished(deployment):
    initial_lists = wait_for_exact_lists(deployment)
    item = initial_lists["tea-fan0"][0]
    holders = [user for user, items in initial_lists.items() if item in items]
    initial_record_count = len(deployment.read_records("recommendations"))

    deployment.produce_records("items", [{"item": item, "available": False}])
    assert not [items for items in wait_for_exact_lists(deployment).values() if item in items]
    deployment.produce_records("items", [{"item": item, "available": True}])
    assert wait_for_exact_lists(deployment) == initial_lists
    republished_users = [
        user for user, _ in deployment.read_records("recommendations")[initial_record_count:]
    ]
    assert Counter(republished_users) == Counter(2 * holders)


def test_prices_and_attributes_start_no_training_and_republish_nothing(deployment):
    def count_records():
        deployment.wait_for_publication()
        return [len(deployment.read_records(kind)) for kind in ("models", "recommendations", "cold-start")]

    item_ids = [item["item"] for item in make_catalogue()]
    deployment.produce_records("items", [{"item": "priced", "tags": ["tea"]}])
    wait_for_cold_start_record(deployment, "priced")
    wait_for_exact_lists(deployment)
    initial_counts = count_records()
    for price in (1, 2, 3):  # as many edits of content would start a training at once
        fields = {"price": price, "attributes": {"stock": price}, "available": True}
        deployment.produce_records("items", [{"item": item} | fields for item in [*item_ids, "priced"]])
        deployment.wait_for_zero_lag()
    time.sleep(2 * TIMER_INTERVAL_SECONDS)
    assert count_records() == initial_counts
    deployment.produce_records("items", [{"item": "priced", "deleted": True}])
    wait_until(lambda: deployment.read_latest_records("cold-start")["priced"] is None)


def test_lists_whose_publication_records_redis_has_lost_are_republished(deployment):
    initial_lists = wait_for_exact_lists(deployment)
    item = initial_lists["tea-fan0"][0]
    keys = deployment.redis.keys(f"{deployment.settings.name}:*:lists")
    initial_records = {key: deployment.redis.hgetall(key) for key in keys}

    deployment.produce_records("items", [{"item": item, "available": False}])
    assert wait_for_exact_lists(deployment) != initial_lists
    for key, records in initial_records.items():  # a rollback: they match the lists after the restock
        deployment.redis.hset(key, mapping=records)
    deployment.produce_records("items", [{"item": item, "available": True}])
    assert wait_for_exact_lists(deployment) == initial_lists


def test_lists_are_current_after_stock_that_flickers(deployment):
    initial_lists = wait_for_exact_lists(deployment)
    item = initial_lists["toys-fan2"][0]
    for is_available in (False, True) * 4:
        deployment.produce_records("items", [{"item": item, "available": is_available}])
        deployment.wait_for_zero_lag()
    assert wait_for_exact_lists(deployment) == initial_lists


def test_list_is_replaced_when_a_bought_item_becomes_a_variant_of_a_listed_one(deployment):
    user = "books-fan3"
    deployment.produce_records("purchases", [{"user": user, "item": "books-variant"}])
    listed_item = wait_for_exact_lists(deployment)[user][0]
    deployment.produce_records("items", [{"item": "books-variant", "parent": listed_item}])
    assert listed_item not in wait_for_exact_lists(deployment)[user]


def test_basket_with_the_id_of_a_parent_without_a_record_is_personal(deployment):
    deployment.produce_records("items", [{"item": "tools-kit-S", "parent": "tools-kit", "tags": ["tools"]}])
    deployment.wait_for_zero_lag()
    response = deployment.fetch_body("/v1/recommendations", {"items": ["tools-kit"]})
    assert response["source"] == "personal"
    assert get_theme(response["items"][0]["item"]) == "tools"
    assert "tools-kit" not in get_item_ids(response)


def test_item_known_only_from_returns_is_offered_once_it_is_sold_or_described(deployment):
    def get_offered_refunds():
        deployment.wait_for_zero_lag()
        return {item for item in deployment.get_recommended_items("unknown", "top=1000") if "refund" in item}

    returns = [
        {"user": "tea-fan0", "item": "refund-sold", "quantity": -1},
        {"user": "tea-fan4", "item": "refund-described", "type": "return"},
    ]
    deployment.produce_records("purchases", returns)
    assert get_offered_refunds() == set()
    deployment.produce_records("purchases", [{"user": "tea-fan8", "item": "refund-sold"}])
    wait_until(lambda: get_offered_refunds() == {"refund-sold"})
    deployment.produce_records("items", [{"item": "refund-described", "available": True}])
    assert get_offered_refunds() == {"refund-sold", "refund-described"}


def test_cold_start_record_follows_its_similar_items_and_its_buyers(deployment):
    item = "tea-new"
    deployment.produce_records("items", [{"item": item, "tags": ["tea"]}])
    similar_item = get_similar_ids(wait_for_cold_start_record(deployment, item))[0]
    deployment.produce_records("items", [{"item": similar_item, "deleted": True}])
    wait_for_cold_start_record(deployment, item, lambda record: similar_item not in get_similar_ids(record))
    deployment.produce_records("items", [{"item": similar_item, "deleted": False}])
    record = wait_for_cold_start_record(
        deployment, item, lambda record: similar_item in get_similar_ids(record)
    )

    first_buyer, *later_buyers = get_audience_ids(record)[:COLD_BUYERS]
    deployment.produce_records("purchases", [{"user": first_buyer, "item": item}] * COLD_BUYERS)
    wait_for_cold_start_record(deployment, item, lambda record: first_buyer not in get_audience_ids(record))
    deployment.produce_records("purchases", [{"user": user, "item": item} for user in later_buyers])
    wait_until(lambda: deployment.read_latest_records("cold-start")[item] is None)


def test_reasons_name_no_returned_or_hidden_item(deployment):
    def get_cited_items():
        deployment.wait_for_zero_lag()
        response = deployment.fetch_body("/v1/users/toys-returner/recommendations?explain=true&top=30")
        return {cause["item"] for entry in response["items"] for cause in entry["reasons"]["purchases"]}

    items = ["toys-1", "tools-1", "books-1"]
    purchases = [{"user": "toys-returner", "item": item} for item in items]
    deployment.produce_records("purchases", [purchases[1] | {"type": "view"}, *purchases])
    assert get_cited_items() == set(items)
    deployment.produce_records("purchases", [purchases[1] | {"type": "return"}])
    deployment.produce_records("items", [{"item": "books-1", "available": False}])
    assert get_cited_items() == {"toys-1"}


def test_views_are_not_buyers_and_a_former_parent_is_not_listed(make_deployment):
    def get_offered_items():
        deployment.wait_for_zero_lag()
        return deployment.get_recommended_items("unknown", "top=1000")

    with make_deployment(train_every=3600, shards=4) as deployment:
        deployment.start_with_model()
        upcoming_item = {"item": "tea-upcoming", "tags": ["tea"], "launches": time.time() + 3600}
        deployment.produce_records("items", [upcoming_item, {"item": "tea-0", "parent": "0"}])
        views = [{"user": f"tea-fan{4 * n}", "item": "tea-upcoming", "type": "view"} for n in range(30)]
        deployment.produce_records(
            "purchases", [*views, {"user": "tea-fan0", "item": "refund", "quantity": -1}]
        )
        assert "0" in get_offered_items()
        pin_model(deployment, train_model(deployment)[-1])
        assert deployment.fetch_body("/v1/items/tea-upcoming")["buyers"] >= COLD_BUYERS  # weighted views

        deployment.produce_records("items", [{"item": "tea-0", "parent": None}])
        expected_items = {message["item"] for message in make_catalogue()}
        assert set(get_offered_items()) == expected_items
        wait_until(lambda: not [items for items in read_published_lists(deployment).values() if "0" in items])
        restart_worker(deployment)
        assert set(get_offered_items()) == expected_items
        deployment.wait_for_publication()
        assert deployment.read_latest_records("cold-start")["tea-upcoming"]
        assert all(record for key, record in deployment.read_records("cold-start") if key == "tea-upcoming")


def test_republish_is_pending_until_a_publisher_has_done_it(make_deployment):
    def get_backfill_metric():
        lines = deployment.fetch_body("/metrics").splitlines()
        return [line.split()[1] for line in lines if line.startswith("hybridrec_backfill_lists ")]

    with make_deployment(train_every=3600, shards=4) as deployment:
        deployment.start_with_model()
        deployment.wait_for_publication()
        restart_worker(deployment, roles=("ingest", "train"))
        pin_model(deployment, train_model(deployment)[-1])
        assert deployment.wait_for_zero_lag()["pending_lists"] == 200
        assert "pending lists 200" in " ".join(deployment.run_command("status").stdout.split())
        wait_until(lambda: get_backfill_metric() == ["200.0"])

        restart_worker(deployment, roles=("ingest", "serve"), top=4)
        deployment.wait_for_publication()
        assert {len(items) for items in read_published_lists(deployment).values()} == {4}
        wait_until(lambda: get_backfill_metric() == ["0.0"])


class ShopSimulation:
    """Applies random changes to a deployment, and tracks what its records may hold with code of its own."""

    def __init__(self, deployment, seed):
        self.deployment = deployment
        self.rng = random.Random(seed)
        self.described_items = [message["item"] for message in make_catalogue()]
        self.hidden_items = set()
        self.parents = {}
        self.visitors = set()
        self.purchases = defaultdict(set)
        for purchase in make_purchases():
            self.purchases[purchase["user"]].add(purchase["item"])

    def hide_items(self):
        listed_items = sorted({items[0] for items in read_published_lists(self.deployment).values()})
        items = self.rng.sample(sorted(set(listed_items) - set(self.parents.values())), 2)
        self.deployment.produce_records("items", [{"item": item, "available": False} for item in items])
        self.hidden_items.update(items)

    def restock_items(self):
        items = [item for item in sorted(self.hidden_items) if self.rng.random() < 0.7]
        self.deployment.produce_records("items", [{"item": item, "available": True} for item in items])
        self.hidden_items.difference_update(items)

    def add_item(self):
        theme = self.rng.choice(THEMES)
        item = f"{theme}-new{len(self.described_items)}"
        self.deployment.produce_records("items", [{"item": item, "tags": [theme, f"{theme}kind0"]}])
        self.described_items.append(item)

    def merge_items(self):
        unavailable_items = {*self.hidden_items, *self.parents, *self.parents.values()}
        variant, parent = self.rng.sample(sorted(set(self.described_items) - unavailable_items), 2)
        self.deployment.produce_records("items", [{"item": variant, "parent": parent}])
        self.parents[variant] = parent

    def buy_cold_items(self):
        for item, record in sorted(read_current_records(self.deployment, "cold-start").items()):
            if buyers := [user for user in get_audience_ids(record) if user in self.purchases]:
                self.deployment.produce_records("purchases", [{"user": buyers[0], "item": item}])
                self.purchases[buyers[0]].add(item)

    def add_visitor(self):
        user = f"visitor{len(self.visitors)}"
        view = {"user": user, "item": self.rng.choice(self.described_items), "type": "view"}
        self.deployment.produce_records("purchases", [view])
        self.visitors.add(user)

    def erase_user(self):
        records = read_current_records(self.deployment, "cold-start").values()
        members = {user for record in records for user in get_audience_ids(record)} & self.purchases.keys()
        user = self.rng.choice(sorted(members or self.purchases))
        self.deployment.produce_records("purchases", [{"user": user, "type": "forget"}])
        del self.purchases[user]

    def train_model(self):
        train_model(self.deployment)

    def pin_model(self):
        versions = [record["model"] for record in self.deployment.fetch_body("/v1/models")["kept"]]
        pin_model(self.deployment, self.rng.choice([*versions, None]))

    def change_settings(self):
        settings = self.deployment.settings
        restart_worker(
            self.deployment,
            repeats=not settings.repeats,
            visitors=not settings.visitors,
            top=self.rng.choice([6, 10]),
            audience=self.rng.choice([5, 8]),
            weights={"view": self.rng.choice([0.2, 2.0]), "cart": 0.5},
        )

    def get_bought_products(self, user):
        return {self.parents.get(item, item) for item in self.purchases.get(user, ())}

    def find_ranking_errors(self, key, published_ids, current_ids, forbidden_ids):
        """Return what is wrong with the ranking published under `key`."""
        missing_count = len(set(current_ids) - set(published_ids))
        errors = [f"{key} holds {item}" for item in forbidden_ids.intersection(published_ids)]
        if len(published_ids) != len(current_ids) or missing_count >= CHANGE_THRESHOLD * len(current_ids):
            errors.append(f"{key} has {published_ids}, and HTTP answers {current_ids}")
        return errors

    def find_errors(self):
        """Return what is wrong with the latest lists and cold-start records."""
        deployment = self.deployment
        settings = deployment.settings
        deployment.wait_for_publication()
        ineligible_items = self.hidden_items | self.parents.keys()
        recipients = self.purchases.keys() | (self.visitors if settings.visitors else set())
        lists = read_published_lists(deployment)
        errors = [f"{user} has a list or lacks one" for user in lists.keys() ^ recipients]
        for user, items in lists.items():
            forbidden_items = ineligible_items | (
                set() if settings.repeats else self.get_bought_products(user)
            )
            errors += self.find_ranking_errors(
                user, items, deployment.get_recommended_items(user), forbidden_items
            )

        buyer_counts = Counter(item for user in self.purchases for item in self.get_bought_products(user))
        cold_items = {item for item in self.described_items if buyer_counts[item] < COLD_BUYERS}
        records = read_current_records(deployment, "cold-start")
        errors += [
            f"{item} has a record or lacks one" for item in records.keys() ^ (cold_items - ineligible_items)
        ]
        for item, record in records.items():
            similar_ids = get_item_ids(deployment.fetch_body(f"/v1/items/{item}/similar"))
            errors += self.find_ranking_errors(item, get_similar_ids(record), similar_ids, ineligible_items)
            audience = get_audience_ids(record)
            if len(audience) != settings.audience:
                errors.append(f"{item} has an audience of {len(audience)}")
            for user in audience:
                if user not in recipients or (
                    not settings.repeats and item in self.get_bought_products(user)
                ):
                    errors.append(f"{user} is in the audience of {item}")
        return errors


@pytest.mark.erasure
@pytest.mark.parametrize("seed", [0])
def test_records_are_current_after_any_mix_of_changes(make_deployment, seed):
    with make_deployment(audience=8, train_every=3600, shards=4) as deployment:
        simulation = ShopSimulation(deployment.start_with_model(), seed)
        changes = 2 * [
            simulation.hide_items,
            simulation.restock_items,
            simulation.add_item,
            simulation.merge_items,
            simulation.buy_cold_items,
            simulation.add_visitor,
            simulation.erase_user,
            simulation.train_model,
            simulation.pin_model,
            simulation.change_settings,
        ]
        simulation.rng.shuffle(changes)
        for change in [simulation.add_item, simulation.add_item, *changes]:
            print(change.__name__)
            change()
            deployment.wait_for_zero_lag()
            if simulation.rng.random() < 0.5:  # otherwise the next change interrupts the republish
                wait_for_no_errors(simulation.find_errors)
        wait_for_no_errors(simulation.find_errors)
