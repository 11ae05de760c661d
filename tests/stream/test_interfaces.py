"""A sequence of events gives the same histories and catalogue through every interface."""

import asyncio
import json
import uuid

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from hybridrec import Client
from hybridrec.cli import main
from hybridrec.files.formats import ReadOptions
from hybridrec.files.loading import load_files
from hybridrec.store.connection import open_store
from hybridrec.store.histories import read_histories
from hybridrec.store.replica import CatalogueReplica
from hybridrec.store.state import read_store_state

KINDS = ("items", "tags", "purchases")
USERS = ("ada", "bo")
ITEMS = ("cup", "jug", "pot")
ID_FIELDS = ("user", "item", "parent")
START_SECONDS = 1_700_000_000
SOURCE_FIELDS = {
    "purchases": ("user", "item", "timestamp", "quantity", "rating", "type", "id"),
    "tags": ("item", "tag", "user", "id", "remove"),
    "items": ("item", "title", "parent", "categories", "features", "available", "expires"),
}
EVENT_LISTS = {
    "purchases": st.lists(
        st.fixed_dictionaries(
            {"user": st.sampled_from(USERS), "item": st.sampled_from(ITEMS)},
            optional={
                "type": st.sampled_from(["purchase", "purchase", "view", "cart", "return", "forget"]),
                "quantity": st.sampled_from([1, 2, -1, 0, "3", "many"]),
                "rating": st.sampled_from([0, 1, 4, 5]),
                "id": st.integers(1, 2),
            },
        ),
        min_size=1,
        max_size=25,
    ),
    "tags": st.lists(
        st.fixed_dictionaries(
            {"item": st.sampled_from(ITEMS), "tag": st.sampled_from(["red", "tea"])},
            optional={"user": st.sampled_from(USERS), "id": st.integers(1, 2), "remove": st.booleans()},
        ),
        min_size=1,
        max_size=6,
    ),
    "items": st.lists(
        st.fixed_dictionaries(
            {"item": st.sampled_from(ITEMS), "title": st.sampled_from(["Blue", "Tall"])},
            optional={
                "parent": st.sampled_from(ITEMS),
                "categories": st.sampled_from([["home"], ["home", "tea"], ["x" * 300]]),
                "features": st.sampled_from([[1, 2], [3, 4], "prose"]),
                "available": st.booleans(),
                "expires": st.sampled_from(["9999-12-31", "2020-01-01 10:00:00 UTC", "soon"]),
            },
        ),
        min_size=1,
        max_size=6,
    ),
}


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A deployment with a source topic of nested records for each kind of event."""
    sources = [
        {
            "topic": f"{kind}-{uuid.uuid4().hex}",
            "kind": kind,
            "fields": {name: f"row.{name}" for name in names},
        }
        for kind, names in SOURCE_FIELDS.items()
    ]
    with make_deployment(roles="ingest", sources=sources, partitions=1) as deployment:
        for source in sources:
            deployment.create_topic(source["topic"])
        deployment.start_worker()
        deployment.client = deployment.enter_context(Client(deployment.settings))
        yield deployment


def add_prefix(events, prefix):
    """Return `events` with `prefix` on their ids, so that one store holds the result of every interface."""
    return [event | {name: prefix + event[name] for name in ID_FIELDS if name in event} for event in events]


def write_file(deployment, kind, events):
    path = deployment.directory / f"{kind}.jsonl"
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def send_events(deployment, interface, kind, events):
    match interface:
        case "kafka":
            deployment.produce_records(kind, events)
        case "source":
            topic = deployment.settings.get_input_topics(kind)[1]
            deployment.produce_records(topic, [{"row": event} for event in events])
        case "http":
            deployment.fetch_body(f"/v1/events/{kind}", events)
        case "client":
            deployment.client.send(kind, events)
        case "send":
            result = CliRunner().invoke(
                main,
                ["send", kind, str(write_file(deployment, kind, events))],
                env=deployment.settings.environment,
            )
            assert result.exit_code == 0, result.output


def describe_result(prefix, catalogue, item_ids, histories_by_user):
    """Return the weighted histories and the products under `prefix`, without it."""
    histories = {}
    for user, history in histories_by_user.items():
        items = [item_ids[row].removeprefix(prefix) for row in history.items]
        columns = (
            history.times.tolist(),
            history.weights.round(3).tolist(),
            history.exclusion_flags.tolist(),
        )
        if items:
            histories[user.removeprefix(prefix)] = sorted(zip(items, *columns, strict=True))
    ineligible_ids = catalogue.find_ineligible(1000 * START_SECONDS)
    products = {
        item.id.removeprefix(prefix): (
            {tag: votes for tag, votes in item.tags.items() if votes},
            item.title,
            item.categories,
            item.features,
            item.id in ineligible_ids,
        )
        for item in catalogue.products.values()
        if item.id.startswith(prefix) and item.title
    }
    return histories, products


async def read_stored_results(deployment_settings, prefixes):
    async with open_store(deployment_settings) as store:
        replica = CatalogueReplica(store)
        await replica.sync_catalogue(await read_store_state(store))
        item_ids = list(replica.catalogue.products)
        decoder = replica.create_portable_decoder(item_ids)
        results = {}
        for interface, prefix in prefixes.items():
            users = [prefix + user for user in USERS]
            packed_histories = zip(users, await read_histories(store, users), strict=True)
            histories = {user: decoder.decode_histories([packed]) for user, packed in packed_histories}
            results[interface] = describe_result(prefix, replica.catalogue, item_ids, histories)
        return results


def load_offline_result(deployment, events_by_kind):
    paths = [write_file(deployment, kind, events_by_kind[kind]) for kind in ("purchases", "tags", "items")]
    files = load_files(deployment.settings, *paths, ReadOptions())
    dataset = files.dataset
    histories = {user: dataset.histories[index : index + 1] for index, user in enumerate(dataset.users)}
    return describe_result("", files.catalogue, [item.id for item in dataset.items], histories)


@pytest.mark.interface_equivalence
@settings(max_examples=20, phases=[Phase.explicit, Phase.generate], suppress_health_check=list(HealthCheck))
@given(st.fixed_dictionaries(EVENT_LISTS))
@example(
    {
        "purchases": [
            {"user": "ada", "item": "cup", "id": 1} | fields for fields in ({}, {"rating": 1}, {"rating": 5})
        ],
        "tags": [{"item": "cup", "tag": "red"}],
        "items": [{"item": "cup", "title": "Blue", "features": features} for features in ([1, 2], "prose")],
    }
)
def test_every_interface_gives_the_same_histories_and_catalogue(deployment, events_by_kind):
    purchases = [
        event | {"timestamp": START_SECONDS + index}
        for index, event in enumerate(events_by_kind["purchases"])
    ]
    events_by_kind = events_by_kind | {"purchases": purchases}
    prefixes = {
        interface: f"{uuid.uuid4().hex}-" for interface in ("http", "client", "send", "kafka", "source")
    }

    dead_letter_count = deployment.wait_for_zero_lag()["dead_letters"]
    for interface, prefix in prefixes.items():
        if interface == "kafka":  # hybridrec's own producers are done
            assert deployment.wait_for_zero_lag()["dead_letters"] == dead_letter_count
        for kind in KINDS:
            send_events(deployment, interface, kind, add_prefix(events_by_kind[kind], prefix))
    deployment.wait_for_zero_lag()

    expected = load_offline_result(deployment, events_by_kind)
    assert asyncio.run(read_stored_results(deployment.settings, prefixes)) == dict.fromkeys(
        prefixes, expected
    )
