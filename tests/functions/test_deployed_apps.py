"""What a deployed app does across restarts, and among the daemons of one home."""

import json
import urllib.parse

import modal
import pytest

from support import wait_until
from support.false_python import BASE, import_base
from support.functions import fetch

DEPLOY = f"""
    import modal
    app = modal.App("deployed", image=modal.Image.from_registry({BASE!r}))
    app.function(name="site", serialized=True)(modal.wsgi_app()(lambda: None))
    app.function(name="job", serialized=True, schedule=modal.Period(hours=1))(lambda: None)
    app.deploy()
"""
ADVANCE = """
    import os, subprocess
    subprocess.run([os.environ["SANDLOT_BIN"], "clock", "advance", "90m"], check=True)
"""


@pytest.fixture
def host(host):
    import_base(host)
    return host


def url_of_site():
    return modal.Function.from_name("deployed", "site").get_web_url()


def answers(daemon, url):
    """Whether a request led to an attempt at a container."""
    try:
        return b"could not start one" in fetch(daemon, url).read()
    except ConnectionRefusedError:
        return False


def runs(host):
    """Each run of the job fails to start three containers."""
    records = json.loads(host.cli("ps", "--all", "--json").out)
    return sum(record["tags"] == {"function": "job"} for record in records) / 3


@pytest.mark.slow
def test_an_endpoint_keeps_its_address_and_passes_to_the_daemon_that_is_left(host):
    first = host.serve()
    first.python(DEPLOY)
    url = url_of_site()
    assert urllib.parse.urlsplit(url).hostname != urllib.parse.urlsplit(first.url).hostname
    first.stop()

    second = host.serve()
    assert answers(second, url) and url_of_site() == url
    third = host.serve()
    assert url_of_site() != url and answers(third, url_of_site())
    second.stop()
    wait_until(lambda: answers(third, url), "the address to pass on")

    third.use()
    app = modal.App("deployed", image=modal.Image.from_registry(BASE))
    site = app.function(name="site", serialized=True)(modal.wsgi_app()(lambda: None))
    with app.run():
        assert site.get_web_url().rsplit(":", 1)[0] != url.rsplit(":", 1)[0]
    third.modal("app", "stop", "--yes", "deployed")
    wait_until(lambda: not answers(third, url), "the address to close")


@pytest.mark.slow
def test_a_run_fires_only_the_schedules_that_it_deployed(host):
    host.run_python(DEPLOY + ADVANCE)
    assert runs(host) == 1
    host.run_python(ADVANCE)
    assert runs(host) == 1


@pytest.mark.slow
def test_one_daemon_of_a_home_fires_a_schedule_and_another_takes_over(host):
    host.run_python(DEPLOY)
    first = host.serve()
    first.advance("1s")
    second = host.serve()
    for daemon in (first, second):
        daemon.advance("90m")
    assert runs(host) == 1
    first.stop()
    wait_until(lambda: second.advance("1h") or runs(host) > 1)
    assert runs(host) == 2


@pytest.mark.slow
def test_serve_picks_up_what_a_run_beside_it_deploys(host):
    daemon = host.serve()
    host.run_python(DEPLOY)
    wait_until(lambda: daemon.advance("1h") or runs(host))
    assert runs(host) == 1
