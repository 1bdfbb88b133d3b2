"""The dashboard: its guards over plain HTTP, and its pages in headless Chromium."""

import re
import socket

import modal
import pytest
from playwright.sync_api import expect

from support import sh, unique
from support.dashboard import LOWEST_CONTRAST, address, fetch

# Playwright's blocking interface runs an event loop, which the SDK takes for async code.
pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.AsyncUsageWarning")

MARKUP = "<img src=x id=planted><script>document.title='ran'</script></pre></svg>\"'&amp;"


def test_it_needs_its_own_token_and_that_opens_nothing_else(daemon, sb):
    url = address(daemon)
    token = url.split("/")[-2]
    gateway_token = daemon.variables["SANDLOT_GATEWAY_URL"].split("/")[-1]
    assert daemon.variables["MODAL_TOKEN_SECRET"] not in url
    for path in ("", f"sandboxes/{sb.object_id}", f"apps/{daemon.app().app_id}"):
        status, page = fetch(url + path)
        assert status == 200 and sb.object_id in page
        for wrong in (token[:-1], gateway_token):
            status, page = fetch(url.replace(token, wrong) + path)
            assert status == 401 and sb.object_id not in page and token not in page
    assert fetch(url, "POST")[0] == 405
    assert fetch(f"{daemon.url}/sandbox/status", "POST", Authorization=f"Bearer {token}")[0] == 401
    borrowed = daemon.variables | {"MODAL_TOKEN_SECRET": token}
    assert daemon.host.cli("fault", "clear", env=borrowed, check=False).code == 1


@pytest.mark.parametrize(
    ("name", "status"),
    [("LocalHost", 200), ("[::1]", 200), ("other.test", 403), ("127.0.0.1.other.test", 403)],
)
def test_it_answers_only_to_an_address_or_localhost(daemon, name, status):
    assert fetch(address(daemon), Host=f"{name}:{daemon.port}")[0] == status


@pytest.mark.parametrize("path", ["sandboxes/sb-unknown", "apps/ap-unknown"])
def test_what_is_unknown_is_not_found(daemon, path):
    assert fetch(address(daemon) + path)[0] == 404


def test_the_url_that_the_sdk_prints_shows_that_apps_sandboxes(daemon, sb, capsys):
    app = modal.App(unique())
    with modal.enable_output(), app.run():
        own, app_id = daemon.create(app=app), app.app_id
    printed = "".join(capsys.readouterr().out.split())
    status, page = fetch(re.search(rf"http://[^ ]*?{app_id}", printed)[0])
    assert status == 200 and own.object_id in page and sb.object_id not in page


def test_older_sandboxes_are_on_a_further_page_and_live_ones_on_the_first(host):
    daemon = host.serve()
    live = daemon.create().object_id
    daemon.cli("fault", "load", "-", input='[[rule]]\nterminate = "start_failed"')
    made = [daemon.create() for _ in range(105)]
    for sandbox in made:
        sandbox.wait()
    first = fetch(address(daemon))[1]
    second = fetch(address(daemon) + re.search(r'href="(\?before=.*?)"', first)[1])[1]
    shown = re.findall(r'/sandboxes/(sb-\w+)"', first + second)
    assert shown == [live, *(sandbox.object_id for sandbox in reversed(made))]


@pytest.mark.slow
def test_a_browser_shows_a_sandbox_live_and_then_why_it_ended(host, page):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        port = mock.getsockname()[1]
        daemon = host.serve("--allow-host", port)
        sb = daemon.create(name="hog", memory=(32, 64), cpu=(0.5, 1), block_network=True)
        sh(sb, f"echo hello; nc host.sandlot.internal {port}", check=False)
    page.goto(address(daemon))
    expect(page.locator("#live tbody tr")).to_contain_text("hog")

    with pytest.raises(modal.exception.ConflictError):
        sb.exec("dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1").wait()
    # The page refreshes by itself.
    expect(page.locator("#ended tbody tr")).to_contain_text("memory_limit")
    page.get_by_role("link", name="hog").click()
    expect(page.locator("#cause")).to_contain_text("killed for passing its memory limit")
    expect(page.locator(".verdict")).to_have_text(["exit 1", "denied", "cut off"])
    expect(page.locator("pre").first).to_have_text("hello")
    marks = ["request 32 MiB", "limit 64 MiB", "peak", "request 0.5 cores", "limit 1 core"]
    expect(page.locator(".legend li")).to_contain_text(marks)
    request, limit = (
        page.locator(f"line.{it}").first.bounding_box() for it in ("request", "limit")
    )
    plot = page.locator("svg").first.bounding_box()
    ground = plot["y"] + plot["height"]
    assert (ground - limit["y"]) / (ground - request["y"]) == pytest.approx(2, rel=0.1)

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.slow
def test_markup_in_names_commands_and_output_stays_text(host, page):
    daemon = host.serve()
    with pytest.raises(modal.exception.InvalidError):
        daemon.create(name=MARKUP)
    # So markup can be only in the name of a sandbox's app, and in its tags.
    app = modal.App(MARKUP)
    with app.run():
        sb = daemon.create(app=app, tags={"tag": MARKUP})
        sb.exec("sh", "-c", 'echo "$0"; echo "$0" >&2', MARKUP).wait()
    sb.wait(raise_on_termination=False)

    def shows(selector, text):
        expect(page.locator(selector).first).to_contain_text(text)
        assert page.locator("#planted, main script, img").count() == 0 and page.title() != "ran"

    page.goto(address(daemon))
    shows("tbody", "<img src=x id=planted>")
    page.get_by_role("link", name="<img").click()
    shows("h1", MARKUP)
    page.get_by_role("link", name=sb.object_id).click()
    shows("dl", MARKUP)
    shows("code", "<img src=x id=planted><script>")
    expect(page.locator("pre")).to_have_text([MARKUP, MARKUP])
