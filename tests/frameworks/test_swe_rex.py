"""SWE-ReX, unmodified, runs its server in a sandbox and talks to it through a tunnel."""

import json
import os

import pytest

from support import BUILD_DIR

SCRIPT = """
    import asyncio
    import json

    import modal
    from swerex.deployment.modal import ModalDeployment
    from swerex.runtime import abstract as ask


    async def work(deployment):
        await deployment.start()
        runtime = deployment.runtime

        async def shell(command):
            seen = await runtime.run_in_session(ask.BashAction(command=command, check="silent"))
            return [seen.output.strip(), seen.exit_code]

        await runtime.create_session(ask.CreateBashSessionRequest(startup_timeout=60))
        await shell("mkdir /work && cd /work && export WORD=kept")
        await runtime.write_file(ask.WriteFileRequest(path="/work/note", content="héllo\\n"))
        await runtime.upload(ask.UploadRequest(source_path="project", target_path="/work/project"))
        await shell("tr a-z A-Z < note > shouted")
        seen = {
            "state": await shell("echo $PWD $WORD"),
            "failure": await shell("(exit 3)"),
            "uploaded": await shell("od -An -tx1 -j 2999996 project/data/blob"),
            "read": (await runtime.read_file(ask.ReadFileRequest(path="/work/shouted"))).content,
            "url": (await deployment.sandbox.tunnels.aio())[8880].url,
        }
        await deployment.stop()
        print(json.dumps(seen), file=open("seen.json", "w"))


    image = modal.Image.debian_slim("3.11").pip_install("swe-rex==1.4.0")
    asyncio.run(work(ModalDeployment(image=image, install_pipx=False, startup_timeout=300)))
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_deployment_keeps_a_shell_and_moves_files(python_host, new_host):
    host = new_host(home=python_host.home, busybox=False)
    blob = os.urandom(3_000_000)
    host.write("project/data/blob", blob)
    python = BUILD_DIR / "frameworks/bin/python"
    host.cli("run", "--fresh", "--", python, host.write("deploy.py", SCRIPT))

    seen = json.loads((host.folder / "seen.json").read_text())
    assert seen.pop("url").startswith("https://")
    assert seen == {
        "state": ["/work kept", 0],
        "failure": ["", 3],
        "uploaded": [blob[-4:].hex(" "), 0],
        "read": "HéLLO\n",
    }
