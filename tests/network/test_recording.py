"""`--record` and `--replay`."""

import http.client
import json
import socket
import ssl
from contextlib import contextmanager
from pathlib import Path

import modal
import pytest

from support import BUSYBOX, sh, unique, usage
from support.mocks import GREETER_PORT, REFUSED, dial, greeting
from support.site import ALPHABET, SITE_ADDRESS, ask, connected, fetch, over_http2, trust_of
from support.web import answer_http2
from support.world import PRIVATE, PUBLIC, join, serving

pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")

SITE = "https://site.test"
MISS = 424


@pytest.fixture
def folder(site_host) -> Path:
    return site_host.folder / "recording"


@pytest.fixture
def running(site_host, world, site, mocks, folder):
    """A daemon that records or replays `folder`. A replay is checked to have let nothing out."""

    @contextmanager
    def running(mode: str, *options: object, **env: str):
        for seen in (site.seen, mocks.asked, mocks.seen):
            seen.clear()
        before, site_host.env = site_host.env, site_host.env | env
        daemon = world.serve(site_host, f"--{mode}", folder, *options)
        site_host.env = before
        yield daemon
        daemon.stop()
        assert mode == "record" or site.seen == mocks.asked == mocks.seen == []

    return running


def everything_in(folder: Path) -> str:
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def gaps(daemon, sb) -> str:
    rules = [attempt["rule"] for attempt in daemon.explain(sb)["connections"]]
    return "\n".join(rule for rule in rules if rule.startswith("not recorded: "))


def test_a_replay_matches_method_url_and_body_and_keeps_the_order(running, folder):
    def conversation(daemon, repeats: int) -> list[str]:
        sb = daemon.create()
        texts = [sh(sb, "wget -qO- 'http://site.test/moved?to=here'").out]
        with connected(sb, SITE) as client:
            texts += [ask(client, "/count", body).text for body in ("a", "bb")]
            return texts + [ask(client, "/count").text for _ in range(repeats)]

    with running("record") as daemon:
        assert conversation(daemon, 2) == ["1 0", "2 1", "3 2", "4 0", "5 0"]
    assert json.loads((folder / "recording.json").read_text())["version"] == 1
    with running("replay") as daemon:
        assert conversation(daemon, 3) == ["1 0", "2 1", "3 2", "4 0", "5 0", "5 0"]
        sb = daemon.create()
        other_body = fetch(sb, f"{SITE}/count", "c")
        assert (
            other_body.status == MISS and f"POST {SITE}/count, with another body" in other_body.text
        )
        assert f"Not recorded\n  POST {SITE}/count" in daemon.cli("explain", sb.object_id).out
        assert greeting(sb, PRIVATE) == REFUSED
        listed = daemon.create(outbound_domain_allowlist=["site.test"])
        assert fetch(listed, f"{SITE}/count").text == "5 0"
        assert greeting(listed, "site.test", 80) == REFUSED


def test_a_miss_is_a_reply_and_a_finding_that_name_the_nearest(running, site_host, folder):
    with running("record") as daemon:
        sh(daemon.create(), "wget -qO- http://site.test/count?page=1 http://site.test/file")
    script = f"""
        import modal
        app = modal.App.lookup("miss", create_if_missing=True)
        command = "wget", "-qO-", "http://site.test/count?page=2"
        sb = modal.Sandbox.create(*command, app=app, image=modal.Image.from_registry("{BUSYBOX}"))
        print(sb.stderr.read())
        sb.wait()
    """
    report = site_host.folder / "report.json"
    ran = site_host.run_python(script, "--replay", folder, "--report", report)
    assert "424 Not Recorded" in ran.out
    (finding,) = json.loads(report.read_text())["findings"]
    assert finding["kind"] == "not_recorded"
    assert finding["message"] == (
        "Not recorded: GET http://site.test/count?page=2: "
        "the nearest recorded is GET http://site.test/count?page=1."
    )


def test_ranges_accept_and_conditions_get_the_right_answer(running):
    def check(client) -> None:
        assert ask(client, "/file?part", Range="bytes=0-2")[:2] == (206, "abc")
        assert ask(client, "/file", If_None_Match='"v1"', Accept_Encoding="gzip")[:2] == (304, "")
        for kind in ("text/html", "application/json"):
            assert ask(client, "/kind", Accept=kind).text == kind

    with running("record") as daemon, connected(daemon.create(), SITE) as client:
        check(client)
    with running("replay") as daemon, connected(daemon.create(), SITE) as client:
        assert ask(client, "/kind", Accept="application/*").text == "application/json"
        check(client)
        assert ask(client, "/file")[:2] == (200, ALPHABET.decode())
        part = ask(client, "/file", Range="bytes=-2")
        assert (*part[:2], part.headers["Content-Range"]) == (206, "yz", "bytes 24-25/26")
        assert ask(client, "/file", Range="bytes=26-").status == 416
        assert ask(client, "/file?part").status == ask(client, "/kind", Accept="a/b").status == MISS


def test_events_stream_while_they_are_recorded(running, site):
    with running("record") as daemon, connected(daemon.create(), SITE) as client:
        client.request("GET", "/events")
        response = client.getresponse()
        first = response.readline()
        site.proceed.set()
        whole = first + response.read()
    with running("replay") as daemon:
        assert fetch(daemon.create(), f"{SITE}/events").text == whole.decode()


def test_a_body_ends_as_the_server_ended_it(running):
    for mode in ("record", "replay"):
        with running(mode) as daemon:
            sb = daemon.create()
            assert fetch(sb, f"{SITE}/unframed").text == ALPHABET.decode()
            with pytest.raises(http.client.IncompleteRead) as cut:
                fetch(sb, f"{SITE}/cut")
            assert cut.value.partial == ALPHABET


def test_credentials_and_secrets_stay_out_and_a_replay_needs_none(running, folder):
    def visit(daemon, run: str):
        modal.Secret.objects.create(name := unique(), {"NAMED": f"named/{run}"})
        sb = daemon.create(secrets=[modal.Secret.from_name(name)])
        inline = modal.Secret.from_dict({"INLINE": f"inline-{run}"})
        moved = f'wget -qO- "http://me:password-{run}@site.test/moved?key=$INLINE"'
        assert sh(sb, moved, secrets=[inline]).out == "1 0"
        with connected(sb, SITE) as client:
            headers = {"Authorization": f"Bearer {run}", "Cookie": run, "X_Api_Key": run}
            reply = ask(client, f"/login?key=named%2F{run}", f'{{"key": "named/{run}"}}', **headers)
            assert reply.text == "in"
            return sb, ask(client, "/mirror", X_Key=f"named/{run}")

    with running("record") as daemon:
        sb, echo = visit(daemon, "hunter2")
        assert "named/hunter2" in echo.text
        assert f"GET {SITE}/mirror: the response holds the value of the secret NAMED" in gaps(
            daemon, sb
        )
    kept = everything_in(folder)
    assert "/login?key=<secret:NAMED>" in kept
    assert "hunter2" not in kept and "issued-cookie" not in kept
    with running("replay") as daemon:
        assert visit(daemon, "dummy")[1].status == MISS


def test_sandboxes_that_differ_in_a_variable_each_get_their_own_answer(running):
    def answer(daemon, task: str, key: str) -> str:
        sb = daemon.create(env={"TASK": task, "API_KEY": key})
        return sh(sb, 'wget -qO- --post-data "$TASK" "http://site.test/count?$API_KEY"').out

    with running("record") as daemon:
        answers = {task: answer(daemon, task, "the-real-key") for task in ("task-001", "task-002")}
    with running("replay") as daemon:
        assert {task: answer(daemon, task, "") for task in reversed(answers)} == answers


def test_a_builds_secrets_are_scrubbed_too(running, folder):
    with running("record") as daemon:
        secrets = [modal.Secret.from_dict({"KEY": "hunter2-hunter2"})]
        step = "wget -qO- http://site.test/count?$KEY"
        modal.Image.from_registry(BUSYBOX).run_commands(step, secrets=secrets).build(daemon.app())
    assert "/count?<secret:KEY>" in everything_in(folder)


def test_http2_is_spoken_to_a_server_that_needs_it(running, site, world):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(site.certificate, site.certificate.with_suffix(".key"))
    tls.set_alpn_protocols(["h2"])

    def answer(connection: socket.socket) -> None:
        with tls.wrap_socket(connection, server_side=True) as secure:
            answer_http2(secure)

    for mode in ("record", "replay"):
        with running(mode) as daemon, serving(world.outside.listen(SITE_ADDRESS, 8443), answer):
            assert list(over_http2(daemon.create(), f"{SITE}:8443/")) == [b"over h2"]


def test_what_cannot_be_recorded_is_reported(running, site, mocks):
    with running("record") as daemon:
        sb = daemon.create()
        with dial(sb, PUBLIC) as silent, silent.makefile() as lines:
            assert lines.readline() == f"{PUBLIC}\n"
            silent.shutdown(socket.SHUT_WR)
            assert lines.read() == "bye\n"
        assert "PING" in sh(sb, f"echo PING | nc allowed.test {GREETER_PORT}").out
        with pytest.raises(ssl.SSLCertVerificationError):
            fetch(sb, f"{SITE}/file", context=ssl.create_default_context(cafile=site.certificate))
        assert fetch(sb, "https://allowed.test/").status == 502
        reported = gaps(daemon, sb)
    assert f"{PUBLIC}:7 is neither HTTP nor HTTPS" in reported
    assert "allowed.test:7 is neither HTTP nor HTTPS" in reported
    assert "a client of site.test broke off the TLS handshake" in reported
    assert "TLS to allowed.test failed: invalid peer certificate" in reported
    with running("replay") as daemon:
        sb = daemon.create()
        assert sh(sb, f"echo PING | nc allowed.test {GREETER_PORT}", check=False).out == ""
        assert "allowed.test:7 is neither" in gaps(daemon, sb)


def test_a_build_is_recorded_even_when_cached_and_replayed_without_its_mirror_or_proxy(
    running, site_host, world
):
    def proxy(client: socket.socket) -> None:
        join(client, world.outside.connect(SITE_ADDRESS, 80))

    def build(daemon, **options) -> str:
        steps = ['RUN wget -qO /got "$PIP_INDEX_URL"', "ADD http://site.test/file /added"]
        image = modal.Image.from_registry(BUSYBOX).dockerfile_commands(steps, **options)
        return sh(daemon.create(image=image), "cat /got /added").out

    world.enter_context(serving(listener := world.host.listen("127.0.0.1"), proxy))
    settings = {
        "PIP_INDEX_URL": "http://me:hunter2@mirror.test/count",
        "http_proxy": f"http://127.0.0.1:{listener.getsockname()[1]}",
    }
    before, site_host.env = site_host.env, site_host.env | settings
    daemon = world.serve(site_host)
    assert build(daemon) == f"1 0{ALPHABET.decode()}"
    daemon.stop()
    site_host.env = before
    with running("record", **settings) as daemon:
        build(daemon)
    with running("replay", PIP_INDEX_URL="http://elsewhere.test/") as daemon:
        assert build(daemon, force_build=True) == f"2 0{ALPHABET.decode()}"
    assert "hunter2" not in everything_in(site_host.folder / "recording")


def test_https_through_a_proxy_is_recorded_by_its_own_url(running, world):
    def proxy(client: socket.socket) -> None:
        assert client.recv(4096).startswith(b"CONNECT site.test:443 ")
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        join(client, world.outside.connect(SITE_ADDRESS, 443))

    with running("record") as daemon, serving(world.outside.listen(PUBLIC, 3128), proxy):
        sb = daemon.create()
        with connected(sb, f"http://{PUBLIC}:3128") as client:
            client.sock.sendall(b"CONNECT site.test:443 HTTP/1.1\r\nHost: site.test:443\r\n\r\n")
            assert client.sock.recv(4096).startswith(b"HTTP/1.1 200")
            client.sock = trust_of(sb).wrap_socket(client.sock, server_hostname="site.test")
            assert ask(client, "/count", Host="site.test").text == "1 0"
    with running("replay") as daemon:
        assert fetch(daemon.create(), f"{SITE}/count").text == "1 0"


def test_runs_add_to_one_folder_at_once(running, folder):
    with running("record") as first, running("record") as second:
        for number, daemon in enumerate([first, second, first]):
            sh(daemon.create(), f"wget -qO- http://site.test/file?{number}")
    assert len(list((folder / "bodies").iterdir())) == 1
    with running("replay") as daemon:
        sh(daemon.create(), "for n in 0 1 2; do wget -qO- http://site.test/file?$n || exit; done")


def test_a_damaged_or_foreign_folder_gets_a_clear_error(running, site_host, folder):
    def complaint(*options: object) -> str:
        ran = site_host.cli("run", *options, "--", "true", check=False)
        assert ran.code == 125
        return ran.err

    assert "is not a recording" in complaint("--replay", folder)
    assert "neither empty nor a recording" in complaint("--record", site_host.folder)
    assert "cannot be used together" in complaint("--record", folder, "--replay", folder)
    with running("record") as daemon:
        sh(daemon.create(), "wget -qO- http://site.test/file")

    (body,), (index,) = (folder / "bodies").iterdir(), (folder / "index").iterdir()
    body.unlink()
    body.symlink_to(site_host.write("outside", ALPHABET))
    with running("replay") as daemon:
        reply = fetch(daemon.create(), "http://site.test/file")
        assert reply.status == MISS and "must be a regular file, and no link" in reply.text
    index.write_text(index.read_text().replace(body.name, "../../outside"))
    assert f"{index}: line 1: a digest must be" in complaint("--replay", folder)
    (folder / "recording.json").write_text('{"version": 2}')
    assert "format version 2" in complaint("--replay", folder)


@pytest.mark.slow
def test_a_gibibyte_streams_to_the_folder_and_back(running):
    for mode in ("record", "replay"):
        with running(mode) as daemon:
            sb = daemon.create()
            before = usage.reset_peak_memory(daemon.pid) * 1024
            assert sh(sb, "wget -qO- http://site.test/large?mib=1024 | wc -c").out == f"{1 << 30}\n"
            assert daemon.peak_memory() - before < 64 << 20
