"""What a new sandbox runs, and with which directory, user and variables."""

import re

import modal
import pytest
from modal.exception import InvalidError, NotFoundError

from support import BACKEND, BUSYBOX, covers, sh, unique
from support.images import from_registry


def environment(sandbox, **options) -> dict[str, str]:
    lines = sandbox.exec("env", **options).stdout.read().splitlines()
    return dict(line.split("=", 1) for line in lines)


@covers("Sandbox.create", "Sandbox.object_id", evidence="sdk")
def test_the_id_has_the_shape_that_sends_later_calls_to_the_same_backend(sb):
    shape = {"v1": "sb-[0-9A-Za-z]{22}", "v2": "sb-[0-9A-HJKMNP-TV-Z]{26}"}[BACKEND]
    assert re.fullmatch(shape, sb.object_id)


@covers("Sandbox.wait", "Sandbox.poll", "Sandbox.returncode", evidence="tested")
@covers("Sandbox.stdout", "Sandbox.stderr", evidence="tested")
@pytest.mark.parametrize("code", [0, 42])
def test_the_sandbox_ends_with_its_main_process_and_keeps_the_output(create, code):
    sb = create("sh", "-c", f"echo out; echo err >&2; exit {code}")
    sb.wait()
    assert (sb.returncode, sb.poll()) == (code, code)
    assert (sb.stdout.read(), sb.stderr.read()) == ("out\n", "err\n")


@covers("Sandbox.stdin", evidence="tested")
def test_a_main_process_that_reads_stdin_lives_until_eof(create):
    sb = create("cat")
    lines = iter(sb.stdout)
    sb.stdin.write("one\n")
    sb.stdin.drain()
    assert next(lines) == "one\n"
    assert sb.poll() is None

    sb.stdin.write("twö\n")
    sb.stdin.write_eof()
    sb.stdin.drain()
    sb.wait()
    assert (list(lines), sb.returncode) == (["twö\n"], 0)


def test_a_long_output_of_the_main_process_arrives_whole(create):
    sb = create("sh", "-c", "yes 'ü€😀' | head -n 50000")
    assert sb.stdout.read() == "ü€😀\n" * 50000


@covers("Sandbox.create", evidence="sdk reported")
@pytest.mark.parametrize(
    ("entrypoint", "command", "output"),
    [
        (["echo", "entry"], [], "entry echo cmd\n"),
        (["echo", "entry"], ["given"], "entry given\n"),
        ([], [], "cmd\n"),
        ([], ["echo", "given"], "given\n"),
    ],
)
def test_the_command_replaces_cmd_and_follows_the_entrypoint(create, entrypoint, command, output):
    image = from_registry().entrypoint(["false"]).entrypoint(entrypoint).cmd(["echo", "cmd"])
    assert create(*command, image=image).stdout.read() == output


def test_a_shell_as_entrypoint_takes_the_command_for_a_script_and_dies(create):
    sb = create("sleep", "600", image=from_registry().entrypoint(["/bin/sh"]))
    sb.wait()
    assert sb.returncode != 0
    assert "sleep" in sb.stderr.read()


def test_with_nothing_to_run_the_sandbox_stays_alive(sb):
    assert sh(sb, "echo alive").out == "alive\n"
    assert sb.poll() is None


def test_a_command_that_cannot_start_fails_after_create_has_returned(create):
    sb = create("no-such-program")
    sb.wait()
    assert sb.returncode == 128
    assert "no-such-program" in sb.stderr.read()


@covers("Sandbox.create(workdir=)", evidence="sdk reported")
@pytest.mark.parametrize(
    ("of_image", "given", "expected"),
    [(None, None, "/"), ("/etc", None, "/etc"), ("/etc", "/made/for/me", "/made/for/me")],
)
def test_the_workdir_is_the_given_one_or_the_images_or_root(create, of_image, given, expected):
    image = from_registry().workdir(of_image) if of_image else from_registry()
    sb = create("sh", "-c", "pwd; exec sleep 600", image=image, workdir=given)
    assert next(iter(sb.stdout)) == sh(sb, "pwd").out == f"{expected}\n"


@covers("Sandbox.create", evidence="docs")
def test_commands_run_as_root_on_a_host_named_modal_whatever_user_the_image_names(create):
    sb = create(image=from_registry().dockerfile_commands("USER user"))
    assert sh(sb, "id -u; hostname").out == "0\nmodal\n"


@covers("Sandbox.create", evidence="docs tested")
def test_modals_variables_are_set_and_its_credentials_are_not(create):
    image = from_registry().env({"FROM_IMAGE": "yes"})
    sb = create(image=image)
    found = environment(sb)
    assert found["FROM_IMAGE"] == "yes"
    assert found["MODAL_SANDBOX_ID"] == sb.object_id
    assert found["MODAL_IMAGE_ID"] == image.object_id
    assert found["MODAL_TASK_ID"].startswith("ta-")
    assert found["MODAL_REGION"] and found["MODAL_CLOUD_PROVIDER"]
    assert not {"MODAL_IDENTITY_TOKEN", "MODAL_TOKEN_SECRET", "MODAL_SERVER_URL"} & set(found)


@covers("Sandbox.create(cpu=)", evidence="docs")
@pytest.mark.parametrize(("cpu", "threads"), [(None, "1"), (1.5, "2")])
def test_thread_variables_follow_the_cpu_request(create, cpu, threads):
    found = environment(create(cpu=cpu))
    assert {found[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")} == {threads}


@covers("Sandbox.create(env=)", "Sandbox.create(secrets=)", evidence="sdk unknown")
@covers("Sandbox.exec(env=)", "Sandbox.exec(secrets=)", evidence="sdk unknown")
def test_the_last_source_of_a_variable_wins(create):
    def source(name: str, keys: str) -> dict[str, str]:
        return dict.fromkeys(keys, name)

    def secret(name: str, keys: str) -> modal.Secret:
        return modal.Secret.from_dict(source(name, keys))

    sb = create(
        image=from_registry().env(source("image", "ABCDEF")),
        secrets=[secret("first", "BCDEF"), secret("second", "CDEF")],
        env=source("env", "DEF"),
    )
    found = environment(sb, secrets=[secret("exec-secret", "EF")], env=source("exec-env", "F"))
    expected = ["image", "first", "second", "env", "exec-secret", "exec-env"]
    assert [found[key] for key in "ABCDEF"] == expected
    assert environment(sb)["F"] == "env"


@covers("Sandbox.create(pty=)", evidence="sdk")
def test_the_main_process_can_have_a_terminal(create):
    sb = create("sh", "-c", "test -t 0 && read name && echo hello $name >&2", pty=True)
    sb.stdin.write("you\n")
    sb.stdin.drain()
    assert sb.stdout.read().endswith("hello you\r\n")
    assert sb.stderr.read() == ""


@covers("Sandbox.create(timeout=)", evidence="docs reported")
@pytest.mark.parametrize(("refused", "accepted"), [(9, 10), (86401, 86400)])
def test_the_lifetime_must_be_in_range(create, refused, accepted):
    with pytest.raises(InvalidError, match=r"Timeout must be between 10s and 86400s \(inclusive\)"):
        create(timeout=refused)
    assert create(timeout=accepted).object_id


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ([], {"app": None}, "require an App"),
        ([], {"workdir": "relative"}, "absolute"),
        (["x" * 65537], {}, "ARG_MAX"),
        ([], {"memory": (256, 128)}, "limit lower than request"),
        ([], {"name": "no spaces"}, "Invalid Sandbox name"),
    ],
    ids=["no app", "relative workdir", "long arguments", "limit below request", "bad name"],
)
def test_bad_arguments_are_invalid(create, command, options, message):
    with pytest.raises(InvalidError, match=message):
        create(*command, **options)


@covers("Sandbox.create(cloud=)", "Sandbox.create(region=)", evidence="tested")
@pytest.mark.filterwarnings("ignore:.*(cloud|region)")
def test_only_real_clouds_and_regions_are_accepted(create):
    assert create("echo", "hi", cloud="aws", region="us-east-1").stdout.read() == "hi\n"
    for option in ("cloud", "region"):
        with pytest.raises(InvalidError, match="(?i)atlantis"):
            create(**{option: "atlantis"})


@covers("Sandbox.from_id", evidence="sdk")
@pytest.mark.parametrize("missing", ["sb-" + "0" * 22, "sb-" + "0" * 26])
def test_an_unknown_id_is_not_found_once_it_is_used(api, missing):
    with pytest.raises(NotFoundError):
        api.Sandbox.from_id(missing).poll()


@covers("App.lookup", evidence="sdk")
def test_an_app_is_found_only_once_it_has_been_created(api):
    name = unique()
    with pytest.raises(NotFoundError, match=name):
        api.App.lookup(name)
    assert api.App.lookup(name, create_if_missing=True).app_id == api.App.lookup(name).app_id


@covers("Sandbox.create", evidence="docs reported")
def test_modal_sets_the_path_of_local_modules_and_six_thread_variables(create):
    found = environment(create(cpu=1.5))
    libraries = ("OMP", "OPENBLAS", "MKL", "BLIS", "ORT_INTER_OP", "ORT_INTRA_OP")
    assert {found[f"{name}_NUM_THREADS"] for name in libraries} == {"2"}
    assert found["PYTHONPATH"] == "/pkg/:/root/"
    assert environment(create(env={"PYTHONPATH": "/mine"}))["PYTHONPATH"] == "/mine"


@covers("Sandbox.create", evidence="unknown")
def test_an_entrypoint_of_one_empty_word_is_none(daemon):
    base = modal.Image.from_registry(BUSYBOX).entrypoint(["false"])
    sb = daemon.create("echo", "hi", image=base.dockerfile_commands('ENTRYPOINT [""]'))
    assert sb.stdout.read() == "hi\n"
