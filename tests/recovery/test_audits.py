"""Audits under default settings, and state that a script sets from the step."""

import launching
import pytest
from launching import JOBS, results_in, wait_for

import rankguard

long = pytest.mark.long
JOB = JOBS / "audited.py"
TORCH_JOB = JOBS / "set_rate.py"
SAVING = ["--checkpoint_dir=saved", "--checkpoint_every=3", "--checkpoint_keep=99"]


def saved_arrays(folder):
    """By step."""
    arrays = {}
    for path in folder.glob("saved/step_*"):
        state = rankguard.load(path)
        found = (state["weights"], state["optimizer"]["speed"], state["table"])
        arrays[int(path.name.removeprefix("step_").partition(".")[0])] = [array.tobytes() for array in found]
    return arrays


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The run of a habit with no fault and no audit."""
    runs = {}

    def run_of(ranks, habit):
        if (ranks, habit) not in runs:
            flags = [f"--worker_num={ranks}", "--no_preload", "--audit_every=off", *SAVING, "--checkpoint_every=1"]
            runs[ranks, habit] = launching.start(tmp_path_factory.mktemp("unbroken"), *flags, JOB, habit).wait()
        return runs[ranks, habit].assert_finished()

    return run_of


@pytest.fixture
def train(launch, unbroken):
    """Asserts that the results, and every checkpoint, are those of an unbroken run."""

    def run_habit(ranks, habit, *faults, flags=(), **variables):
        run = launch(f"--worker_num={ranks}", "--no_preload", *flags, JOB, habit, faults=faults, **variables)
        clean = unbroken(ranks, habit)
        assert results_in(run.assert_finished().folder, "audited") == results_in(clean.folder, "audited")
        assert saved_arrays(run.folder).items() <= saved_arrays(clean.folder).items()
        return run

    return run_habit


@pytest.mark.parametrize(
    ("ranks", "item", "step", "flags", "culprit"),
    [
        (3, "weights", 10, SAVING, 1),
        (2, "speed", 10, ["--checkpoint_dir=saved"], None),
        pytest.param(3, "table", 10, SAVING, 1, marks=long),
        pytest.param(3, "speed", 5, [], 1, marks=long),
        pytest.param(3, "speed", 1, [], 1, marks=long),
        pytest.param(3, "weights", 10, ["--snapshot_every=off"], 1, marks=long),
    ],
    ids=["periodic", "final", "constant data", "at a power of two", "first steps", "no snapshots"],
)
def test_a_flipped_bit_is_undone_and_never_saved(train, ranks, item, step, flags, culprit):
    run = train(ranks, "set", (item, 1, "flip", step), flags=flags)
    assert run.blamed() == [("result", culprit)]
    assert (14 in saved_arrays(run.folder)) == ("--checkpoint_dir=saved" in flags)


def test_a_flipped_bit_in_a_setting_is_undone_with_no_majority(train):
    run = train(2, "plain", ("rate", 0, "flip", 9), flags=SAVING)
    assert (run.blamed(), run.recoveries()[0][1], run.saved_steps()[-1]) == ([("result", None)], 9, 14)


@long
def test_a_setting_that_differs_again_in_the_redo_is_the_scripts(train):
    run = train(2, "own rate", flags=["--snapshot_every=3"])
    assert run.blamed() == [("result", None)]
    assert any("'optimizer' has come to differ" in warning for warning in run.warnings())


@long
def test_a_second_flip_after_the_first_is_undone_too(train):
    run = train(3, "set", ("speed", 1, "flip", 5), ("speed", 2, "flip", 10))
    assert run.blamed() == [("result", 1), ("result", 2)]


@long
def test_a_flip_that_comes_back_ends_the_job_and_is_not_saved(launch, unbroken):
    faults = [("speed", 0, "flip", 10)] * 2
    run = launch("--worker_num=2", "--no_preload", *SAVING, JOB, "set", faults=faults)
    assert (run.code, max(run.saved_steps())) == (1, 9)
    assert saved_arrays(run.folder).items() <= saved_arrays(unbroken(2, "set").folder).items()


@pytest.mark.parametrize("verb", ["SIGTERM", pytest.param("save", marks=long), pytest.param("stop", marks=long)])
def test_a_save_on_request_has_no_flipped_bit(start, unbroken, verb):
    faults = [("speed", 0, "flip", 9), ("hold", 0, "top", 10)]
    flags = ["--worker_num=2", "--no_preload", "--checkpoint_dir=saved", "--snapshot_every=4"]
    run = start(*flags, JOB, "set", faults=faults)
    wait_for((run.folder / "injected_1").exists)
    command = run.process.terminate() if verb == "SIGTERM" else run.command(verb, "--log_dir=logs")
    wait_for(lambda: "asked to" in run.console)
    (run.folder / "go").touch()
    if command:
        command.communicate(timeout=launching.DEADLINE_SECONDS)
    assert run.wait().blamed() == [("result", None)]
    assert saved_arrays(run.folder)
    assert saved_arrays(run.folder).items() <= saved_arrays(unbroken(2, "set").folder).items()


@pytest.mark.parametrize("flags", [[], pytest.param(["--audit_every=4"], marks=long)])
def test_a_kill_in_a_job_of_two_ranks_loses_no_step(train, flags):
    run = train(2, "set", ("exit", 0, "top", 11), flags=flags)
    assert (run.blamed(), run.recoveries()) == ([("exit", 0)], [("replica", 11)])


@pytest.mark.parametrize(
    ("ranks", "habit"),
    [(2, "local"), (2, "records"), *(pytest.param(3, habit, marks=long) for habit in ("local", "records", "break"))],
)
def test_ranks_that_differ_by_the_scripts_doing_raise_no_alarm(launch, ranks, habit):
    run = launch(f"--worker_num={ranks}", "--no_preload", *SAVING, JOB, habit).assert_finished()
    assert (run.blamed(), run.saved_steps()[-1]) == ([], 12 if habit == "break" else 14)


@long
def test_a_difference_that_comes_back_in_the_redo_is_the_scripts(launch):
    run = launch("--worker_num=3", "--no_preload", JOB, "one rank").assert_finished()
    assert run.blamed() == [("result", 0)]
    assert any("'optimizer' has come to differ" in warning for warning in run.warnings())


@pytest.mark.parametrize("flags", [["--snapshot_every=1"], pytest.param(["--audit_every=1"], marks=long)])
def test_values_set_from_the_step_cost_a_recovery_nothing(train, flags):
    run = train(2, "set", ("user", 0, "top", 6), flags=flags)
    assert (run.blamed(), run.recoveries(), run.warnings()) == ([("user", 0)], [("own", 6)], [])


@long
def test_with_audits_off_the_culprit_overwrites_no_healthy_rank(train):
    run = train(2, "set", ("user", 0, "top", 6), RANKGUARD_MODES="ARF:1")
    assert run.recoveries()[0][1] == 6
    assert not any("on rank 1 differed" in warning for warning in run.warnings())


@long
def test_torch_through_a_mistake_a_kill_and_a_flip(launch):
    faults = [("user", 0, "top", 5), ("exit", 1, "top", 7), ("flip", 1, "top", 10)]
    faulty = launch("--worker_num=2", TORCH_JOB, 14, faults=faults).assert_finished()
    clean = launch("--worker_num=2", TORCH_JOB, 14).assert_finished()
    assert (faulty.blamed(), faulty.warnings()) == ([("user", 0), ("exit", 1), ("result", None)], [])
    assert faulty.recoveries()[:2] == [("own", 5), ("replica", 7)]
    assert results_in(faulty.folder, "set_rate") == results_in(clean.folder, "set_rate")


@pytest.mark.long
def test_a_layer_that_is_unfrozen_under_ddp_is_noticed_before_the_next_fault(launch, script):
    source = """
        import torch, rankguard

        @rankguard.resilient
        def train(job):
            net = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 1))
            model = torch.nn.parallel.DistributedDataParallel(net)
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            job.protect(model=model, optimizer=optimizer)
            for step in job.steps(14):
                net[0].requires_grad_(step >= 9)
                loss = model(torch.full((2, 4), job.rank + 1.0)).mean()
                loss.backward()
                with job.update(loss):
                    optimizer.step()
                    optimizer.zero_grad()

        train()
    """
    run = launch("--worker_num=2", "--inject=exit:1:11", script(source)).assert_finished()
    assert run.events("recovered")[-1]["inexact"] == ["model"], run.console
