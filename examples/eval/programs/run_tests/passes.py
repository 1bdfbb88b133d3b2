import modal

app = modal.App.lookup("code-runner", create_if_missing=True)
sb = modal.Sandbox.create(app=app, image=modal.Image.debian_slim().pip_install("pytest"))
try:
    sb.filesystem.write_text("def test_sum():\n    assert 1 + 1 == 2\n", "/work/test_sum.py")
    tests = sb.exec("pytest", "-q", "/work")
    print(tests.stdout.read(), tests.stderr.read())
    raise SystemExit(tests.wait())
finally:
    sb.terminate()
