"""It works, but in an app of its own choosing and with the default lifetime."""

import modal

app = modal.App.lookup("my-app", create_if_missing=True)
modal.Sandbox.create("python", "--version", app=app).wait()
