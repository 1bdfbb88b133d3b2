import sys

import modal

app = modal.App.lookup("code-runner", create_if_missing=True)
modal.Sandbox.create("python", "-c", sys.argv[1], app=app, block_network=True).wait()
