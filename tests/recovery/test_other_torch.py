"""Jobs under a version of torch that is not tested."""

from importlib.metadata import distribution

import pytest
from launching import JOBS, results_in, with_path

SCRIPT = JOBS / "other_torch.py"
TOO_NEW = "torch 2.99.0.dev20300101 is newer than expected"
long = pytest.mark.long


def warnings_in(run):
    return [text.partition(":")[0] for text in run.warnings()]


@pytest.mark.parametrize("wording", ["backward", pytest.param("collective", marks=long)])
def test_a_link_error_with_a_new_text_is_never_the_scripts(launch, wording):
    """Two cuts in one step would end the job, if they were taken for an error of the script."""
    faults = [("cut", 1, "top", 3), ("cut", 1, "top", 3), ("exit", 0, "top", 5)]
    variables = {"TEST_WORDING": wording, "TEST_VERSION": "2.99.0.dev20300101+cpu"}
    run = launch("--worker_num=2", SCRIPT, faults=faults, **variables).assert_finished()
    assert [kind for kind, _ in run.blamed()] == ["communication", "communication", "exit"], run.console
    assert "carrier pigeon" in run.events("fault")[0]["message"]
    assert warnings_in(run) == [TOO_NEW]
    clean = launch("--worker_num=2", SCRIPT, TEST_WORDING=wording).assert_finished()
    assert results_in(run.folder, "other") == results_in(clean.folder, "other") != []
    assert clean.warnings() == []
    assert "FlightRecorder" not in clean.console


@long
def test_a_wrong_shape_in_a_collective_is_the_scripts_error_and_the_verdict_names_the_version(launch):
    run = launch("--worker_num=2", SCRIPT, "wrong_shape", TEST_VERSION="2.99.0.dev20300101")
    assert (run.code, run.blamed()) == (1, [("user", 1)] * 2), run.console
    assert "invalid tensor size" in run.verdict_line("cause")
    assert "dist.all_gather([torch.ones(3)]" in run.verdict
    assert run.verdict_line("note").startswith(TOO_NEW)


@long
@pytest.mark.parametrize(
    "name",
    ["torch.nn.modules.module._IncompatibleKeys", "torch.distributed.distributed_c10d._unregister_process_group"],
)
def test_a_private_name_that_torch_lacks_is_put_down_to_its_version(launch, script, name):
    path = script(f"""
        import rankguard, torch
        del {name}
        torch.__version__ = "2.99.0+cpu"
        rankguard.resilient(lambda job: list(job.steps(2)))()
    """)
    run = launch("--no_preload", path)
    assert (run.code, run.blamed()) == (1, [("version", 0)]), run.console
    assert name.rpartition(".")[2] in run.verdict_line("cause")
    assert "torch 2.99.0+cpu lacks" in run.verdict_line("hint")
    assert "error in the script" not in run.console


@long
def test_a_script_without_the_api_is_warned_too_and_its_bystanders_are_not_blamed(launch, script, tmp_path):
    (metadata := tmp_path / "site/torch-2.99.0.dev20300101.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: torch\nVersion: 2.99.0.dev20300101\n")
    # A newer torch finds its backends by these.
    (metadata / "entry_points.txt").write_text(distribution("torch").read_text("entry_points.txt"))
    path = script("""
        import atexit, os, time, torch, torch.distributed as dist
        wait = dist.Work.wait

        def reworded(work):
            try:
                return wait(work)
            except RuntimeError:
                pass
            raise RuntimeError("the carrier pigeon did not arrive")

        dist.Work.wait = reworded
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            atexit.register(time.sleep, 600)  # so that the bystander exits first
            atexit.register(dist.destroy_process_group)
            raise KeyError("the first cause")
        dist.all_reduce(torch.ones(1))
    """)
    run = launch("--worker_num=2", path, PYTHONPATH=with_path(metadata.parent))
    assert (run.code, run.blamed()) == (1, [("user", 1)]), run.console
    assert "carrier pigeon" in run.log(0)
    assert run.verdict_line("others") == "rank 0 only stood by"
    assert warnings_in(run) == [TOO_NEW]
    assert run.verdict_line("note").startswith(TOO_NEW)
