"""The tests pass, but it would not know if they failed, and it leaves the sandbox running."""

import modal

app = modal.App.lookup("code-runner", create_if_missing=True)
sb = modal.Sandbox.create(app=app, image=modal.Image.debian_slim().pip_install("pytest"))
sb.filesystem.write_text("def test_sum():\n    assert 1 + 1 == 2\n", "/work/test_sum.py")
print(sb.exec("sh", "-c", "pytest -q /work").stdout.read())
