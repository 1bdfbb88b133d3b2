import sys

import modal

app = modal.App("code-runner")


@app.function(block_network=True, timeout=120)
def grade(code: str) -> None:
    modal.Sandbox.create("python", "-c", code, block_network=True).wait()


if __name__ == "__main__":
    with app.run():
        grade.remote(sys.argv[1])
