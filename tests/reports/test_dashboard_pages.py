"""The dashboard as someone with a large eval uses it, in headless Chromium."""

import os
import pty
import re
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import modal
import pytest
from playwright.sync_api import expect

from support import BUSYBOX, hog, sh, sleeper, unique, wait_until
from support.dashboard import LOWEST_CONTRAST, address, fetch
from support.thin import ThinGateway

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::modal.exception.AsyncUsageWarning"),
]


def ended(daemon, script: str = "true", **options):
    sb = daemon.create(**options)
    sh(sb, script, check=False)
    sb.terminate(wait=True)
    return sb


def open_sandbox(page, daemon, sb) -> None:
    page.goto(f"{address(daemon)}sandboxes/{sb.object_id}")


def names(page, section: str = "#ended"):
    return page.locator(f"{section} .name > a:first-child")


def test_problems_stand_out_and_can_be_searched_filtered_and_counted(host, page):
    daemon, long = host.serve(), "swe-bench-verified__scikit-learn__scikit-learn-1"
    old = daemon.create(name="old")
    ended(daemon, "exit 3", name=f"{long}0297", tags={"suite": "a&b"})
    with closing(ThinGateway(daemon)) as client:
        for _ in range(101):
            client.terminate(client.create())
    ended(daemon, "pytest_100%", name=f"{long}0298")
    ended(daemon, "nc host.sandlot.internal 9; true", name="denied", block_network=True)
    daemon.cli("kill", "old", "--reason", "preempted")
    old.wait(raise_on_termination=False)

    page.goto(address(daemon))
    expect(names(page, "#earlier")).to_have_text(["old", f"{long}0297"])
    rows = page.locator("#ended tbody tr")
    expect(rows.nth(0).locator(".badge.bad")).to_have_text("1 denied connection")
    expect(rows.nth(1).locator(".badge.bad")).to_have_text("1 failed command")
    expect(rows.nth(2).locator(".bad")).to_have_count(0)
    counts = [
        "All 105",
        "Running 0",
        "Failed 3",
        "Any problem 4",
        "user_terminated 104",
        "preempted 1",
    ]
    expect(page.locator(".choice")).to_have_text(counts)

    page.get_by_role("link", name="Failed 3").click()
    expect(names(page)).to_have_text([f"{long}0298", f"{long}0297", "old"])
    page.keyboard.press("/")
    page.keyboard.type("TEST_100%\n")
    expect(names(page)).to_have_text([f"{long}0298"])
    assert page.url.endswith("?q=TEST_100%25&state=failures")
    for query, found in {"q=a%26b": 1, f"q={daemon.app().name}": 4, "state=preempted": 1}.items():
        page.goto(f"{address(daemon)}?{query}")
        expect(names(page)).to_have_count(found)
    page.goto(address(daemon))
    expect(page.locator(".tag")).to_have_text("suite=a&b")
    page.get_by_role("link", name=f"{long}0297").click()
    page.get_by_role("link", name="suite=a&b").click()
    expect(names(page)).to_have_text([f"{long}0297"])


def test_a_hundred_running_sandboxes_do_not_hide_those_that_have_ended(host):
    daemon = host.serve()
    first = ended(daemon)
    with closing(ThinGateway(daemon)) as client:
        running = [client.create() for _ in range(101)]
    shown = fetch(address(daemon))[1]
    assert first.object_id in shown and running[1] in shown and running[0] not in shown
    assert "?state=running&amp;before=" in shown


def test_output_follows_live_and_a_refresh_disturbs_nothing(daemon, page):
    sb = daemon.create()
    printer = sb.exec("sh", "-c", "seq 200; cat")

    def say(line: str) -> None:
        printer.stdin.write(line + "\n")
        printer.stdin.drain()
        expect(box).to_contain_text(line)

    open_sandbox(page, daemon, sb)
    box, gap = page.locator("pre"), "box => box.scrollHeight - box.scrollTop - box.clientHeight"
    say("first")
    assert box.evaluate(gap) < 4
    box.focus()
    box.evaluate("""box => {
        box.scrollTop = 40;
        getSelection().setBaseAndExtent(box.firstChild, 0, box.firstChild, 3);
    }""")
    sh(sb, "true")
    say("second")
    expect(page.locator("#process-2 .verdict")).to_have_text("exit 0")
    expect(box).to_be_focused()
    assert box.evaluate("box => [box.scrollTop, getSelection().toString()]") == [40, "1\n2"]

    page.goto(f"{address(daemon)}apps/{daemon.app().app_id}")
    page.get_by_role("searchbox").fill("half typed")
    later = daemon.create()
    expect(names(page, "#live")).to_have_text([later.object_id, sb.object_id])
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("half typed")


def test_all_output_can_be_read_in_colour_however_many_commands_follow(daemon, page):
    sb = daemon.create()
    bar = r"printf '10%%\r55%%\r100%%\n\033[1;31mFAILED\033[0m \033[38;5;46mok\033[m\n'"
    sh(sb, f"seq 5000\n{bar}\nexit 1", check=False)
    sh(sb, "seq 300000")
    for _ in range(55):
        sb.exec("echo").wait()
    sb.terminate(wait=True)

    open_sandbox(page, daemon, sb)
    first = page.locator("#process-1")
    lines = first.locator("pre").text_content().splitlines()
    assert lines == [*map(str, range(1, 5001)), "100%", "FAILED ok"]
    expect(page.locator("#cause")).to_contain_text(f"sandlot shell {sb.object_id}")
    expect(first.locator("pre .red.bold")).to_have_text("FAILED")
    assert first.locator("code").inner_text().count("\n") == 2
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5

    page.locator("#process-2").get_by_role("link", name="all 1.9 MiB").click()
    assert page.locator("pre").text_content().startswith("1\n2\n")
    whole = page.get_by_role("link", name="as plain text").get_attribute("href")
    assert fetch(daemon.url + whole)[1].split() == [*map(str, range(1, 300_001))]
    page.get_by_role("link", name="The next part").click()
    assert page.locator("pre").text_content().endswith("\n300000\n")


def test_a_command_that_timed_out_shows_its_prompt_and_what_it_waited_for(daemon, page):
    sb = daemon.create()
    sb.exec("sh", "-c", "echo 'Continue? [y/N]'; read answer", timeout=1).wait()
    wait_until(lambda: daemon.explain(sb)["execs"][0]["timed_out"])
    open_sandbox(page, daemon, sb)
    expect(page.locator("#process-1 pre")).to_have_text("Continue? [y/N]")
    expect(page.locator("#process-1 .tree")).to_contain_text("waits for stdin")


def test_a_pipe_that_a_background_child_holds_is_named_beside_the_exit_code(daemon, page):
    sb = daemon.create()
    sb.exec("sh", "-c", "sleep 600 & echo up").wait()
    open_sandbox(page, daemon, sb)
    command = page.locator("#process-1")
    expect(command.locator(".verdict")).to_have_text("exit 0")
    expect(command.locator(".note")).to_contain_text("kept its output open")
    expect(command.locator(".tree")).to_contain_text("sleep 600")
    expect(page.locator("#cause")).to_contain_text("it holds the pipe, so read() does not return")


def test_the_downtime_of_a_killed_daemon_is_no_part_of_a_duration(host, page):
    daemon, began = host.serve(), time.time()
    sb = daemon.create()
    sh(sb, "true")
    # A search saves the record first.
    assert sb.object_id in fetch(address(daemon) + "?q=true")[1]
    daemon.kill()
    longest = time.time() - began

    # All that the daemon left is dated an hour back, as if it had been down for that long.
    def earlier(time_of_day: re.Match) -> str:
        value = float(time_of_day[0])
        return repr(value - 3600) if abs(value - began) < 86400 else time_of_day[0]

    with closing(sqlite3.connect(host.home / "state.db")) as db, db:
        db.create_function("earlier", 1, lambda it: re.sub(r"\b\d{10}\.\d+", earlier, str(it)))
        db.execute("UPDATE records SET created_at = created_at - 3600, body = earlier(body)")
        db.execute("UPDATE record_execs SET body = earlier(body)")
        for table in ("record_samples", "daemons_seen"):
            db.execute(f"UPDATE {table} SET at = at - 3600")

    page.goto(address(host.serve()))
    listed = page.locator("#ended [data-label=for]").inner_text()
    names(page).click()
    expect(page.locator("#cause")).to_contain_text("its daemon died")
    expect(page.locator("#cause")).not_to_contain_text("sandlot shell")
    expect(page.locator("dt:text-is('Duration') + dd")).to_have_text(listed)
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
    parts = re.findall(r"([\d.]+)([a-z]+)", listed)
    # The page rounds to a second at most.
    assert 0 < sum(float(count) * units[unit] for count, unit in parts) <= longest + 0.5


def test_an_ordinary_terminate_is_not_red_and_a_dead_sidecar_is(daemon, page):
    sb = daemon.create("sleep", "172800")
    image = modal.Image.from_registry(BUSYBOX).build(daemon.app())
    sidecars = sb._experimental_sidecars
    sidecars.create("sh", "-c", "echo no config >&2; exit 4", name="db", image=image).wait()
    sb.terminate(wait=True)
    open_sandbox(page, daemon, sb)
    expect(page.locator("#process-main.plain .verdict")).to_have_text("stopped")
    expect(page.locator("li.bad")).to_contain_text(["[db]"])
    expect(page.locator("li.bad .verdict")).to_have_text("exit 4")
    expect(page.locator("li.bad pre")).to_have_text("no config")


def test_the_plots_have_scales_and_a_memory_kill_reaches_the_limit_and_has_a_culprit(daemon, page):
    sb = daemon.create(memory=(32, 64))
    for _ in range(2):
        sleeper(sb)
    sb.exec(*hog(200).split())
    sb.wait(raise_on_termination=False)
    open_sandbox(page, daemon, sb)
    expect(page.locator(".scale").nth(0).locator("span")).to_have_text(["96 MiB", "48 MiB", "0"])
    expect(page.locator(".scale").nth(1)).to_contain_text("core")
    curve, limit = (page.locator(it).first.bounding_box() for it in ("polyline", "line.limit"))
    assert curve["y"] == pytest.approx(limit["y"], abs=4)
    expect(page.locator("li.bad")).to_have_count(1)
    expect(page.locator("#process-3.bad")).to_contain_text("the one that ran out of memory")


def test_a_function_and_the_sandbox_that_it_made_link_to_each_other(python_daemon, page):
    app = modal.App(unique())

    @app.function(serialized=True, name="grade")
    def grade(app_name, image):
        app = modal.App.lookup(app_name)
        modal.Sandbox.create(
            "true", app=app, image=modal.Image.from_registry(image), name="made"
        ).wait()
        raise ValueError("wrong answer")

    with app.run():
        with pytest.raises(ValueError):
            grade.remote(python_daemon.app().name, BUSYBOX)
        page.goto(f"{address(python_daemon)}apps/{app.app_id}")
    expect(page.locator("tbody .badge.bad")).to_have_text("1 raised exception")
    page.get_by_role("link", name="function grade").click()
    page.locator("#children").get_by_role("link", name="made", exact=True).click()
    expect(page.locator("#facts").get_by_role("link", name="function grade")).to_be_visible()


def test_nothing_scrolls_sideways_on_a_phone(daemon, page):
    app = modal.App.lookup(unique("w" * 50), create_if_missing=True)
    sb = ended(daemon, f"echo {'x' * 300}; exit 1", app=app, name="n" * 64, tags={"t": "v" * 99})
    page.set_viewport_size({"width": 390, "height": 800})
    for path in (f"apps/{app.app_id}", "", f"sandboxes/{sb.object_id}"):
        page.goto(address(daemon) + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        expect(page.locator(".badge").first).to_be_in_viewport(ratio=1)


def test_each_error_page_says_what_to_do(daemon, sb):
    root = address(daemon)
    for url, status, advice in [
        (daemon.url + "/", 401, "sandlot dashboard"),
        (daemon.url + "/dashboard/old/apps/ap-1", 401, "sandlot dashboard"),
        (root + "?before=abc", 400, "Start again from the list"),
        (root + "?q=1&q=2", 400, "Start again from the list"),
        (root + "nothing/here", 404, "Go to the list"),
        (root + "sandboxes/sb-unknown", 404, "Search the list"),
        (root + f"sandboxes/{sb.object_id}/output?of=9&stream=stdout", 404, "Follow a link"),
    ]:
        answer, text = fetch(url)
        assert answer == status and text.startswith("<!DOCTYPE html>") and advice in text


def test_with_no_daemon_the_command_serves_a_run_whose_app_is_forgotten(host, page):
    script = f"""
        import modal
        app = modal.App("nightly")
        with modal.enable_output(), app.run():
            image = modal.Image.from_registry("{BUSYBOX}")
            modal.Sandbox.create("echo", "kept", app=app, image=image, name="only").wait()
            open("app", "w").write(app.app_id)
    """
    assert "`sandlot dashboard`" in host.run_python(script).err
    with closing(sqlite3.connect(host.home / "state.db")) as db, db:
        db.execute("DELETE FROM objects")
    assert "on a terminal" in host.cli("dashboard", check=False).err

    ours, theirs = pty.openpty()
    with subprocess.Popen(host.command("dashboard"), env=host.env, stdout=theirs) as server:
        try:
            url = os.read(ours, 200).decode().strip()
            page.goto(f"{url}apps/{(host.folder / 'app').read_text()}")
            expect(page.locator("h1")).to_have_text("nightly")
            page.get_by_role("link", name="only").click()
            expect(page.locator("pre")).to_have_text("kept")
            assert fetch(url[:-2] + "/")[0] == 401
        finally:
            server.send_signal(signal.SIGINT)
            for end in (ours, theirs):
                os.close(end)
    assert server.returncode == 0
