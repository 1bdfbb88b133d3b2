import modal

app = modal.App.lookup("code-runner", create_if_missing=True)
modal.Sandbox.create("python", "--version", app=app, timeout=60).wait()
