"""Dockerfiles and layers as BuildKit reads them, and the forms that Modal's builder refuses."""

import io
import json
import os
import struct
import tarfile

import modal
import pytest

from support import BUSYBOX, Identity, unique
from support.images import build_error, from_registry, member, output, tar_of, uncached
from support.registry import front

TREE = f"""
    FROM {BUSYBOX}
    RUN mkdir -p /x/y/z/deep /x/other && cd /x && touch top.txt y/a.txt y/z/deep/b.txt y/c.log \\
        && chmod 700 y/z
"""


def built(*lines: str, **options):
    return uncached().dockerfile_commands(*lines, **options)


def imported(daemon, archive: bytes):
    name = unique()
    daemon.host.cli("image", "import", name, daemon.host.write(f"{name}.tar", archive))
    return built(f"RUN --mount=from={name},target=/in cp -a /in /out"), name


def test_pax_records_may_hold_newlines(daemon):
    # Its permitted set is CAP_DAC_OVERRIDE and CAP_FOWNER, which makes a byte of 10.
    capability = struct.pack("<5I", 0x02000000, 10, 0, 0, 0)
    name, target = "é" * 60 + "\nname", "é" * 60 + "\ntarget"
    records = {"SCHILY.xattr.security.capability": capability.decode(), "uid": "1000"}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.PAX_FORMAT) as tar:
        tar.addfile(member(name, pax_headers=records)[0])
        tar.addfile(member("link", type=tarfile.SYMTYPE, linkname=target)[0])
    image, _ = imported(daemon, archive.getvalue())
    assert output(daemon, image, "readlink /out/link; echo /out/é*") == f"{target}\n/out/{name}\n"
    [stored] = [it for it in daemon.home.glob("images/trees/*/*/fs/*") if it.name == name]
    assert "security.capability" in os.listxattr(stored)


def test_a_file_whose_owner_no_sandbox_has_does_not_become_setuid_root(daemon):
    files = {"user": (70000, 5), "group": (5, 70000), "ours": (5, 5)}
    archive = tar_of(*(member(n, uid=u, gid=g, mode=0o6755) for n, (u, g) in files.items()))
    _, name = imported(daemon, archive)
    image = built(
        f"COPY --from={name} / /out/",
        f"COPY --from={name} --chown=70000:70000 /ours /out/given",
    )
    modes = output(daemon, image, "cd /out; stat -c %a user group ours given").split()
    assert modes == ["2755", "4755", "6755", "755"]


def test_a_line_that_ends_in_two_backslashes_ends_there(daemon):
    image = built("RUN echo > /first \\\\", "RUN touch /second")
    assert output(daemon, image, "cat /first; ls /second") == "\\\n/second\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("/x/./y/*.txt", "y y/a.txt"),
        ("/x/y/./z", "z z/deep z/deep/b.txt"),
        ("/x/./**/*.txt", "top.txt y y/a.txt y/z y/z/deep y/z/deep/b.txt"),
        ("/x/**/deep", "x x/y x/y/z x/y/z/deep x/y/z/deep/b.txt"),
        ("--exclude=**/*.txt --exclude=!y/a.txt /x/./y", "y y/a.txt y/c.log y/z y/z/deep"),
    ],
)
def test_copy_keeps_parents_from_a_pivot_and_through_any_depth(daemon, source, expected):
    image = from_registry().dockerfile_commands(
        TREE.replace(BUSYBOX, f"{BUSYBOX} AS tree"),
        f"FROM {BUSYBOX}",
        f"COPY --from=tree --parents {source} /out/",
    )
    found = output(daemon, image, "cd /out; find * | sort; find . -name z | xargs stat -c %a; true")
    assert found.split() == expected.split() + ["700"] * ("z" in expected)


def test_add_unpacks_every_name_as_a_file_and_takes_an_owner(daemon, tmp_path):
    archive = tmp_path / "files.tar"
    archive.write_bytes(tar_of(member("etc/.wh.group", b"plain")))
    image = built(
        "ADD files.tar /",
        "ADD --chown=7:8 files.tar /owned",
        "ADD --unpack=false files.tar /whole/",
        context_files={"/files.tar": str(archive)},
    )
    script = "cat /etc/.wh.group; ls /etc/group /whole/*; stat -c %u:%g /owned/etc/.wh.group"
    owner = "0:0" if daemon.identity == Identity.SINGLE else "7:8"
    assert output(daemon, image, script) == f"plain/etc/group\n/whole/files.tar\n{owner}\n"


def test_mounts_have_their_modes_and_owners(daemon):
    mounts = "--mount=type=tmpfs,target=/t --mount=type=cache,target=/c,uid=7,gid=8,mode=0750"
    image = built(f"RUN {mounts} --mount=type=cache,target=/d stat -c '%a %u:%g' /t /c /d > /seen")
    owner = "0:0" if daemon.identity == Identity.SINGLE else "7:8"
    assert output(daemon, image, "cat /seen") == f"1777 0:0\n750 {owner}\n755 0:0\n"


def test_chmod_takes_the_letters_of_chmod(daemon):
    image = built(f"COPY --from={BUSYBOX} --chmod=u=rwX,go=X /etc /copy/etc")
    assert output(daemon, image, "stat -c %a /copy/etc/passwd") == "600\n"


def test_proxy_arguments_need_no_arg_line_and_stay_out_of_the_image(daemon):
    arguments = {"HTTP_PROXY": "http://proxy.invalid", "no_proxy": "a", "OTHER": "b"}
    image = built('RUN echo "$HTTP_PROXY $no_proxy $OTHER" > /seen', build_args=arguments)
    seen = output(daemon, image, "cat /seen; env | grep -c proxy.invalid; true")
    assert seen == "http://proxy.invalid a \n0\n"


@pytest.mark.parametrize("line", ["ADD local /", "RUN --mount=source=local,target=/l true"])
def test_a_local_file_that_no_copy_names_is_missing_and_the_error_says_why(daemon, tmp_path, line):
    (tmp_path / "local").touch()
    refusal = build_error(daemon, built(line, context_dir=tmp_path))
    assert "uploads only the local files that a COPY line names" in refusal


def test_what_modals_builder_refuses_is_a_finding_and_fails_under_strict(host):
    pinned = f"other:1@sha256:{'0' * 64}"
    host.cli("image", "tag", BUSYBOX, pinned)
    forms = {
        "ARG A=": "an ARG with `=` and no value",
        'CMD ["echo", "a \\\n b"]': "a JSON string that a backslash continues",
        f"COPY --from={pinned} /etc/passwd /": "both a tag and a digest",
        "RUN ": "a RUN with no command",
        "ENV A=${B:-c}": "its builder lacks this form",
    }
    script = f"""
        import modal
        app = modal.App.lookup("forms", create_if_missing=True)
        for line in {[*forms]!r}:
            image = modal.Image.from_registry({BUSYBOX!r}).dockerfile_commands(line)
            modal.Sandbox.create("true", app=app, image=image.env({{"LATER": "step"}})).wait()
    """
    host.run_python(script, "--report", "report.json")
    findings = json.loads((host.folder / "report.json").read_text())["findings"]
    for finding, words in zip(findings, forms.values(), strict=True):
        assert finding["kind"] == "differs_on_modal" and words in finding["message"]

    strict = host.serve("--strict")
    for line, words in forms.items():
        assert words in build_error(strict, from_registry().dockerfile_commands(line))
    allowed = ['ARG A=""', 'CMD ["echo", \\\n "b"]', "ENV A=${B}"]
    assert isinstance(
        from_registry().dockerfile_commands(*allowed).build(strict.app()), modal.Image
    )


def test_add_decodes_a_urls_name_and_unpacks_a_download_on_request(host):
    oldest = bytearray(tar_of(member("inside")))
    oldest[257:265], oldest[148:156] = bytes(8), b" " * 8
    oldest[148:156] = b"%06o\0 " % sum(oldest[:512])
    with front(lambda request: request.reply(200, bytes(oldest))) as server:
        port = server.server_port
        url = f"http://host.sandlot.internal:{port}/a%20b.tar"
        image = built(f"ADD {url} /out/", f"ADD --unpack=true {url} /out/")
        assert output(host.serve("--allow-host", port), image, "ls /out") == "a b.tar\ninside\n"
