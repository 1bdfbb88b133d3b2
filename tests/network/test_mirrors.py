"""`--share-mirrors`, with the package mirrors that this machine is set up to use."""

import pytest

from support import sh


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_pip_and_apt_install_in_a_running_sandbox(python_host):
    daemon = python_host.serve("--fresh", "--share-mirrors")
    sb = daemon.create(image=None, timeout=600)
    assert sh(sb, "python -c 'import iniconfig' || command -v tree", check=False).code != 0

    sh(sb, "pip install iniconfig && python -c 'import iniconfig'")
    sh(sb, "apt-get update && apt-get install -y tree")
    assert sh(sb, "tree --version").out.startswith("tree v")
    daemon.stop()
