"""The faults of tests/recovery/test_nccl.py over real NCCL. The test backend shows that these have no plain bugs."""

import functools

import fake_nccl
import launching
import pytest
import torch
from launching import JOBS, results_in


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("real", marks=pytest.mark.gpu),
        pytest.param("fake", marks=[pytest.mark.nccl, pytest.mark.long]),
    ],
)
def run_job(request):
    if request.param == "real":
        request.getfixturevalue("cuda")
    variables = fake_nccl.variables() if request.param == "fake" else {}

    def run(folder, ranks, words, *faults, flags=()):
        if request.param == "real" and ranks > torch.cuda.device_count():
            pytest.skip("it needs two GPUs")
        arguments = [f"--worker_num={ranks}", "--snapshot_every=2", *flags, JOBS / "nccl_on_devices.py", *words.split()]
        return launching.start(folder, *arguments, faults=faults, **variables).wait().assert_finished()

    return run


@pytest.fixture(scope="module")
def unbroken(run_job, tmp_path_factory):
    return functools.cache(lambda *job: results_in(run_job(tmp_path_factory.mktemp("unbroken"), *job).folder, "nccl"))


@pytest.mark.parametrize(
    ("ranks", "words", "fault", "recovery"),
    [
        (1, "ddp graph", ("communication", 0, "collectives", 5), ("own", 5)),
        (2, "ddp plain", ("exit", 0, "collectives", 5), ("replica", 5)),
        (2, "ddp plain", ("sleep", 1, "collectives", 5), ("replica", 5)),
        (2, "ddp send", ("exit", 1, "update", 5), ("replica", 5)),
        (2, "ddp graph", ("exit", 1, "update", 5), ("replica", 5)),
        (2, "fsdp plain", ("communication", 1, "collectives", 5), ("own", 5)),
        (2, "fsdp plain", ("exit", 1, "collectives", 5), ("snapshot", 4)),
    ],
)
def test_only_the_culprit_is_blamed_or_replaced(run_job, unbroken, tmp_path, ranks, words, fault, recovery):
    kind, culprit, *_ = fault
    run = run_job(tmp_path, ranks, words, fault, flags=["--hang_timeout=10"] * (kind == "sleep"))
    assert len(unbroken(ranks, words)) == ranks
    assert results_in(run.folder, "nccl") == unbroken(ranks, words)
    assert run.blamed() == [("hang" if kind == "sleep" else kind, culprit)]
    assert run.recoveries() == [recovery]
    assert run.started()[ranks:] == ([] if kind == "communication" else [culprit])
