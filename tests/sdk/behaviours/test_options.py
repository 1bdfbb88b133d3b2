"""Nothing is silently ignored: an option that is not honoured is warned about or refused."""

import modal
import pytest
from modal.exception import ConflictError, Error

from support import refuses, sdk, sh, warns

GPU = "--ignore-gpu"


def refused(since: str, message: str, **option):
    (name,) = option
    marks = [sdk(since=since), refuses(f"Sandbox.create({name}=)")]
    return pytest.param(option, message, marks=marks, id=name)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        refused("1.3", GPU, gpu="T4"),
        refused("1.7", GPU, gpu=["H100", "A100"]),
        refused("1.3", "(?i)memory snapshot", _experimental_enable_snapshot=True),
        refused("1.7", "(?i)persistent", _experimental_persistent=True),
        refused("1.4", "OIDC", include_oidc_identity_token=True),
        refused("1.3", "(?i)prox(y|ies)", proxy=modal.Proxy.from_name("egress")),
    ],
)
def test_what_sandlot_cannot_do_is_refused_by_name(daemon, create, option, message):
    with pytest.raises(Error, match=message):
        create(**option)
    assert list(modal.Sandbox.list(app_id=daemon.app().app_id)) == []


@refuses("CloudBucketMount")
def test_a_cloud_bucket_is_refused_by_name(create):
    with pytest.raises(Error, match="(?i)bucket"):
        create(volumes={"/bucket": modal.CloudBucketMount("bucket")})


@refuses("Sandbox._experimental_snapshot", "Sandbox._experimental_from_snapshot")
def test_memory_snapshots_are_refused_by_name(api, sb):
    with pytest.raises(Error, match="(?i)memory snapshot"):
        sb._experimental_snapshot()
    with pytest.raises(Error, match="(?i)memory snapshot"):
        api.Sandbox._experimental_from_snapshot(modal.SandboxSnapshot.from_id("sn-1"))
    assert sh(sb, "echo alive").out == "alive\n"


@sdk(since="1.7")
@refuses("Sandbox._experimental_pause", "Sandbox._experimental_resume")
@pytest.mark.parametrize("call", ["_experimental_pause", "_experimental_resume"])
def test_pausing_is_refused_by_name(api, call):
    with pytest.raises(Error, match="sandlot does not support persistent"):
        getattr(api.Sandbox.from_id("sx-" + "0" * 22), call)()


@sdk(before="1.6")
@refuses("Sandbox.open")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_legacy_file_calls_are_refused_as_on_modal(sb):
    with pytest.raises(ConflictError, match="legacy Sandbox filesystem API is no longer supported"):
        sb.open("/tmp/file", "w")


def warned(since: str, **option):
    (name,) = option
    marks = [sdk(since=since), warns(f"Sandbox.create({name}=)")]
    return pytest.param(option, marks=marks, id=name)


@pytest.mark.parametrize(
    "option",
    [
        warned("1.3", region="us-east-1"),
        warned("1.3", cloud="aws"),
        warned("1.3", verbose=True),
        warned("1.3", custom_domain="example.test"),
        warned("1.3", experimental_options={"made_up": True}),
        warned("1.7", runtime="vm"),
    ],
)
def test_an_option_with_no_local_meaning_is_warned_about_once(host, option):
    script = f"""
        import modal
        app = modal.App.lookup("warned", create_if_missing=True)
        image = modal.Image.from_registry("test-busybox")
        for options in ({{}}, {option}, {option}):
            sb = modal.Sandbox.create("echo", "ran", app=app, image=image, **options)
            print(sb.stdout.read(), end="")
    """
    (name,) = option
    _, out, err = host.run_python(script)
    assert out == "ran\n" * 3
    assert len([line for line in err.splitlines() if name in line and "arning" in line]) == 1, err
