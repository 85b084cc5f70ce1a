"""What is particular to JAX. The tests that are marked `on_torch_and_jax` run over this adapter too."""

import json
import os
import random
import shutil
import signal

import jax.numpy as jnp
import numpy as np
import pytest
from launching import JOBS, plain_jax, results_in, wait_for

import rankguard

more = pytest.mark.jax
EVERY_STEP = "--snapshot_every=1"
FAULTS = [("exit", 0, "top", 3), ("communication", 2, "vote", 5), ("device", 3, "vote", 7), ("exit", 1, "update", 9)]


@pytest.fixture
def adapter():
    return "jax"


def steps_lost(run):
    return [event["steps_lost"] for event in run.events("recovered")]


@pytest.mark.parametrize("name", ["grid", "nnx_with_grain", "nnx_objects", "trace_with_devices"])
@more
def test_with_a_live_replica_no_step_is_lost_and_survivors_keep_their_process(train, name):
    run = train(name, *FAULTS, flags=["--snapshot_every=off"])
    assert (run.blamed(), run.started()[4:]) == ([(kind, rank) for kind, rank, _, _ in FAULTS], [0, 1])
    assert run.recoveries() == [("replica", 3), ("own", 5), ("replica", 7), ("replica", 10)]
    assert run.warnings() == []


@more
@pytest.mark.ci
def test_fully_sharded_state_loses_at_most_one_step(train):
    run = train("sharded", *FAULTS, flags=[EVERY_STEP])
    assert [source for source, _ in run.recoveries()] == ["snapshot", "own", "snapshot", "snapshot"]
    assert max(steps_lost(run)) <= 1 and run.started()[4:] == [0, 1]


@more
def test_state_that_the_step_shards_is_never_repaired_as_if_it_were_replicated(train):
    run = train("sharded_by_the_step", ("exit", 1, "update", 0), ("exit", 2, "top", 1), *FAULTS, flags=[EVERY_STEP])
    assert max(steps_lost(run)) <= 1 and run.recoveries()[3] == ("own", 5)


@more
def test_a_step_that_has_donated_its_inputs_goes_back_to_a_snapshot(train):
    run = train("donating", ("exit", 1, "vote", 6), ("user", 2, "vote", 9), flags=["--snapshot_every=4"])
    assert run.recoveries() == [("snapshot", 4), ("snapshot", 8)]
    (warning,) = run.warnings()
    assert "donates" in warning


@more
def test_work_that_fails_after_it_was_assigned_is_not_committed(train):
    run = train(
        "collective_in_update", ("exit", 0, "update", 1), ("exit", 2, "update", 7), flags=["--snapshot_every=off"]
    )
    assert run.recoveries() == [("replica", 1), ("replica", 7)]


@more
def test_errors_that_leave_dispatched_work_behind(train):
    """Now and then that work is in a wait which cutting the sockets does not end."""
    run = train("standard", *[("device", step % 4, "backward", step) for step in range(2, 40)])
    assert (steps_lost(run), run.started(), run.warnings()) == ([0] * 38, [0, 1, 2, 3], [])


@more
@pytest.mark.ci
def test_replacing_processes_as_on_accelerators(train):
    run = train("sharded", *FAULTS[:2], flags=[EVERY_STEP], RANKGUARD_JAX_RECOVERY="replace")
    assert run.blamed() == [("exit", 0), ("communication", 2)]
    assert (run.recoveries(), sorted(run.started())) == ([("snapshot", 3), ("snapshot", 5)], sorted([0, 1, 2, 3] * 3))
    assert run.warnings() == [] and "Traceback" not in run.log(1)


@more
def test_a_version_that_lacks_private_api_replaces_processes_and_says_so_once(launch, script, reference):
    path = script(f"""
        import runpy, sys
        import jax._src.api

        del jax._src.api.clear_backends
        sys.path.insert(0, "{JOBS}")
        runpy.run_path("{JOBS / "jax_protected.py"}")
        jax.distributed.shutdown()  # JAX's own exit handler needs what was deleted
    """)
    run = launch("--worker_num=4", EVERY_STEP, path, "replicated", faults=FAULTS[:1]).assert_finished()
    assert results_in(run.folder, "replicated") == reference("replicated")
    assert (run.blamed(), run.recoveries()) == ([("exit", 0)], [("snapshot", 3)])
    (warning,) = run.warnings()
    assert "lacks jax._src.api:clear_backends" in warning


@more
@pytest.mark.parametrize("function", ["new_client", "get_backend"])
def test_a_death_while_the_group_forms(launch, script, reference, function):
    path = script(f"""
        import runpy, sys
        import jax

        sys.path.insert(0, "{JOBS}")
        import faults

        def inject(frame, event, _):
            if event == "call" and frame.f_code.co_name == "{function}" and "jax" in frame.f_code.co_filename:
                (faults.OUT / "injected_0").exists() and faults.at("forming")

        sys.setprofile(inject)
        runpy.run_path("{JOBS / "jax_protected.py"}")
    """)
    faults = [("exit", 2, "vote", 5), ("exit", 2, "forming", None)]
    flags = ["--worker_num=4", "--snapshot_every=off", "--no_standby"]  # a standby would join inside `inject`
    run = launch(*flags, path, "replicated", faults=faults).assert_finished()
    assert results_in(run.folder, "replicated") == reference("replicated")
    assert (run.blamed(), run.recoveries()) == ([("exit", 2)] * 2, [("replica", 5)])


@more
def test_the_coordination_service_may_die_too(begin, reference):
    run = begin(faults=[("hold", 0, "top", 3), ("exit", 1, "vote", 5)])
    wait_for((run.folder / "injected_0").exists)
    (service,) = [
        process
        for process in run.descendants()
        if "rankguard.worker.frameworks.jax.coordination_service" in process.cmdline()
    ]
    service.kill()
    (run.folder / "go").touch()
    assert results_in(run.wait().assert_finished().folder, "standard") == reference("standard")
    assert (run.blamed(), run.started()[4:]) == ([("exit", 1)], [1])


@more
@pytest.mark.ci
def test_a_bad_result_and_a_flipped_bit(train):
    faults = [("nan", 2, "nan", 7), ("nan", 2, "nan", 7), ("flip", 1, "flip_top", 13)]
    run = train("standard", *faults, flags=["--audit_every=5", "--snapshot_every=5"])
    assert run.blamed() == [("result", None), ("result", None), ("result", 1)]  # the loss is a mean over all ranks
    assert run.recoveries() == [("own", 7), ("snapshot", 5), ("snapshot", 10)]


@more
@pytest.mark.parametrize("fault", [("sleep", 2, "forward", 12), ("freeze", 0, "forward", 12)], ids=["stuck", "stopped"])
@pytest.mark.ci
def test_a_hang(train, fault):
    """A stuck process still sends JAX's heartbeats."""
    run = train("standard", fault, flags=["--hang_timeout=5"])
    assert (run.blamed(), run.started()[4:]) == ([("hang", fault[1])], [fault[1]])
    assert "all may be stuck" not in run.events("fault")[0]["message"]


@more
@pytest.mark.ci
def test_the_host_of_the_coordination_service_is_lost(cluster, reference, job):
    cluster.plan(job, "sharded", flags=[EVERY_STEP], faults=[("sleep", 1, "top", 6)])
    first, second = cluster.start_in_order("first", "second")
    cluster.wait_for_fault()
    cluster.kill(first)
    assert cluster.results(second, cluster.start("new", "--node_rank=0")) == reference("sharded")
    assert second.blamed() == [("host", 0)] and second.started().count(2) == 1
    assert second.recoveries()[0] in [("buddy", step) for step in (4, 5, 6)]


@more
def test_a_checkpoint_loads_as_numpy_and_into_other_shardings(launch, job, tmp_path):
    """Each launch loads the last one's state, and saves it from its own shards after a step that changes nothing."""
    folder = tmp_path / "saved"
    before = None
    flags = [f"--checkpoint_dir={folder}", "--checkpoint_every=1", "--checkpoint_keep=99"]
    for index, (name, size, devices) in enumerate([("sharded", 4, 1), ("grid", 2, 2), ("replicated", 1, 1)]):
        variables = {"TEST_STEPS": 2 * index + 2, "TEST_STILL": 2 * index or -1, "JAX_NUM_CPU_DEVICES": devices}
        launch(f"--worker_num={size}", *flags, job, name, **{k: str(v) for k, v in variables.items()}).assert_finished()
        if before:
            np.testing.assert_equal(rankguard.load(folder / f"step_{2 * index + 1:08}"), before)
        before = rankguard.load(folder)
        assert (before["model"]["weights"]["10"].shape, before["model"]["biases"][1].dtype) == ((16, 16), jnp.bfloat16)
    assert before["optimizer"][1][0]["count"] == 4


@more
@pytest.mark.parametrize("variable", ["JAX_PARTITION_INDEX", pytest.param("JAX_SLICE_INDEX", marks=pytest.mark.long)])
def test_joining_sets_all_that_jaxs_own_initialize_does(launch, script, tmp_path, variable):
    path = script("""
        import json, os, sys
        import jax, rankguard
        from jax._src.distributed import global_state

        def record():
            options = {name: value for name, value in jax.config.values.items() if "visible_devices" in name}
            fields = {name: value for name, value in vars(global_state).items() if isinstance(value, int)}
            with open(f"{sys.argv[1]}.{os.environ['RANK']}", "w") as file:
                json.dump(options | fields, file)

        if sys.argv[1].endswith("ours"):
            rankguard.resilient(framework="jax")(lambda job: record())()
        else:
            rank, address = int(os.environ["RANK"]), "127.0.0.1:" + os.environ["MASTER_PORT"]
            settings = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
            jax.distributed.initialize(address, 2, rank, rank, **settings)
            record()
    """)
    for way in ("ours", "theirs"):
        launch("--worker_num=2", path, tmp_path / way, **{variable: "3"}).assert_finished()
    ours, theirs = (json.loads((tmp_path / f"{way}.1").read_text()) for way in ("ours", "theirs"))
    assert ours == theirs and (ours["jax_rocm_visible_devices"], ours["partition_index"]) == ("1", 3)


@more
@pytest.mark.ci
def test_process_indices_need_not_be_the_ranks(launch, script, tmp_path):
    """As on TPUs, where the slice gives them out."""
    path = script("""
        import sys
        import jax, numpy as np, rankguard
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from rankguard.worker.frameworks.jax import private

        new_client, shift = private.new_client, int(sys.argv[2])
        private.new_client = lambda endpoint, rank, size: new_client(endpoint, (rank + shift) % size, size)

        @rankguard.resilient(framework="jax")
        def train(job):
            assert jax.process_index() == (job.rank + shift) % 4
            mesh, whole = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")), np.arange(8)
            halves = jax.make_array_from_callback((8,), NamedSharding(mesh, PartitionSpec("data")), whole.__getitem__)
            state = job.protect(halves=halves)
            for _ in job.steps(int(sys.argv[1])):
                added = state.halves + 10
                with job.update():
                    state.halves = added

        train()
    """)
    flags = ["--worker_num=4", f"--checkpoint_dir={tmp_path / 'saved'}", "--snapshot_every=off"]
    run = launch(*flags, "--inject=exit:0:3", path, 5, 1).assert_finished()
    assert (run.blamed(), steps_lost(run)) == ([("exit", 0)], [0])
    assert "rank 0 got the state of ranks 1, 3" in run.console  # its half from 3, and what all ranks hold from 1
    np.testing.assert_equal(rankguard.load(tmp_path / "saved")["halves"], np.arange(8) + 50)
    (resumed,) = launch(*flags, path, 7, 2).assert_finished().events("resumed")
    assert resumed["step"] == 5
    np.testing.assert_equal(rankguard.load(tmp_path / "saved")["halves"], np.arange(8) + 70)


@more
def test_a_script_that_saves_with_orbax_and_changes_nnx_state_in_place(launch, script):
    path = script("""
        import pathlib, jax, jax.numpy as jnp, orbax.checkpoint as ocp, rankguard
        from flax import nnx

        @rankguard.resilient(framework="jax")
        def train(job):
            everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P())
            graph, first = nnx.split(nnx.Dict(count=nnx.Variable(jax.jit(lambda: 0, out_shardings=everywhere)())))
            state, saver = job.protect(net=first), ocp.StandardCheckpointer()

            def save():
                saver.save(pathlib.Path(f"orbax{job.step}").absolute(), {"count": state.net["count"][...]}, force=True)
                saver.wait_until_finished()

            job.every(save, steps=4)
            for step in job.steps(8):
                net = nnx.merge(graph, state.net)
                net["count"][...] += 1
                if (step, job.generation, job.rank) == (5, 0, 1):
                    raise rankguard.ResultError
                with job.update():
                    state.net = nnx.state(net)
            print("count", state.net["count"][...])

        train()
    """)
    run = launch("--worker_num=2", path).assert_finished()
    assert (run.recoveries(), (run.folder / "orbax8").exists()) == ([("own", 5)], True)
    assert "count 8" in run.log(0)


def test_a_checkpoint_of_format_1_opens_and_resumes(launch, tmp_path):
    folder = shutil.copytree(JOBS.with_name("fixtures") / "jax_checkpoint_v1", tmp_path / "saved")
    np.testing.assert_equal(rankguard.load(folder), {"trace": {"trace": [0, 8, 16, 24]}, "key": [0, 7], "seen": 3})
    launch("--worker_num=2", f"--checkpoint_dir={folder}", JOBS / "tiny_jax.py", 4).assert_finished()
    np.testing.assert_equal(rankguard.load(folder), {"trace": {"trace": [0, 16, 32, 48]}, "key": [0, 7], "seen": 4})


@more
def test_an_unchanged_script_finds_its_cluster(launch, reference):
    run = launch("--worker_num=4", "--max_restarts=1", JOBS / "jax_plain.py", "replicated", faults=FAULTS[:1])
    assert results_in(run.assert_finished().folder, "replicated") == reference("replicated")
    assert run.blamed() == [("exit", 0)]


def test_a_job_needs_no_torch(launch, script, tmp_path):
    script("raise ImportError('torch is not to be had')", "torch.py")
    path = script("""
        import jax.numpy as jnp, rankguard

        @rankguard.resilient(framework="jax")
        def train(job):
            state = job.protect(total=jnp.zeros(()))
            for step in job.steps(4):
                with job.update():
                    state.total += step

        train()
    """)
    flags = ["--checkpoint_dir=saved", "--checkpoint_every=1", "--inject=exit:0:2"]
    run = launch("--worker_num=2", *flags, path, PYTHONPATH=str(tmp_path)).assert_finished()
    assert run.recoveries() == [("replica", 2)] and run.warnings() == []
    assert rankguard.load(run.folder / "saved")["total"] == 6


@more
@pytest.mark.timeout(600)
def test_over_40_recoveries_a_survivors_descriptors_and_threads_stay_flat(start, job, tmp_path):
    run = start("--worker_num=4", job, "endurance")
    chance = random.Random(0)
    victims = [chance.choice((0, 2, 3)) for _ in range(40)]

    def usage():
        assert run.process.poll() is None, run.console[-4000:]
        return [entry for entry in run.traced("usage") if entry["rank"] == 1]

    for done, victim in enumerate(victims):
        wait_for(lambda done=done: len(usage()) > done)
        updates = len(run.traced("update")) + chance.randrange(4, 12)
        wait_for(lambda updates=updates: len(run.traced("update")) >= updates)
        os.kill(run.pids()[victim], signal.SIGKILL)
    wait_for(lambda: len(usage()) > len(victims))
    readings = usage()
    (run.folder / "stop").touch()
    run.wait().assert_finished()
    plain_jax(tmp_path / "plain", 4, "endurance", TEST_STEPS=str(run.traced("end")[0]["steps"]))
    assert results_in(run.folder, "endurance") == results_in(tmp_path / "plain", "endurance") != []
    assert (run.blamed(), run.started()[4:]) == ([("exit", victim) for victim in victims], victims)
    for resource in ("fds", "threads"):  # gRPC and the compiler keep pools, whose sizes vary by a few
        assert min(entry[resource] for entry in readings[-5:]) - min(entry[resource] for entry in readings[:5]) < 4
