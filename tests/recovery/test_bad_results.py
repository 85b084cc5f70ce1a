"""Bad results and silent corruption."""

import pytest
from launching import JOBS

import rankguard

long = pytest.mark.long
SKIPPER = """
    import sys, torch, rankguard

    @rankguard.resilient
    def train(job):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.Adam(model.parameters())
        job.protect(model=model, optimizer=optimizer)
        for step, x in job.batches([1.0, 2.0, 3.0, "nan" if job.rank else 4.0, 5.0, 6.0]):
            if step == 3 and "by hand" in sys.argv:
                continue
            if x == "nan" and "raise" in sys.argv:
                raise rankguard.ResultError
            loss = model(torch.tensor([float(x)]) + torch.rand(1)).square().sum()
            loss.backward()
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()
        print(model.module.weight.item().hex())

    train()
"""


@pytest.mark.parametrize(
    ("fault", "flags", "modes", "rolled_back_to"),
    [
        (("nan", 2, "nan", 17), [], "{TRE:2,TRE_SNAPSHOT_STEPS:7}", ("snapshot", 14)),
        pytest.param(
            ("result", 2, "vote", 17),
            ["--checkpoint_every=10", "--snapshot_every=1"],
            "{TRE:1}",
            ("checkpoint", 10),
            marks=long,
        ),
    ],
)
def test_a_bad_result_is_redone_and_then_rolled_back(train, fault, flags, modes, rolled_back_to):
    run = train("standard", fault, fault, flags=flags, MS_ENABLE_TFT=modes)
    assert (run.blamed(), run.started()) == ([("result", 2)] * 2, [0, 1, 2, 3])
    assert run.recoveries() == [("own", 17), rolled_back_to]


@long
def test_a_batch_that_fails_every_time_stops_the_job_unless_it_may_be_skipped(launch, script):
    flags = ["--worker_num=2", "--snapshot_every=2"]
    stopped = launch(*flags, script(SKIPPER))
    assert (stopped.code, stopped.blamed(), stopped.saved_steps()) == (1, [("result", 1)] * 3, [3])
    skipped = launch(*flags, "--max_skipped_batches=1", script(SKIPPER), "raise").assert_finished()
    assert [event["step"] for event in skipped.events("batch_skipped")] == [3]
    *cut_short, weight = skipped.log(0).splitlines(keepends=True)
    assert all(line.startswith("rankguard: step 3 was cut short: ") for line in cut_short)
    assert weight == launch(*flags, script(SKIPPER), "by hand").assert_finished().log(0)


@long
def test_a_spike(train):
    run = train("standard", ("spike", 3, "spike", 20), flags=["--spike_factor=50"])
    assert [(event["rank"], event["step"]) for event in run.events("spike")] == [(3, 20)]
    assert (run.blamed(), run.recoveries()) == ([("result", 3)], [("own", 20)])


@long
def test_weights_that_turn_nan_before_a_save_are_never_saved(train, tmp_path):
    flags = [
        f"--checkpoint_dir={tmp_path / 'saved'}",
        "--checkpoint_every=10",
        "--checkpoint_keep=9",
        "--snapshot_every=off",
    ]
    run = train("standard", *(("nan_weight", rank, "update", 19) for rank in range(4)), flags=flags)
    assert (run.recoveries()[-1], run.saved_steps()) == (("snapshot", 10), [10, 20, 30, 40, 40])
    assert "is not finite after 20 steps" in run.events("checkpoint_failed")[0]["message"]
    for checkpoint in (tmp_path / "saved").glob("step_*"):
        assert all(tensor.isfinite().all() for tensor in rankguard.load(checkpoint)["model"].values())


@pytest.mark.parametrize(
    ("faults", "item", "step"),
    [
        ([("flip", 2, "top", 13)], "'model'", 10),
        pytest.param([("flip_moment", 0, "top", 13)], "'optimizer'", 10, marks=long),
        pytest.param([("flip", 3, "top", 37)], "'model'", 30, marks=long),
    ],
    ids=["weight", "moment", "before the end"],
)
def test_one_flipped_bit_is_found_and_undone(train, faults, item, step):
    run = train("standard", *faults, flags=[f"--audit_every={10 if step == 10 else 15}"])
    assert (run.blamed(), run.recoveries()) == ([("result", faults[0][1])], [("snapshot", step)])
    assert item in run.events("fault")[0]["message"]


@long
def test_corrupt_state_is_not_donated(train):
    run = train("standard", ("flip", 2, "top", 12), ("exit", 1, "top", 15), flags=["--audit_every=10"])
    assert (run.blamed(), run.recoveries()) == ([("exit", 1)], [("snapshot", 10)])


@long
def test_two_replicas_name_no_culprit(launch):
    flags = ["--worker_num=2", "--audit_every=10", JOBS / "protected.py", "standard"]
    faulty = launch(*flags, faults=[("flip", 0, "top", 13)]).assert_finished()
    clean = launch(*flags).assert_finished()
    assert (faulty.blamed(), faulty.recoveries()) == ([("result", None)], [("snapshot", 10)])
    assert "no culprit is known" in faulty.console
    assert len({(run.folder / "result_standard_0.json").read_text() for run in (faulty, clean)}) == 1
