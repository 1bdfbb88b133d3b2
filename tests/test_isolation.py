"""What a sandbox can and cannot see or do, in each identity mode.

tests/guest runs these too, so they look at the host only through `on_host`.
"""

import pytest

from support import Identity, sh, sleeper, unique, wait_until

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW,
# SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP.
CAP_SYS_PTRACE = 19
DOCKER_CAPABILITIES = 0xA80425FB


@pytest.fixture
def box(identity_daemon):
    return identity_daemon.create()


def on_host(daemon, script):
    return daemon.run("sh", "-c", script).out


def fails(sandbox, script):
    """What the script, which must fail, wrote to stderr."""
    result = sh(sandbox, script, check=False)
    assert result.code != 0, f"{script!r} succeeded"
    return result.err


def status_fields(text):
    return dict(line.split(":\t", 1) for line in text.splitlines() if ":\t" in line)


def test_every_namespace_differs_from_the_hosts_and_a_neighbours(identity_daemon, box):
    script = "for kind in user net pid mnt uts ipc cgroup; do readlink /proc/self/ns/$kind; done"
    # A namespace's number is given out again once it has ended, so each is held by a process.
    held = f"{script}; sleep 600 >/dev/null 2>&1 &"
    seen = [
        on_host(identity_daemon, script),
        sh(box, held).out,
        sh(identity_daemon.create(), held).out,
    ]
    assert len({name for names in seen for name in names.split()}) == 21


def test_no_file_of_the_host_or_of_a_neighbour_is_visible(identity_daemon, box):
    name, folder = unique(), identity_daemon.host.folder
    on_host(identity_daemon, f"touch {folder}/{name}")
    sh(identity_daemon.create(), f"touch /{name}; rm /bin/ls")
    search = f"find / -path /proc -prune -o -path /sys -prune -o -name {name} -print"

    assert sh(box, search).out == ""
    assert "No such file" in fails(box, f"ls /../../..{folder}")
    assert sh(box, f"touch /tmp/{name}; {search}").out == f"/tmp/{name}\n"
    assert str(folder) not in sh(box, "cat /proc/self/mountinfo").out


def test_only_its_own_processes_are_visible(identity_daemon, box):
    sleeper(identity_daemon.create())
    next(iter(box.exec("sh", "-c", "echo; read line").stdout))
    assert box.exec("ps", "-o", "args").stdout.read().splitlines()[1:] == [
        "sandlot-agent",
        "sh -c echo; read line",
        "ps -o args",
    ]


def test_no_descriptor_or_variable_is_inherited(identity_daemon, box):
    # The fourth is the folder that ls is reading.
    assert sh(box, "exec ls /proc/self/fd").out.split() == ["0", "1", "2", "3"]
    variables = sh(box, "env", env={"GIVEN": "yes"}).out
    assert "GIVEN=yes" in variables
    for private in ("SANDLOT_HOME", identity_daemon.variables["MODAL_TOKEN_SECRET"]):
        assert private not in variables


def test_init_can_be_neither_inspected_nor_signalled(box):
    sh(box, "cat /proc/$$/environ; readlink /proc/$$/exe; cd /proc/$$/root")
    for script in ("cat /proc/1/environ", "readlink -v /proc/1/exe", "readlink -v /proc/1/fd/0"):
        assert "Permission denied" in fails(box, script)
    sh(box, "kill -STOP 1; kill -TERM 1; kill -KILL 1")
    assert sh(box, "echo alive").out == "alive\n"


def test_init_reaps_orphans(box):
    orphan = sh(box, "sleep 600 >/dev/null 2>&1 & echo $!").out.strip()
    assert status_fields(sh(box, f"cat /proc/{orphan}/status").out)["PPid"] == "1"
    sh(box, f"kill {orphan}")
    wait_until(lambda: sh(box, f"test -e /proc/{orphan}", check=False).code, "it to be reaped")


def test_a_process_has_dockers_capabilities_a_filter_and_default_signals(box):
    status = status_fields(box.exec("cat", "/proc/self/status").stdout.read())
    yama = sh(box, "cat /proc/sys/kernel/yama/ptrace_scope", check=False).out not in ("", "0\n")
    for kind in ("CapPrm", "CapEff", "CapBnd"):
        assert int(status[kind], 16) == DOCKER_CAPABILITIES | yama << CAP_SYS_PTRACE
    for kind in ("CapInh", "CapAmb", "SigIgn", "SigBlk"):
        assert int(status[kind], 16) == 0
    assert status["Seccomp"] == "2"


def test_it_cannot_mount_nest_namespaces_or_change_its_network(box):
    sh(box, "mkdir /mnt; mknod /mnt/pipe p; chroot / true; ip addr")
    for script in (
        "mount -t tmpfs none /mnt",
        "umount /dev/shm",
        # Only the filter gives EPERM here: the call needs no capability.
        "unshare --user true",
        "unshare --mount true",
        "ip link set lo down",
        "hostname other",
        "mknod /mnt/null c 1 3",
    ):
        assert "permi" in fails(box, script).lower(), script


def test_kernel_settings_are_read_only_and_the_rest_is_its_own(box):
    rows = [line.split() for line in sh(box, "cat /proc/mounts").out.splitlines()]
    mounts = {point: (kind, options[:2]) for _, point, kind, options, *_ in rows}
    assert mounts["/"] == ("overlay", "rw")
    assert mounts["/proc"] == ("proc", "rw")
    assert mounts["/proc/sys"] == ("proc", "ro")
    assert mounts["/sys"] == ("sysfs", "ro")
    assert mounts["/dev/pts"] == ("devpts", "rw")
    assert mounts["/dev/shm"] == ("tmpfs", "rw")
    assert mounts.pop("/sys/fs/cgroup/cpu/cpu.shares") == ("tmpfs", "rw")
    assert {mode for point, (_, mode) in mounts.items() if point.startswith("/sys/fs")} == {"ro"}
    assert "Read-only" in fails(box, "touch /__modal/.bin/modal-sandbox-fs-tools")


def test_dev_holds_only_harmless_devices_and_they_work(box):
    devices = sh(box, "cd /dev; for f in *; do [ -L $f ] || [ -d $f ] || echo $f; done").out
    assert devices.split() == ["full", "null", "random", "tty", "urandom", "zero"]
    assert sh(box, "head -c 5 /dev/urandom | wc -c >/dev/stdout").out == "5\n"
    assert "No space left" in fails(box, "head -c 1 /dev/zero | cat >/dev/full")


def test_root_inside_is_not_root_outside(identity_daemon, box):
    name = unique()
    sh(box, f"touch /{name}")
    # An ordinary user cannot enter every folder of a home.
    script = f"find {identity_daemon.home} -name {name} -exec stat -c %u {{}} + || true"
    owner = int(on_host(identity_daemon, script))
    daemons_user = int(on_host(identity_daemon, f"stat -c %u {identity_daemon.home}"))

    assert sh(box, f"id -u; stat -c %u /{name}").out == "0\n0\n"
    assert (owner == daemons_user) == (identity_daemon.identity == Identity.SINGLE)
    assert owner != 0


def test_other_users_are_real_or_else_pretended(identity_daemon, box):
    script = "touch /tmp/given; chown 7:8 /tmp/given; stat -c %u:%g /tmp/given /home/user"
    owners = sh(box, script).out.split()
    as_user = sh(box, "su user -c 'id -u >/dev/stdout; touch /etc/new'", check=False)
    if identity_daemon.identity == Identity.SINGLE:
        assert (owners, as_user) == (["0:0", "0:0"], (0, "0\n", ""))
    else:
        assert (owners, as_user.out) == (["7:8", "1000:1000"], "1000\n")
        assert "Permission denied" in as_user.err


def test_its_loopback_is_its_own(identity_daemon, box):
    fetch = "wget -qO- http://127.0.0.1:8000/passwd"
    assert "root:" in sh(box, f"httpd -p 127.0.0.1:8000 -h /etc && {fetch}").out
    assert "refused" in fails(identity_daemon.create(), fetch)
    assert "refused" in fails(box, f"wget -qO- http://127.0.0.1:{identity_daemon.port}/")
