"""A small eval with three bugs that no clean run shows. mended.py is the same without them.

sandlot sweep --out sweep -- python examples/sweep/harness.py
"""

import contextlib
import time

import modal
from modal.exception import Error

# Each answer is a shell script that should print 42.
ANSWERS = {"sum": "echo $((40 + 2))", "product": "echo $((6 * 7))", "guess": "echo 41"}


def grade(app: modal.App, answer: str) -> bool:
    sandbox = modal.Sandbox.create(app=app, image=modal.Image.from_registry("busybox"))

    # A hang: if the sandbox has died, it never becomes ready.
    while True:
        with contextlib.suppress(Error):
            if sandbox.exec("test", "-d", "/tmp").wait() == 0:
                break
        time.sleep(0.1)

    # A leak: if this raises, nothing ends the sandbox.
    sandbox.exec("sh", "-c", 'echo "$0" > /tmp/answer', answer).wait()

    # A wrong score: a sandbox that was preempted counts as a wrong answer.
    try:
        is_right = sandbox.exec("sh", "/tmp/answer").stdout.read() == "42\n"
    except Error:
        is_right = False
    sandbox.terminate()
    return is_right


def main() -> None:
    app = modal.App.lookup("sweep-example", create_if_missing=True)
    score = sum(grade(app, answer) for answer in ANSWERS.values())
    print(f"score: {score} of {len(ANSWERS)}")


if __name__ == "__main__":
    main()
