"""What `make demo` shows. The scenes are plain Modal code, with nothing of sandlot in them.

python examples/demo.py sandlot run [OPTION...]
"""

import http.server
import subprocess
import sys
import textwrap
import threading

import modal

TESTS = """
def test_sum():
    assert sum([1, 2, 3]) == 6

def test_sorted():
    assert sorted("bca") == "abc"
"""


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(text: str) -> None:
    print(textwrap.indent(text.rstrip(), "   "), flush=True)


def show_ending(sb: modal.Sandbox) -> None:
    status = sb.status()
    show(f"exit code {sb.poll()}, reason {status.termination_reason_name}")


def run_pytest() -> None:
    heading("Run pytest in a sandbox with 256 MiB and no network")
    app = modal.App.lookup("code-runner", create_if_missing=True)
    image = modal.Image.debian_slim().pip_install("pytest")
    sb = modal.Sandbox.create(
        app=app, image=image, workdir="/work", timeout=60, memory=(128, 256), block_network=True
    )
    sb.filesystem.write_text(TESTS, "/work/test_example.py")
    process = sb.exec("pytest", "-q", "--tb=line")
    show(process.stdout.read())
    show(f"pytest exited with {process.wait()}")
    sb.terminate()


def need_an_app() -> modal.App:
    heading("A sandbox needs an app, as on Modal")
    try:
        modal.Sandbox.create("echo", "hello")
    except modal.exception.InvalidError as error:
        show(f"without app=: InvalidError: {str(error).splitlines()[0]}")
    app = modal.App.lookup("demo", create_if_missing=True)
    sb = modal.Sandbox.create("echo", "hello", app=app)
    show(f"with App.lookup: {sb.stdout.read()}")
    return app


def block_the_network(app: modal.App, port: str) -> None:
    heading("Fetch from a server that this demo runs on the host")
    url = f"http://host.sandlot.internal:{port}"
    fetch = f"import urllib.request; print(urllib.request.urlopen({url!r}).read().decode())"
    for blocked in (False, True):
        sb = modal.Sandbox.create("python", "-c", fetch, app=app, block_network=blocked)
        output = sb.stdout.read() + sb.stderr.read()
        show(f"block_network={blocked}: {output.splitlines()[-1]}")


def run_out_of_time(app: modal.App) -> None:
    heading("Sleep for an hour, with a lifetime of 10 s")
    sb = modal.Sandbox.create("sleep", "3600", app=app, timeout=10)
    try:
        sb.wait()
    except modal.exception.SandboxTimeoutError:
        show("wait() raised SandboxTimeoutError")
    show_ending(sb)


def run_out_of_memory(app: modal.App) -> None:
    heading("Fill 512 MiB, with a limit of 256 MiB")
    sb = modal.Sandbox.create("python", "-c", "b'x' * (512 << 20)", app=app, memory=(128, 256))
    sb.wait()
    show_ending(sb)


class Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(b"hello from the host")


def launch(sandlot_run: list[str]) -> int:
    """Start the demo's server, then this file again under sandlot, with that port opened."""
    with http.server.HTTPServer(("127.0.0.1", 0), Greeter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = str(server.server_port)
        scenes = [sys.executable, __file__, "--scenes", port]
        return subprocess.call([*sandlot_run, "--allow-host", port, "--", *scenes])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--scenes", port]:
            run_pytest()
            app = need_an_app()
            block_the_network(app, port)
            run_out_of_time(app)
            run_out_of_memory(app)
        case [_, "run", *_]:
            sys.exit(launch(sys.argv[1:]))
        case _:
            sys.exit(__doc__)
