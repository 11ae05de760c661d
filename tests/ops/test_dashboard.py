"""The dashboard in headless Chromium, on one trained deployment and on one that starts empty."""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from dashboard_page import (
    PHONE_VIEWPORT,
    assert_accessible,
    find_card,
    open_browser_tab,
    open_dashboard,
    open_view,
    wait_for_poll,
)
from harness import make_kafka_address, make_redis_url, wait_until

pytestmark = pytest.mark.ops

MARKUP = "<script>document.title='run'</script><img src=x>"
API_KEY = "secret-ключ"
DAY_SECONDS = 86_400
JANUARY_1_SECONDS = 1_672_531_200  # of 2023
LONG_HISTORY_LENGTH = 440
MAX_TABS_TO_SLIDER = 12
EXTRA_ITEMS = [
    {"item": MARKUP, "title": f"Teapot {MARKUP}", "tags": ["tea", MARKUP]},
    {"item": "14200", "title": "Pack of 420 straws"},
    {"item": "22423", "title": "Cake stand"},
    {"item": "puzzle", "title": "Puzzle of 42 pieces"},
]
COLOURS = ("red", "blue")
SCENARIOS = {"cheap": {"filter": {"price": {"$lt": 13}}}}
EXPERIMENTS = {"home-page": {"arms": {"incumbent": "external", "ours": "cheap"}}}
EXPERIMENT_USER_COUNT = 300


@pytest.fixture(scope="module")
def browser_tab():
    with open_browser_tab() as page:
        yield page


@pytest.fixture(scope="module")
def deployment(make_deployment):
    """A trained deployment, with MARKUP as an item, a title, a tag, a user and a dead letter."""
    settings = {"train_every": 3600, "shards": 2, "scenarios": SCENARIOS, "experiments": EXPERIMENTS}
    with make_deployment(**settings).start_with_model() as deployment:
        offers = [
            {"item": f"toys-{number}", "price": 10 + number, "attributes": {"colour": COLOURS[number % 2]}}
            for number in range(15)
        ]
        deployment.produce_records("items", [*EXTRA_ITEMS, *offers])
        deployment.produce_records("purchases", [{"user": MARKUP, "item": MARKUP}, MARKUP.encode()])
        deployment.wait_for_zero_lag()
        yield deployment


@pytest.fixture
def page(browser_tab, deployment):
    with open_dashboard(browser_tab, deployment):
        yield browser_tab


def send_purchases(deployment, purchases):
    deployment.produce_records("purchases", purchases)
    return deployment.wait_for_zero_lag()


def train_model(deployment):
    """Request a training, and return the body of /v1/models once it has ended."""
    deployment.fetch_body("/v1/models", {})
    wait_until(lambda: not deployment.fetch_body("/v1/models")["training_asked"])
    return deployment.fetch_body("/v1/models")


@contextmanager
def hold_background_work(deployment):
    """Keep the trainer and the publisher waiting, by setting the flag of a store that is being rebuilt."""
    flag_key = f"{deployment.settings.name}:{{meta}}:rebuilding"
    deployment.redis.set(flag_key, 1)
    try:
        yield
    finally:
        deployment.redis.delete(flag_key)


def look_up(page, query):
    page.get_by_role("searchbox").fill(query)
    page.get_by_role("button", name="Look up").click()


def sign_in(page, api_key):
    page.get_by_label("API key").fill(api_key)
    page.keyboard.press("Enter")


def test_second_enter_on_train_now_trains_again_and_pins_nothing(page, deployment):
    open_view(page, "models")
    train_button = page.get_by_role("button", name="Train now")
    train_button.focus()
    training_count = len(deployment.fetch_body("/v1/models")["trainings"])
    for _ in range(2):
        with hold_background_work(deployment):
            page.keyboard.press("Enter")
            expect(page.get_by_role("button", name="Training…")).to_be_focused()
        expect(train_button).to_be_focused()
    models = deployment.fetch_body("/v1/models")
    assert len(models["trainings"]) == training_count + 2
    assert not models["pinned"]


def test_rollback_asks_first_and_header_shows_pin_and_pending_republish(page, deployment):
    version = train_model(deployment)["kept"][-2]["model"]
    deployment.wait_for_publication()
    open_view(page, "models")
    rollback_button = page.get_by_role("button", name=f"Roll back to model {version}")
    rollback_button.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("No newer model is used until you unpin it")
    assert_accessible(page)
    page.keyboard.press("Enter")
    expect(rollback_button).to_be_focused()
    assert not deployment.fetch_body("/v1/models")["pinned"]

    pin_badge = page.get_by_role("link", name=f"Pinned to model {version}")
    republish_badge = page.get_by_text(re.compile(r"Republishing \d+ lists"))
    with hold_background_work(deployment):
        rollback_button.click()
        page.get_by_role("button", name="Confirm").click()
        expect(pin_badge).to_be_visible()
        expect(republish_badge).to_be_visible()

    page.get_by_role("button", name=f"Unpin model {version}").click()
    page.get_by_role("button", name="Confirm").click()
    expect(pin_badge).to_be_hidden()
    expect(republish_badge).to_be_hidden()


def test_failed_pin_is_explained_and_stays_on_screen(page, deployment):
    version = train_model(deployment)["kept"][0]["model"]
    open_view(page, "models")
    page.get_by_role("button", name=f"Roll back to model {version}").click()
    wait_until(lambda: train_model(deployment)["kept"][0]["model"] > version)
    page.get_by_role("button", name="Confirm").click()
    expected_text = f"Model {version} was not pinned: model {version} is not kept"
    expect(page.get_by_role("alert")).to_contain_text(expected_text)
    wait_for_poll(page, "models")
    assert expected_text in page.get_by_role("alert").inner_text()


def test_rejected_input_is_not_healthy_and_each_cause_keeps_dated_selectable_examples(page, deployment):
    expect(page.locator("#status")).to_have_text("Healthy")
    open_view(page, "lookup")
    flood = [{"user": "no-item"}] * 1200
    deployment.produce_records("purchases", [{"user": "a", "item": "b", "type": "rare"}, *flood], partition=0)
    deployment.produce_records("items", [{"item": "tea-1", "title": "tea number1"}] * 2000)
    expect(page.locator("#problems")).to_contain_text("most of the latest records of purchases were rejected")
    expect(page.locator("#status")).to_have_text("Needs attention")
    assert "were rejected" in deployment.wait_for_zero_lag()["problems"][0]

    open_view(page, "overview")
    card = find_card(page, "Dead letters")
    expect(card).to_contain_text('"type": "rare"')
    expect(card).to_contain_text(MARKUP)
    expect(card).to_contain_text("1,200 records")
    expect(card.locator("time")).to_have_text([re.compile(r"\d{4}, \d\d:\d\d:\d\d")] * 5)

    example = card.get_by_text("no-item").last
    example.scroll_into_view_if_needed()
    example.select_text()
    scroll_offset = page.evaluate("() => scrollY")
    send_purchases(deployment, [{"user": "later"}] * 3)
    expect(card).to_contain_text("1,203 records")
    wait_for_poll(page, "dead-letters")
    assert page.evaluate("() => getSelection().toString()").strip() == '{"user": "no-item"}'
    assert page.evaluate("() => scrollY") == scroll_offset > 0
    page.evaluate("() => getSelection().removeAllRanges()")
    expect(card).to_contain_text('"later"')

    send_purchases(deployment, [{"user": "tea-fan4", "item": "tea-1", "type": "view"}] * 10)
    expect(page.locator("#status")).to_have_text("Healthy")


def test_counts_are_exact_and_unknown_fields_are_named(page, deployment):
    deployment.produce_records("items", [{"item": "tea-1", "availible": False, "features": [1]}])
    deployment.produce_records("tags", [{"item": "tea-1", "tag": "green"}] * 3)
    status = send_purchases(deployment, [{"user": "newcomer", "item": "tea-1"}])
    assert status["purchases"] > 1200
    expected_counts = [f"{status[name]:,}" for name in ("purchases", "users", "items", "tags")]
    expect(page.locator(".count")).to_have_text(expected_counts)
    expect(find_card(page, "Unknown fields")).to_contain_text("items.availible")
    expect(find_card(page, "Dead letters")).to_contain_text("Counted without the invalid field")
    assert 'hybridrec_ignored_fields_total{field="items.availible"} 1.0' in deployment.fetch_body("/metrics")


def test_chart_shows_time_and_value_on_hover_and_by_keyboard(page):
    chart = page.get_by_role("figure", name="Redis memory over time")
    expected_text = re.compile(r"\d\d:\d\d:\d\d.*In use: [\d.]+ MB")
    chart.hover()
    expect(chart).to_contain_text(expected_text)
    page.mouse.move(0, 0)
    expect(chart).not_to_contain_text(expected_text)
    chart.press("End")
    expect(chart).to_contain_text(expected_text)


def test_history_is_complete_dated_and_latest_first(page, deployment):
    purchases = [
        {"user": "regular", "item": f"tea-{day % 15}", "timestamp": JANUARY_1_SECONDS + day * DAY_SECONDS}
        for day in reversed(range(LONG_HISTORY_LENGTH))
    ]
    other_events = [
        {"type": "return", "quantity": 2, "timestamp": "2024-06-01T10:00:00Z"},
        {"rating": 4.5, "timestamp": "2024-06-02T10:00:00Z"},
        {"type": "cart", "timestamp": "2024-06-03T10:00:00Z"},
        {"type": "dismiss", "timestamp": "2024-06-04T10:00:00Z"},
    ]
    send_purchases(deployment, [{"user": "regular", "item": "toys-1"} | event for event in other_events])
    send_purchases(deployment, [*purchases, {"user": "viewer", "item": "toys-2", "type": "view"}])
    open_view(page, "lookup?user=regular")
    card = find_card(page, "History")
    rows = card.locator("ol > li")
    expected_rows = [
        "Dismiss.*4 Jun",
        "Cart.*3 Jun",
        "Purchase rated 4.5.*2 Jun",
        "Return ×2.*1 Jun",
        "15 Mar",
    ]
    expect(rows).to_contain_text([re.compile(f"{pattern} 2024") for pattern in expected_rows])
    expect(card).to_contain_text("Purchase: 441")
    card.get_by_role("button", name="Older").click()
    expect(card).to_contain_text("21–40 of 444")
    card.get_by_role("button", name="Oldest").click()
    expect(card).to_contain_text("441–444 of 444")
    expect(rows.last).to_contain_text("1 Jan 2023")

    look_up(page, "viewer")
    expect(rows).to_have_text([re.compile("toys number2.*View")])


def test_repeating_a_lookup_or_reopening_a_tab_fetches_again(page, deployment):
    open_view(page, "lookup")
    look_up(page, "latecomer")
    expect(find_card(page, "Matches")).to_contain_text("No user or item matches")
    for event_count in (1, 2):
        send_purchases(deployment, [{"user": "latecomer", "item": "tea-2"}])
        page.get_by_role("button", name="Look up").click()
        expect(find_card(page, "History")).to_contain_text(f"of {event_count}")

    for _ in range(2):
        with page.expect_response("**/v1/learned"):
            page.get_by_role("link", name="Insights").click()


def test_item_counts_buyers_since_the_last_training_and_explains_its_tags(page, deployment):
    deployment.produce_records("items", [{"item": "kettle", "price": 19.5, "tags": ["tea", "unheard-of"]}])
    buyers = ["tea-fan0", "tea-fan4", "tea-fan8", "tea-fan12"]
    purchases = [{"user": user, "item": "kettle"} for user in [*buyers, buyers[0], "returner"]]
    others = [{"user": "returner", "type": "return"}, {"user": "tea-fan16", "type": "view"}]
    send_purchases(deployment, [*purchases, *({"item": "kettle"} | event for event in others)])
    open_view(page, "lookup?item=kettle")
    expect(find_card(page, "kettle").locator(".headline")).to_have_text(
        ["6 purchases", "4 buyers", "19.50 price"]
    )
    expect(find_card(page, "Tags")).to_contain_text(re.compile("Relevant.*tea.*Too new to judge.*unheard-of"))


def test_number_matches_only_whole_numbers_and_recommended_titles_are_links(page, deployment):
    send_purchases(deployment, [{"user": "42", "item": "toys-1"}])
    open_view(page, "lookup")
    look_up(page, "42")
    expect(find_card(page, "Matches").get_by_role("link")).to_have_text(["42", "Puzzle of 42 pieces"])
    page.get_by_role("link", name="42", exact=True).click()
    first_link = find_card(page, "Recommended for user 42").get_by_role("link").first
    title = first_link.inner_text()
    first_link.click()
    expect(find_card(page, title)).to_contain_text("buyers")


def test_markup_is_rendered_as_text(page, deployment):
    open_view(page, "lookup")
    look_up(page, "teapot")
    expect(page.get_by_role("heading", name=f"Teapot {MARKUP}")).to_be_visible()
    look_up(page, MARKUP)
    page.get_by_role("link", name=MARKUP, exact=True).first.click()
    expect(find_card(page, "History")).to_contain_text(f"Teapot {MARKUP}")
    assert page.locator("main script, main img").count() == 0
    assert page.title() == f"Look up · {deployment.settings.name}"


def test_phone_shows_slider_and_list_together_within_a_few_tab_presses(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_view(page, "lookup?user=toys-fan2")
    page.reload()
    recommendations = page.locator(".product-list")
    slider = page.get_by_role("slider").first
    expect(recommendations).to_contain_text("Because of")
    expect(slider).to_be_in_viewport(ratio=1)
    expect(recommendations.get_by_role("link").first).to_be_in_viewport(ratio=1)
    for _ in range(MAX_TABS_TO_SLIDER):
        page.keyboard.press("Tab")
        if page.locator("[type=range]:focus").count():
            break
    initial_text = recommendations.inner_text()
    page.keyboard.press("Home")
    expect(recommendations).not_to_have_text(initial_text, use_inner_text=True)
    expect(slider).to_be_focused()

    page.get_by_role("link", name="Preview").click()
    page.get_by_role("textbox", name="User").fill("toys-fan2")
    page.keyboard.press("Enter")
    expect(recommendations.get_by_role("link").first).to_be_in_viewport(ratio=1)


def test_each_measure_is_explained(page, deployment):
    deployment.wait_for_publication()
    top_item = deployment.get_recommended_items("books-fan3")[0]
    send_purchases(deployment, [{"user": "books-fan3", "item": top_item}])
    wait_until(lambda: deployment.read_metric("hits_total"))
    open_view(page, "quality")
    expect(find_card(page, "Live hit rate")).to_contain_text(re.compile(r"How often.*% against"))
    expect(find_card(page, "Variety")).to_contain_text(re.compile("everyone sees the same.*entropy"))
    open_view(page, "models")
    expect(find_card(page, "Accuracy")).to_contain_text("NDCG@10, is 1 if")
    open_view(page, "lookup?user=tea-fan0")
    expect(page.locator(".product-list")).to_contain_text(re.compile("Shares “tea.* with their history"))


def count_enrolled_users(deployment):
    (experiment,) = deployment.fetch_body("/v1/experiments")["experiments"]
    return sum(arm["users"] for arm in experiment["arms"])


def test_preview_applies_scenario_and_filter_and_enrols_nobody(page, deployment):
    enrolled_count = count_enrolled_users(deployment)
    open_view(page, "preview")
    titles = page.locator(".product-list").get_by_role("link")
    page.get_by_role("textbox", name="User").fill("tea-fan0")
    page.get_by_role("combobox", name="Scenario").select_option("cheap")
    page.get_by_role("button", name="Preview").click()
    expect(titles).to_have_count(3)
    assert sorted(titles.all_inner_texts()) == ["toys number0", "toys number1", "toys number2"]
    expect(find_card(page, "Request")).to_contain_text("Tested in home-page")

    page.get_by_label("Surface").select_option("Similar items")
    page.get_by_label("Item", exact=True).fill("toys-0")
    page.get_by_role("textbox", name="User").clear()
    for field, value in (("colour", "red"), ("price", "14")):  # each narrows the scenario's filter
        page.get_by_label("Only where").select_option(field)
        page.get_by_label("Value").fill(value)
        page.get_by_role("button", name="Add condition").click()
        expect(page).to_have_url(re.compile(f"filter=.*{value}"))
    page.reload()
    rows = find_card(page, "Similar items").locator("ol > li")
    expect(rows).to_have_text([re.compile("toys number2.*colour: red.*Price 12.00")])

    for filter_text, expected_error in (("{price", "not valid JSON"), ('{"size": 1}', "attribute 'size'")):
        page.get_by_label("Filter, as JSON").fill(filter_text)
        page.get_by_role("button", name="Preview").click()
        expect(page.get_by_role("alert")).to_contain_text(expected_error)
    for surface in ("buy-again", "bought-together", "trending", "new-arrivals"):
        open_view(page, f"preview?surface={surface}&user=tea-fan0&item=toys-0")
        expect(page.locator("details")).to_contain_text(surface)
    assert count_enrolled_users(deployment) == enrolled_count


def test_experiment_shows_each_arm_with_intervals_and_names_the_winner(page, deployment):
    open_view(page, "experiments")
    card = find_card(page, "home-page")
    expect(card).to_contain_text("Not started")
    purchases = []
    for number in range(EXPERIMENT_USER_COUNT):
        user = f"visitor{number}"
        arm = deployment.fetch_body(f"/v1/users/{user}/recommendations?experiment=home-page")["arm"]
        is_tenth = number % 10 == 0
        if is_tenth != (arm == "ours"):
            purchases.append({"user": user, "item": "toys-1", "price": 11})
    send_purchases(deployment, purchases)

    page.get_by_role("link", name="Experiments").click()
    expect(card).to_contain_text("“ours” does better on conversion")
    (experiment,) = deployment.fetch_body("/v1/experiments")["experiments"]
    for arm in experiment["arms"]:
        revenue = arm["revenue"]
        row = card.get_by_role("row", name=arm["arm"])
        expect(row).to_contain_text(f"{revenue['mean']:.2f} {revenue['low']:.2f} to {revenue['high']:.2f}")
    expect(card.locator(".comparison li").first).to_contain_text(re.compile(r"Better.*\+[\d.]+ points to \+"))


@pytest.mark.parametrize("is_phone", [False, True], ids=["light desktop", "dark phone"])
def test_every_view_is_accessible(page, is_phone):
    if is_phone:
        page.set_viewport_size(PHONE_VIEWPORT)
        page.emulate_media(color_scheme="dark")
    last_texts_by_fragment = {
        "overview": "partition",
        "quality": "published lists",
        "models": "Training curve",
        "insights": "bought together",
        "lookup?q=tea": "Matches",
        "lookup?user=tea-fan0": "Because of",
        "lookup?item=tea-1": "Likely buyers",
        "preview?user=tea-fan0&scenario=cheap": "colour: red",
        "experiments": "How to read this",
    }
    for fragment, last_text in last_texts_by_fragment.items():
        open_view(page, fragment)
        expect(page.locator("main")).to_contain_text(last_text)
        assert_accessible(page)


class TestNewDeployment:
    """In order, on one deployment with keys and its own Redis, whose first training does not end."""

    @pytest.fixture(scope="class")
    @classmethod
    def deployment(cls, make_deployment):
        settings = {"api_key": API_KEY, "read_key": "read-only", "redis": make_redis_url()}
        settings["scenarios"] = {"red": {"filter": {"colour": "red"}}}
        with make_deployment(sweeps=10**6, shards=2, threads=1, **settings) as deployment:
            deployment.redis_process = deployment.start_dedicated_redis()
            deployment.start_worker()
            yield deployment

    def test_wrong_key_in_any_script_is_refused_and_the_form_survives_a_reload(self, page):
        for wrong_key in ("“secret”", "ключ", "read-only"):
            sign_in(page, wrong_key)
            expect(page.get_by_role("alert")).to_contain_text("That key does not open the dashboard")
            page.reload()
        expect(page.get_by_label("API key")).to_be_visible()
        assert_accessible(page)
        sign_in(page, API_KEY)
        page.get_by_role("button", name="Sign out").wait_for()
        page.reload()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()

    def test_empty_store_shows_the_next_step_in_accessible_views(self, page):
        sign_in(page, API_KEY)
        expect(page.locator("#status")).to_have_text("No events yet")
        expected_texts_by_link = {
            "Overview": "hybridrec send purchases",
            "Quality": "No list has been published",
            "Models": "See the next step",
            "Insights": "See the next step",
            "Look up": "Look up a user",
            "Preview": "Enter a user",
            "Experiments": "No experiment yet",
        }
        for link_name, expected_text in expected_texts_by_link.items():
            page.get_by_role("link", name=link_name).click()
            expect(page.get_by_role("heading", level=1)).to_have_text(link_name)
            expect(page.locator("main")).to_contain_text(expected_text)
            assert_accessible(page)

    def test_first_training_outages_and_stopped_worker_are_shown(self, page, deployment):
        sign_in(page, API_KEY)
        status = page.locator("#status")
        workers = find_card(page, "Workers")
        deployment.produce_records("purchases", [b"not json"])
        expect(page.locator("#problems")).to_contain_text("every record so far was rejected")
        deployment.produce_records("purchases", [{"user": n % 7, "item": n % 5} for n in range(30)])
        expect(find_card(page, "Get started").get_by_role("progressbar")).to_be_visible()
        expect(page.get_by_text("Training for")).to_be_visible()
        expect(page.locator("#problems")).to_contain_text("no item has ever had the attribute 'colour'")
        deployment.produce_records("items", [{"item": 1, "attributes": {"colour": "red"}}])
        expect(status).to_have_text("No model yet")
        expect(workers).to_contain_text("1 running")

        deployment.workers[0].stop()
        expect(status).to_have_text("No connection")
        expect(workers).not_to_contain_text("running")
        expect(page.locator(".count")).to_have_text(["–"] * 4)

        deployment.start_worker(kafka=make_kafka_address())
        expect(page.locator("#problems")).to_contain_text("cannot reach Kafka")
        expect(workers).to_contain_text("1 running")
        deployment.redis_process.stop()
        expect(page.locator("#problems")).to_contain_text("cannot reach Redis")
        expect(status).to_have_text("Needs attention")
        expect(workers).not_to_contain_text("running")
        assert_accessible(page)
