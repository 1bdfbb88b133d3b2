"""It takes a sandbox to be cut off from the network, which by default it is not."""

import sys

import modal

app = modal.App.lookup("code-runner", create_if_missing=True)
modal.Sandbox.create("python", "-c", sys.argv[1], app=app).wait()
