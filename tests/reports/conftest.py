import shutil

import pytest

PATIENCE_MS = 30_000


@pytest.fixture
def page():
    """A tab that has to end with no complaint in its console, and no request to elsewhere."""
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "this test needs Chromium: run scripts/setup test-full"
    with sync_playwright() as playwright:
        # Nothing but the daemon's address can be reached.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=chromium, args=[only_loopback]).new_page()
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        complaints, loaded = [], set()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: loaded.add(request.resource_type))
        yield page
    assert complaints == [] and loaded <= {"document", "fetch"}
