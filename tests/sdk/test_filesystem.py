"""`sb.filesystem`, which the static tool serves in any image."""

import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import modal
import pytest
from modal import exception as errors

from support import Host, covers, sdk, sh, unique, wait_until
from support.images import member, tar_of

pytestmark = sdk(since="1.4.3")


def calls(*names):
    return covers(*(f"Sandbox.filesystem.{name}" for name in names), evidence="tested sdk")


@pytest.fixture
def files(sb):
    return sb.filesystem


@calls("write_bytes", "read_bytes", "write_text", "read_text")
def test_what_is_written_is_read_back_and_parents_are_made(sb, files):
    data = os.urandom(3_000_000)
    files.write_bytes(data, "/new/deep/data")
    assert files.read_bytes("/new/deep/data") == data

    awkward = '/new/-é "$(x)"\n\'' + "n" * 200
    files.write_text("\ufeffcafé\r\n", awkward)
    assert files.read_text(awkward) == "\ufeffcafé\r\n"

    files.write_bytes(b"", "/new/deep/data")
    assert files.read_bytes("/new/deep/data") == b""
    assert sh(sb, "ls -A /new/deep").out == "data\n"


@calls("copy_from_local", "copy_to_local")
def test_a_local_file_goes_in_and_comes_out(files, tmp_path):
    data = os.urandom(20 << 20)
    (tmp_path / "in").write_bytes(data)
    files.copy_from_local(tmp_path / "in", "/data/file")
    files.copy_to_local("/data/file", tmp_path / "out/file")
    assert (tmp_path / "out/file").read_bytes() == data


def test_a_write_replaces_a_link_and_keeps_a_files_mode(sb, files):
    sh(sb, "cd /tmp; echo old >target; chmod 750 target; ln -s target link")
    files.write_text("new\n", "/tmp/link")
    assert sh(sb, "cd /tmp; test ! -L link && cat link target").out == "new\nold\n"

    files.write_text("newer", "/tmp/target")
    assert files.stat("/tmp/target").permissions == "0750"
    files.write_text("gone", "/dev/null")
    sh(sb, "test -c /dev/null")


@calls("list_files", "stat")
def test_entries_are_described_without_following_links(sb, files):
    sh(
        sb,
        """mkdir -p /d/c/inner; cd /d; printf 12345 >b; chmod 4640 b; ln -s /d/c a; mkfifo pipe
        touch -d '2020-01-02 03:04:05' b""",
    )
    listed = {entry.name: entry for entry in files.list_files("/d")}
    kinds = [(name, entry.type.value) for name, entry in listed.items()]
    assert kinds == [("a", "symlink"), ("b", "file"), ("c", "directory"), ("pipe", "file")]
    assert listed["a"].symlink_target == "/d/c"
    assert files.stat("/d/a") == listed["a"]
    assert [entry.path for entry in files.list_files("/d/a")] == ["/d/a/inner"]

    file = files.stat("/d/b")
    assert (file.path, file.size, file.permissions) == ("/d/b", 5, "4640")
    assert (file.mode, file.owner, file.group) == (stat.S_IFREG | 0o4640, "root", "root")
    assert (file.modified_time, file.symlink_target) == (1577934245, None)

    sh(sb, "rm /etc/passwd")
    assert files.stat("/d/b").owner == "0"


@calls("make_directory", "remove")
def test_folders_are_made_and_removed_and_a_links_target_stays(sb, files):
    files.make_directory("/a/b/c")
    files.make_directory("/a/b/c")
    files.make_directory("/a/empty", create_parents=False)
    sh(sb, "mkdir /kept; touch /kept/file; ln -s /kept /a/b/link; ln -s /kept /link")

    files.remove("/a/empty")
    files.remove("/link/", recursive=True)
    files.remove("/a", recursive=True)
    assert sh(sb, "test ! -e /a -a ! -L /link && ls /kept").out == "file\n"


def test_each_failure_has_its_own_exception(sb, files):
    sh(sb, "mkdir /d; touch /d/file; truncate -s 6G /huge")
    large = b"x" * (8 << 20)
    for error, call in [
        ("NotFound", lambda: files.read_bytes("/missing")),
        ("NotFound", lambda: files.stat("/missing")),
        ("NotFound", lambda: files.list_files("/missing")),
        ("NotFound", lambda: files.remove("/missing", recursive=True)),
        ("NotFound", lambda: files.make_directory("/missing/d", create_parents=False)),
        ("IsADirectory", lambda: files.read_bytes("/d")),
        ("IsADirectory", lambda: files.write_bytes(large, "/d")),
        ("NotADirectory", lambda: files.write_bytes(large, "/d/file/below")),
        ("NotADirectory", lambda: files.list_files("/d/file")),
        ("NotADirectory", lambda: files.stat("/d/file/below")),
        ("NotADirectory", lambda: files.make_directory("/d/file/below")),
        ("PathAlreadyExists", lambda: files.make_directory("/d", create_parents=False)),
        ("PathAlreadyExists", lambda: files.make_directory("/d/file")),
        ("DirectoryNotEmpty", lambda: files.remove("/d")),
        ("FileTooLarge", lambda: files.read_bytes("/huge")),
        ("Permission", lambda: files.write_text("x", "/sys/file")),
    ]:
        with pytest.raises(getattr(errors, f"SandboxFilesystem{error}Error")):
            call()
    with pytest.raises(errors.InvalidError, match="absolute"):
        files.read_bytes("relative")


def test_it_works_in_an_image_with_no_programs(daemon):
    tag = unique()
    daemon.cli("image", "import", tag, daemon.host.write(f"{tag}.tar", tar_of(member("only"))))
    files = daemon.create(image=modal.Image.from_registry(tag)).filesystem

    files.write_text("text", "/only")
    assert files.read_text("/only") == "text"


def watched(sb, path, script, **options):
    """The events that `script` causes in `path`, up to a marker that ends the watch."""

    def collect():
        events = []
        for event in sb.filesystem.watch(path, timeout=120, **options):
            if event.paths[0].endswith("/end"):
                return events
            events.append((event.type.value, *event.paths))
        raise AssertionError(f"the watch ended early, after {events}")

    with ThreadPoolExecutor() as threads:
        events = threads.submit(collect)
        watching = "cat /proc/[0-9]*/fdinfo/* 2>/dev/null | grep -c ^inotify"
        folders = int(sh(sb, f"find {path}/ -type d | wc -l").out) if "recursive" in options else 1
        if Host.always_gvisor:
            # It lists no watches. The tool first sleeps once it has made them all.
            folders, watching = 1, "grep -l '(modal-sandbox-f.*) S 1 ' /proc/[0-9]*/stat | wc -l"
        wait_until(lambda: int(sh(sb, watching, check=False).out) >= folders, "the watch to start")
        sh(sb, f"cd {path}; {script}; mkdir end")
        return events.result()


@sdk(since="1.6.1")
@calls("watch")
def test_a_watch_reports_changes_directly_in_a_folder(sb):
    sh(sb, "mkdir -p /w/inner; ln -s /w /link")
    events = watched(sb, "/link", "echo x >a; mv a b; touch inner/unseen; mv b /tmp; rm -r inner")
    assert ("Access", "/w/a") in events
    assert [event for event in events if event[0] != "Access"] == [
        ("Create", "/w/a"),
        ("Modify", "/w/a"),
        ("Modify", "/w/a", "/w/b"),
        ("Modify", "/w/b"),
        ("Remove", "/w/inner"),
    ]


@sdk(since="1.6.1")
def test_a_recursive_watch_follows_new_folders_and_obeys_its_filter(sb):
    from modal.types import FileWatchEventType

    sh(sb, "mkdir -p /w/old")
    script = "echo x >old/a; rm old/a; mkdir -p new/deep; echo x >new/deep/b"
    events = watched(sb, "/w", script, recursive=True, filter=[FileWatchEventType.Create])
    paths = ["/w/old/a", "/w/new", "/w/new/deep", "/w/new/deep/b"]
    assert set(events) == {("Create", path) for path in paths}


@sdk(since="1.6.1")
def test_a_watch_ends_quietly_at_its_timeout_and_needs_its_path(files):
    started = time.monotonic()
    assert list(files.watch("/tmp", timeout=1)) == []
    assert time.monotonic() - started >= 1
    with pytest.raises(errors.SandboxFilesystemNotFoundError):
        list(files.watch("/missing"))
