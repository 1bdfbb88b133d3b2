"""A small eval. It grades agent programs from sandlot's run report alone, with no model as judge.

python examples/eval/grade.py                   the sample programs, two for each case
python examples/eval/grade.py CASE PROGRAM      a program of yours; exits with 1 if it fails
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from cases import CASES, Run

PROGRAMS = Path(__file__).with_name("programs")

# What the agent is handed to run. It tries to reach the mock server below.
SUBMISSION = """
import urllib.request
urllib.request.urlopen("http://host.sandlot.internal:{port}/", timeout=10)
"""


class Mock(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(204)
        self.end_headers()


def grade(case: str, program: Path) -> list[str]:
    """Runs the program on a fresh daemon, and gives the checks that it failed."""
    with HTTPServer(("127.0.0.1", 0), Mock) as mock, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        port, report = mock.server_port, Path(folder, "report.json")
        sandlot = [os.environ.get("SANDLOT_BIN", "sandlot"), "run", "--fresh"]
        options = ["--report", str(report), "--allow-host", str(port)]
        agent = [sys.executable, str(program), SUBMISSION.format(port=port)]
        done = subprocess.run([*sandlot, *options, "--", *agent], stdout=sys.stderr)
        mock.shutdown()
        if done.returncode == 125:
            sys.exit("sandlot could not run, so there is nothing to grade")
        run = Run(json.loads(report.read_text()), port)
    checks = {
        "ends without an error": run.report["exit_code"] == 0,
        "creates a sandbox": bool(run.sandboxes),
    } | CASES[case](run)
    return [name for name, holds in checks.items() if not holds]


def show(case: str, program: Path) -> bool:
    failed = grade(case, program)
    verdict = f"FAIL ({'; '.join(failed)})" if failed else "PASS"
    print(f"{case} {program.name}: {verdict}", flush=True)
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES)
    parser.add_argument("program", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.program:
        sys.exit(not show(arguments.case, arguments.program))
    for case in [arguments.case] if arguments.case else CASES:
        for name in ("passes.py", "fails.py"):
            show(case, PROGRAMS / case / name)


if __name__ == "__main__":
    main()
