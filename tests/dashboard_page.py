"""Opening the dashboard in headless Chromium, and assertions about the page."""

import shutil
from contextlib import contextmanager
from urllib.parse import urljoin

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from harness import TIMEOUT_SECONDS

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
DESKTOP_VIEWPORT = {"width": 1280, "height": 800}
PHONE_VIEWPORT = {"width": 360, "height": 700}

expect.set_options(timeout=1000 * TIMEOUT_SECONDS // 2)


@contextmanager
def open_browser_tab():
    """Yield the page of a headless Chromium that makes no request of its own. Tests share it, to save CPU."""
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium_path, "these tests need chromium on PATH"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser.new_page(locale="en-GB", timezone_id="UTC")


@contextmanager
def open_dashboard(page, deployment):
    """Load the dashboard in `page`, signed out and on a light desktop.

    On exit, assert that it raised no error, kept to its security policy, and requested no other host.
    """
    url = deployment.settings.url
    page_errors = []
    console_texts = []
    request_urls = []
    listeners = {
        "pageerror": lambda error: page_errors.append(error),
        "console": lambda message: console_texts.append(message.text),
        "request": lambda request: request_urls.append(request.url),
    }
    page.set_viewport_size(DESKTOP_VIEWPORT)
    page.emulate_media(color_scheme="light")
    if page.url.startswith(url):
        page.evaluate("() => sessionStorage.clear()")
    else:
        page.goto("about:blank")  # stops the polling of another deployment
    for event_name, listener in listeners.items():
        page.on(event_name, listener)
    page.goto(url)
    yield
    for event_name, listener in listeners.items():
        page.remove_listener(event_name, listener)
    assert not page_errors
    assert not [text for text in console_texts if "Content Security Policy" in text]
    assert not [request_url for request_url in request_urls if not request_url.startswith(url)]


def open_view(page, fragment):
    """Navigate to the URL `fragment`, such as `lookup?user=42`."""
    page.goto(urljoin(page.url, f"#{fragment}"))


def find_card(page, title):
    """Return the locator of the card whose heading is `title`."""
    return page.get_by_role("region", name=title, exact=True)


def wait_for_poll(page, path="overview"):
    """Return once the page has next fetched `path`, under /v1/, and has rendered the response."""
    with page.expect_request_finished(lambda request: request.url.endswith(f"/v1/{path}")):
        pass
    page.evaluate("() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")


def assert_accessible(page):
    """Assert that axe-core finds no violation of any impact, and that the page does not scroll sideways."""
    if not page.evaluate("() => 'axe' in window"):
        page.evaluate(Axe().axe_script)
    violations = page.evaluate("async () => (await axe.run({ resultTypes: ['violations'] })).violations")
    assert not [(entry["id"], [node["html"] for node in entry["nodes"]]) for entry in violations]
    assert page.evaluate("() => document.documentElement.scrollWidth") <= page.viewport_size["width"]
