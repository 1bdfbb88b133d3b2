"""harness.py without its bugs: every fault leads to the same score, and to no sandbox left.

sandlot sweep --out sweep -- python examples/sweep/mended.py
"""

import modal
from modal.exception import Error

# Each answer is a shell script that should print 42.
ANSWERS = {"sum": "echo $((40 + 2))", "product": "echo $((6 * 7))", "guess": "echo 41"}
TRIES = 3


class SandboxEndedError(Exception):
    """The sandbox ended under a command, so that command's result says nothing of the answer."""


def run(sandbox: modal.Sandbox, *command: str) -> str:
    process = sandbox.exec(*command)
    output = process.stdout.read()
    if process.wait() != 0 and sandbox.poll() is not None:
        raise SandboxEndedError(sandbox.object_id)
    return output


def grade_once(app: modal.App, answer: str) -> bool:
    sandbox = modal.Sandbox.create(app=app, image=modal.Image.from_registry("busybox"))
    try:
        run(sandbox, "test", "-d", "/tmp")
        run(sandbox, "sh", "-c", 'echo "$0" > /tmp/answer', answer)
        return run(sandbox, "sh", "/tmp/answer") == "42\n"
    finally:
        sandbox.terminate()


def grade(app: modal.App, answer: str) -> bool:
    for _ in range(TRIES - 1):
        try:
            return grade_once(app, answer)
        except (Error, SandboxEndedError):
            continue
    return grade_once(app, answer)


def main() -> None:
    app = modal.App.lookup("sweep-example", create_if_missing=True)
    score = sum(grade(app, answer) for answer in ANSWERS.values())
    print(f"score: {score} of {len(ANSWERS)}")


if __name__ == "__main__":
    main()
