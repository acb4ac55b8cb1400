import shutil

import pytest

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def tab():
    """One tab, since a new one is slow. Playwright's event loop ends with this module."""
    if not (program := shutil.which("chromium")):
        yield None
        return
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=100_000)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        page.set_default_timeout(15_000)
        page.mishaps = mishaps = []
        page.on("pageerror", lambda error: mishaps.append(error.stack))
        page.on("console", lambda message: mishaps.append(message.text))
        page.on("dialog", lambda dialog: (mishaps.append(dialog.message), dialog.dismiss()))

        def asked(request):
            if not (request.is_navigation_request() or request.url.startswith(page.may_ask)):
                mishaps.append(request.url)

        page.on("request", asked)
        yield page


@pytest.fixture
def page(tab, require):
    """The tab, which fails a test for any error, alert, broken policy or request of its own."""
    require(tab, "chromium")
    tab.mishaps.clear()
    tab.may_ask = "data:"
    tab.set_viewport_size({"width": 1200, "height": 800})
    yield tab
    assert not tab.mishaps
