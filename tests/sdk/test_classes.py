"""Classes, generators, concurrent inputs and batches."""

import modal
import pytest
from modal.exception import FunctionTimeoutError, InvalidError, NotFoundError, RemoteError

from support import covers, sdk, unique, wait_until
from support.functions import containers_of, load, running

pytestmark = sdk(since="1.4.3")


@pytest.fixture(scope="module")
def running_app(shared_python_daemon):
    with running(shared_python_daemon, "sample_classes") as module:
        yield module


@pytest.fixture
def app(running_app, python_daemon):
    return running_app


def record_of(daemon, task_id):
    return daemon.explain(task_id.replace("ta-", "sb-"))


@covers("App.cls", "method", "enter", "parameter", evidence="sdk docs")
def test_each_set_of_parameters_has_containers_of_its_own(app):
    name, total, task = app.Counter(name="a", step=2).add.remote()
    assert (name, total) == ("a", 102)
    assert app.Counter(step=2, name="a").add.remote() == ("a", 104, task)
    assert list(app.Counter(name="a", step=2).count.remote_gen(5)) == [0, 2, 4]
    name, total, other = app.Counter().add.remote()
    assert (name, total) == ("plain", 101) and other != task
    assert app.Counter(name="plain").add.remote() == ("plain", 102, other)


@pytest.mark.slow
def test_a_method_can_call_its_own_class(app):
    assert app.Counter(name="outer").ask.remote("inner") == "inner"
    with pytest.raises(InvalidError, match="64 KiB"):
        app.Counter(name="x" * 70_000).add.remote()


@pytest.mark.slow
def test_an_exception_in_enter_reaches_the_caller(app):
    with pytest.raises(KeyError, match="no model"):
        app.Broken().run.remote()


@pytest.mark.slow
@covers("Cls.with_options", "exit", evidence="sdk docs")
def test_options_make_a_variant_whose_exit_runs_when_it_idles_out(app, python_daemon):
    variables = {"COLOUR": "blue", "EXIT_SECONDS": "2.5"}
    options = {"secrets": [modal.Secret.from_dict(variables)], "memory": (128, 512)}
    variant = app.Counter.with_options(scaledown_window=5, **options)
    colour, task = variant(name="v").colour.remote()
    assert colour == "blue"
    python_daemon.advance("6s")
    assert (
        wait_until(lambda: record_of(python_daemon, task)["termination_reason"]) == "idle_timeout"
    )
    record = record_of(python_daemon, task)
    assert record["main"]["stdout_end"] == "v leaves at 100\n"
    assert record["memory_limit_bytes"] == 512 << 20
    assert app.Counter(name="v").colour.remote()[0] == "red"


@pytest.mark.slow
@covers("Cls.from_name", evidence="sdk docs")
def test_a_deploy_replaces_the_code_of_every_instance(python_daemon):
    name = unique()

    def deploy(version):
        source = f"""
            import modal
            app = modal.App({name!r})

            @app.cls()
            class Model:
                size: int = modal.parameter()

                @modal.method()
                def describe(self):
                    return {version!r}, self.size
        """
        python_daemon.modal("deploy", python_daemon.host.write("model.py", source))

    deploy("first")
    model = modal.Cls.from_name(name, "Model")(size=7)
    assert model.describe.remote() == ("first", 7)
    deploy("second")
    assert model.describe.remote() == ("second", 7)
    with pytest.raises(NotFoundError, match="no class 'Other'"):
        modal.Cls.from_name(name, "Other").hydrate()
    with pytest.raises(NotFoundError, match=r"Cls\.from_name"):
        modal.Function.from_name(name, "Model").hydrate()
    python_daemon.modal("app", "stop", "--yes", name)


@pytest.mark.slow
def test_exit_runs_when_modal_run_ends(python_daemon):
    program = load("sample_classes").__file__
    out = python_daemon.modal("run", f"{program}::Counter.add", "--name", "cli").out
    assert "cli leaves at 101" in out


@covers("Function.remote_gen", evidence="sdk docs")
def test_a_generator_streams_values_of_any_size_and_then_its_exception(app):
    sizes = [0, 1, 3 << 20, *[1 << 20] * 30, *range(500)]
    assert [len(value) for value in app.produce.remote_gen(sizes)] == sizes
    assert list(app.produce.remote_gen([])) == []
    with pytest.raises(ValueError, match="ran dry"):
        list(app.produce.remote_gen([1], then="raise"))
    assert next(app.produce.remote_gen([2], then="wait")) == bytes(2)


@covers("concurrent", evidence="sdk docs")
def test_inputs_share_a_container_up_to_max_inputs(app):
    assert len(set(app.meet.starmap([(unique(), 4)] * 4))) == 1


@pytest.mark.slow
def test_a_cancelled_or_late_input_leaves_its_neighbours_running(app, python_daemon):
    group = unique()

    def await_running(count):
        wait_until(lambda: app.meet.get_current_stats().num_running_inputs == count)

    late = app.meet.spawn(unique(), 2)
    await_running(1)
    python_daemon.advance("400s")
    cancelled, neighbour = app.meet.spawn(unique(), 2), app.meet.spawn(group, 2)
    await_running(3)
    cancelled.cancel()
    with pytest.raises(RemoteError, match="cancelled"):
        cancelled.get()
    assert app.meet.remote(group, 2) == neighbour.get()

    survivor = app.meet.spawn(unique(), 2)
    await_running(2)
    python_daemon.advance("201s")
    with pytest.raises(FunctionTimeoutError):
        late.get()
    assert record_of(python_daemon, neighbour.get())["termination_reason"] is None
    survivor.cancel()


@covers("batched", evidence="sdk docs")
def test_a_batch_runs_when_it_is_full_or_has_waited(app, python_daemon):
    calls = [app.batch_of.spawn(item) for item in "abcd"]
    assert [call.get() for call in calls[:3]] == [("a", 3), ("b", 3), ("c", 3)]
    assert app.batch_of.get_current_stats().backlog == 1
    python_daemon.advance("601s")
    assert calls[3].get() == ("d", 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*update_autoscaler")
@covers("Function.update_autoscaler", "Function.get_current_stats", evidence="sdk docs")
def test_min_containers_stay_and_are_replaced(python_daemon):
    app = modal.App()
    warm = app.function(name="warm", serialized=True, min_containers=1)(lambda: None)

    def ready():
        wait_until(lambda: warm.get_current_stats().input_headroom == 1, "a warm container")
        (alive,) = [each for each in containers_of(python_daemon, warm) if not each["ended_at"]]
        return alive["id"]

    with app.run():
        first = ready()
        python_daemon.advance("1h")
        assert ready() == first
        python_daemon.cli("kill", first, "--reason", "preempted")
        wait_until(lambda: len(containers_of(python_daemon, warm)) == 2)
        assert ready() != first
        warm.update_autoscaler(min_containers=0)
        python_daemon.advance("61s")
        wait_until(lambda: warm.get_current_stats().num_total_runners == 0)
