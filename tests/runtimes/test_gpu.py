"""`--gpu`, with a CDI spec of our own whose devices are /dev/zero and /dev/full."""

import json
import subprocess

import pytest

from support import Host, covers, sdk, sh, wait_until

LIBRARIES = "/usr/lib/made-up"
DRIVER = f"{LIBRARIES}/libmadeup.so.1.2"


def lend(host: Host, *names: str) -> list[str]:
    """The options of a daemon that lends these of the spec's devices."""
    source = host.write("driver.c", "int answer(void) { return 42; }\n")
    library = host.folder / "driver.so"
    compiler = ["gcc", "-shared", "-nostdlib", "-Wl,-soname,libmadeup.so.1"]
    subprocess.run([*compiler, "-o", library, source], check=True)
    hook = host.write("hook", f"#!/bin/sh\ntouch {host.folder}/hook-ran\n")
    hook.chmod(0o755)
    spec = f"""
        cdiVersion: 0.6.0
        kind: made-up.test/gpu
        devices:
        - name: "0"
          containerEdits:
            deviceNodes: [&first {{path: /dev/gpu/0, hostPath: /dev/zero}}]
        - name: "1"
          containerEdits:
            deviceNodes: [&second {{path: /dev/gpu/1, hostPath: /dev/full}}]
        - name: all
          containerEdits:
            deviceNodes: [*first, *second]
        containerEdits:
          env: [DRIVER=made-up]
          mounts:
          - {{hostPath: {library}, containerPath: {DRIVER}, options: [ro, nosuid, bind]}}
          hooks:
          - hookName: createContainer
            path: {hook}
            args: [hook, create-symlinks, --link, "libmadeup.so.1.2::{LIBRARIES}/libmadeup.so"]
          - hookName: createContainer
            path: {hook}
            args: [ctk, hook, update-ldcache, --folder, {LIBRARIES}]
    """
    host.write("cdi/made-up.yaml", spec)
    host.write("cdi/broken.json", "{")
    return [f"--cdi-dir={host.folder}/cdi", *(f"--gpu=made-up.test/gpu={name}" for name in names)]


def devices(sandbox) -> list[str]:
    return sh(sandbox, "ls /dev/gpu", check=False).out.split()


@covers("Sandbox.create(gpu=)", evidence="docs")
def test_a_sandbox_gets_the_nodes_mounts_links_and_variables(new_host, identity):
    host = new_host(identity)
    daemon = host.serve(*lend(host, "0"))
    sb = daemon.create(gpu="T4")
    script = f"head -c 3 /dev/gpu/0 | wc -c; echo $DRIVER; head -c 4 {LIBRARIES}/libmadeup.so"
    assert sh(sb, script).out == "3\nmade-up\n\x7fELF"
    assert "Read-only" in sh(sb, f"echo >{DRIVER}", check=False).err
    assert not (host.folder / "hook-ran").exists()

    without = daemon.create(image=sb.snapshot_filesystem())
    assert sh(without, f"ls /dev/gpu {LIBRARIES}; echo $DRIVER", check=False).out == "\n"


def test_a_device_goes_to_one_sandbox_at_a_time_and_the_others_wait(host):
    daemon = host.serve(*lend(host, "0", "1"))
    first, second = daemon.create(gpu="T4"), daemon.create(gpu="A100")
    assert (devices(first), devices(second)) == (["0"], ["1"])
    gives_up, both = daemon.create(gpu="T4"), daemon.create(gpu="T4:2")
    assert devices(daemon.create()) == []

    gives_up.terminate(wait=True)
    first.terminate(wait=True)
    wait_until(lambda: daemon.explain(both)["state"] == "scheduled", "the record")
    second.terminate()
    assert devices(both) == ["0", "1"]


def test_the_type_is_warned_about_and_too_many_are_refused(host):
    script = """
        import modal
        app = modal.App.lookup("gpus", create_if_missing=True)
        image = modal.Image.from_registry("test-busybox")
        modal.Sandbox.create("true", app=app, image=image, gpu="H100").wait()
        modal.Sandbox.create("true", app=app, image=image, gpu="H100:2")
    """
    said = host.run_python(script, *lend(host, "0"), check=False).err
    assert "GPU type H100 has no effect" in said
    assert "asks for 2 GPUs, and sandlot was lent 1" in said


@sdk(since="1.7")
def test_of_a_list_it_gets_the_first_that_fits(host):
    assert devices(host.serve(*lend(host, "1")).create(gpu=["H100:8", "T4"])) == ["1"]


def test_a_bad_device_or_spec_stops_the_daemon_with_the_cause(host):
    def refusal(*options):
        result = host.cli("run", *options, "--", "true", check=False)
        assert result.code != 0
        return result.err

    unknown = refusal(*lend(host, "7"))
    assert all(word in unknown for word in ("gpu=7", "gpu=all", "broken.json", "nvidia-ctk"))
    host.write("cdi/huge.yaml", "#" * (5 << 20))
    assert "at most 4 MiB" in refusal(*lend(host, "7"))
    assert "the same device" in refusal(*lend(host, "1", "all"))
    assert "under gVisor" in refusal(*lend(host, "0"), "--runtime=gvisor")
    device = {"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/none"}]}}
    host.write("cdi/stale.json", json.dumps({"kind": "stale.test/gpu", "devices": [device]}))
    assert "/dev/none does not exist" in refusal(*lend(host), "--gpu=stale.test/gpu=0")


@pytest.mark.slow
def test_a_function_finds_the_driver_through_the_linkers_cache(python_host):
    script = """
        import ctypes, ctypes.util, os
        import modal
        app = modal.App()

        @app.function(serialized=True, gpu="T4")
        def use():
            driver = ctypes.CDLL(ctypes.util.find_library("madeup"))
            return driver.answer(), os.listdir("/dev/gpu")

        with app.run():
            print(use.remote())
    """
    with Host(home=python_host.home, busybox=False) as host:
        assert host.run_python(script, "--fresh", *lend(host, "0")).out == "(42, ['0'])\n"
        with pytest.raises(AssertionError, match="asks for 2 GPUs"):
            host.run_python(script.replace("T4", "T4:2"), "--fresh", *lend(host, "0"))
