"""Scripts that form and destroy their process groups themselves."""

import subprocess
import sys

import pytest
from launching import JOBS, environment_for, json_lines, results_in, torchrun

SCRIPT = JOBS / "own_groups.py"


def assert_alike(folder, ranks=2):
    results = results_in(folder, "own_groups")
    assert len(results) == ranks
    assert all(result == results[0] for result in results)
    assert [entry["initialized"] for entry in json_lines(folder / "trace.jsonl")] == [False] * ranks
    return results[0]


def test_the_function_may_form_and_destroy_its_groups(launch, tmp_path):
    faults = [("user", 0, "step", 2), ("exit", 1, "step", 4), ("exit", 0, "before_destroy", None)]
    run = launch("--worker_num=2", "--checkpoint_dir=saved", SCRIPT, "inside", faults=faults).assert_finished()
    assert run.blamed() == [("user", 0), ("exit", 1), ("exit", 0)]
    assert run.saved_steps()[-1] == 6
    (tmp_path / "plain").mkdir()
    torchrun(tmp_path / "plain", 2, SCRIPT, "inside")
    assert assert_alike(run.folder) == assert_alike(tmp_path / "plain")


@pytest.mark.long
@pytest.mark.parametrize("place", ["inside", "before"])
def test_under_plain_python_too(tmp_path, place):
    environment = environment_for(tmp_path, GLOO_SOCKET_IFNAME="lo", MASTER_PORT="0")
    subprocess.run([sys.executable, SCRIPT, place], env=environment, check=True, timeout=120)
    assert_alike(tmp_path, ranks=1)


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--no_preload"]])
def test_the_group_may_be_formed_before_the_function_and_destroyed_after_it(launch, tmp_path, flags):
    faults = [("exit", 0, "step", 2), ("exit", 1, "step", 4)]
    run = launch("--worker_num=2", *flags, SCRIPT, "before", faults=faults).assert_finished()
    assert run.recoveries() == [("replica", 2), ("replica", 4)]
    (tmp_path / "plain").mkdir()
    torchrun(tmp_path / "plain", 2, SCRIPT, "before")
    assert assert_alike(run.folder) == assert_alike(tmp_path / "plain")


@pytest.mark.long
@pytest.mark.parametrize(
    ("habit", "cause"), [("all_reduce", "runs a collective (gloo:all_reduce)"), ("new_group", "makes a process group")]
)
def test_what_needs_peers_before_the_function_is_refused(launch, habit, cause):
    run = launch("--worker_num=2", SCRIPT, "before", habit)
    assert (run.code, run.recoveries()) == (1, [])
    assert f"the script {cause}" in run.verdict_line("cause")


@pytest.mark.jax
def test_a_jax_function_may_initialize_and_shut_down(launch, script):
    source = """
        import jax, rankguard

        @rankguard.resilient(framework="jax")
        def train(job):
            jax.distributed.initialize("127.0.0.1:1", job.world_size, job.rank, cluster_detection_method="deactivate")
            state = job.protect(total=jax.numpy.zeros(2))
            for _ in job.steps(4):
                total = state.total + 1
                with job.update():
                    state.total = total
            assert state.total.tolist() == [4, 4]
            jax.distributed.shutdown()

        train()
    """
    run = launch("--worker_num=2", "--inject=exit:1:2", script(source)).assert_finished()
    assert run.recoveries() == [("replica", 2)]
