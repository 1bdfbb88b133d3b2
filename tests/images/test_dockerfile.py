"""Users' Dockerfiles."""

import gzip
import hashlib
import textwrap

import modal
import pytest

from support import BUSYBOX, covers, unique
from support.images import build_error, member, output, tar_of, write_files
from support.registry import front


@pytest.fixture
def dockerfile(tmp_path):
    """Makes an image from a Dockerfile's text, in which BASE is busybox, and a context."""

    def image(text: str, files: dict | None = None, **options):
        text = textwrap.dedent(text).replace("BASE", BUSYBOX)
        write_files(tmp_path, {"Dockerfile": f"{text}\n# {unique()}\n", **(files or {})})
        return modal.Image.from_dockerfile(tmp_path / "Dockerfile", context_dir=tmp_path, **options)

    return image


@covers("Image.from_dockerfile", evidence="docs")
def test_stages_pass_on_only_what_is_copied(daemon, dockerfile):
    image = dockerfile("""
        FROM BASE AS Builder
        RUN mkdir -p /out/sub && echo built > /out/sub/a && echo junk > /junk
        FROM builder AS more
        RUN echo more > /out/b
        FROM no-such-image AS unused
        RUN false
        FROM BASE
        COPY --from=more /out /app
        COPY --from=0 /out/sub/a /first
        COPY --from=BASE /etc/passwd /users
    """)
    script = "cat /app/sub/a /app/b /first; head -c 5 /users; ls /junk 2>/dev/null || echo clean"
    assert output(daemon, image, script) == "built\nmore\nbuilt\nroot:clean\n"


def test_copy_takes_globs_owners_and_modes(daemon, dockerfile):
    files = dict.fromkeys(["a.txt", "b.txt", "c.log", "src/deep/d"], "x")
    text = """
        FROM BASE
        WORKDIR /app
        COPY *.txt ./
        COPY --chown=user:user --chmod=640 c.log logs/renamed
        COPY --chown=7:8 src /tmp/
        COPY --from=BASE ["/etc/group", "/app/also with space"]
    """
    script = "stat -c '%n %a %u:%g' * logs/* /tmp /tmp/deep/d"
    assert output(daemon, dockerfile(text, files), script).splitlines() == [
        "a.txt 644 0:0",
        "also with space 644 0:0",
        "b.txt 644 0:0",
        "logs 755 1000:1000",
        "logs/renamed 640 1000:1000",
        "/tmp 1777 0:0",
        "/tmp/deep/d 644 7:8",
    ]


def test_copy_follows_the_images_links_inside_the_image(daemon, dockerfile, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    text = f"FROM BASE\nRUN mkdir -p {outside} && ln -s ../..{outside} /link\nCOPY f /link/"
    assert output(daemon, dockerfile(text, {"f": "x"}), f"cat {outside}/f") == "x"
    assert not any(outside.iterdir())


@covers("Image.from_dockerfile(build_args=)", evidence="docs")
def test_arguments_and_variables_expand_as_in_docker(daemon, dockerfile):
    text = """
        ARG IMAGE=BASE
        ARG OUTER=outer
        FROM ${IMAGE}
        ARG OUTER
        ARG GIVEN=default KEPT=default
        ENV A=${GIVEN}-$KEPT B="two words" C=${UNSET:-fallback}
        ENV OLD_FORM the rest of the line
        WORKDIR /$OUTER
        WORKDIR sub
        RUN echo "$GIVEN $OUTER $TARGETARCH" > seen
    """
    image = dockerfile(text, build_args={"GIVEN": "given"})
    script = 'echo "$A|$B|$C|$OLD_FORM|$GIVEN|$PWD"; cat seen'
    assert output(daemon, image, script).splitlines() == [
        "given-default|two words|fallback|the rest of the line||/outer/sub",
        "given outer ",
    ]


def test_heredocs(daemon, dockerfile):
    image = dockerfile("""
        FROM BASE
        ENV WHO=world
        RUN <<EOF
        echo one > /a
        # A comment, and a blank line, belong to the script.

        echo two >> /a
        EOF
        RUN cat <<A > /b && cat <<-'B' >> /b
        $WHO
        A
        \t$WHO
        \tB
        RUN <<EOF
        #!/bin/awk -f
        BEGIN { print "awk" > "/c" }
        EOF
        COPY <<EOF <<"RAW" /d/
        hello $WHO
        EOF
        hello $WHO
        RAW
    """)
    expected = "one\ntwo\nworld\n$WHO\nawk\nhello world\nhello $WHO\n"
    assert output(daemon, image, "cat /a /b /c /d/EOF /d/RAW") == expected


def test_a_file_from_windows_in_any_letter_case(daemon, tmp_path):
    text = f"\ufefffrom {BUSYBOX}\nRun echo a \\ \n  # why\n\n  b > /f\nenv X=1\n"
    write_files(tmp_path, {"Dockerfile": text.replace("\n", "\r\n")})
    image = modal.Image.from_dockerfile(tmp_path / "Dockerfile")
    assert output(daemon, image, "cat /f; echo $X") == "a b\n1\n"


def test_shell_entrypoint_and_cmd(daemon, dockerfile):
    image = dockerfile("""
        FROM BASE
        SHELL ["/usr/bin/env", "VIA=custom", "sh", "-c"]
        RUN echo $VIA > /shell
        RUN ["touch", "/$VIA"]
        ENTRYPOINT ["env", "A=entry"]
        CMD echo $A $VIA $(cat /shell) /?VIA
    """)
    assert daemon.create(image=image).stdout.read() == "entry custom custom /$VIA\n"


def test_run_mounts_stay_out_of_the_image(daemon, dockerfile):
    image = dockerfile("""
        FROM BASE AS tools
        RUN mkdir /t && echo tool > /t/f
        FROM BASE
        RUN --mount=type=cache,target=/cache --mount=from=tools,source=/t,target=/mnt \\
            --mount=type=bind,from=tools,source=/t/f,target=/one \\
            touch /cache/x && cat /mnt/f /one > /seen
    """)
    script = "cat /seen; ls /cache/x /mnt/f /one 2>/dev/null; true"
    assert output(daemon, image, script) == "tool\ntool\n"


def test_add_unpacks_archives_and_copies_other_files(daemon, dockerfile):
    files = {"pack.tgz": gzip.compress(tar_of(member("in/f", b"packed"))), "plain": "plain"}
    # The SDK uploads only what a COPY line names.
    image = dockerfile("FROM BASE\nCOPY pack.tgz plain /tmp/\nADD pack.tgz plain /opt/", files)
    assert output(daemon, image, "cat /opt/in/f /opt/plain; ls /opt") == "packedplainin\nplain\n"


def test_add_downloads_only_what_a_build_step_could_reach(host, dockerfile):
    def serve(request):
        if location := {"/moved": "/file.txt", "/loop": "/loop"}.get(request.path):
            request.reply(302, headers={"Location": location})
        else:
            request.reply(200 if request.path == "/file.txt" else 404, b"fetched")

    with front(serve) as server, front(serve) as closed:
        daemon = host.serve("--allow-host", server.server_port)
        url = f"http://host.sandlot.internal:{server.server_port}"
        checksum = f"--checksum=sha256:{hashlib.sha256(b'fetched').hexdigest()}"
        image = dockerfile(f"FROM BASE\nADD {url}/file.txt /d/\nADD {checksum} {url}/moved /e")
        assert output(daemon, image, "cat /d/file.txt /e") == "fetchedfetched"
        for line, cause in [
            (f"ADD {url}/missing /f", "404"),
            (f"ADD {url}/loop /f", "more than 10 times"),
            (f"ADD --checksum=sha256:{'0' * 64} {url}/file.txt /f", "SHA-256"),
            (f"ADD http://{closed.host}/file.txt /f", "127.0.0.1"),
        ]:
            assert cause in build_error(daemon, dockerfile(f"FROM BASE\n{line}"))
        assert closed.paths == []


def test_the_log_tells_what_modal_skips_or_lacks(daemon, dockerfile, capsys):
    skipped = ["EXPOSE 80", "HEALTHCHECK CMD false", "LABEL a=b", "ONBUILD RUN false"]
    skipped += ["STOPSIGNAL SIGKILL", "VOLUME /data", "USER user"]
    lines = ["FROM BASE", *skipped, "ENV A=${B:-c}", "COPY f /f", "ADD f /g", "RUN id -u > /id"]
    image = dockerfile("\n".join(lines), {"f": ""})
    with modal.enable_output():
        image.build(daemon.app())
    log = capsys.readouterr().out
    assert log.count("Skipped") == len(skipped)
    assert log.count("Modal's builder does not support") == 2
    assert output(daemon, image, "cat /id; id -u") == "0\n0\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("RUN true", "only ARG may come before FROM"),
        ("FROM BASE\nRUN a\n  && b", 'line 3 of the Dockerfile: "&&" is not an instruction'),
        ("FROM BASE\nCOPY missing /x", '"/missing" does not exist'),
        ("FROM BASE\nCOPY --from=3 /a /b", "stage 3 does not come before"),
        ("FROM BASE\nCOPY --from=BASE --chown=stranger /bin/sh /x", "stranger"),
        ("FROM BASE\nRUN --mount=type=ssh true", "type=ssh is not supported"),
        ("FROM --platform=linux/s390x BASE", "does not emulate"),
        ("FROM scratch\nRUN true", 'no executable "/bin/sh"'),
        ("FROM Capitals", "not an image name"),
        ("FROM BASE\nENV A=12345678\n" + "ENV A=$A$A\n" * 19 + "ENV B=$A C=$A", "limit of 8 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_dockerfile_names_its_fault(daemon, dockerfile, text, cause):
    assert cause in build_error(daemon, dockerfile(text))
