"""From the variables of a step of Slurm's to a job's options. deploy/test_slurm.py has the real thing."""

from pathlib import Path

import pytest

from rankguard.errors import UsageError
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.config.sources.slurm import first_host

STEP = {
    "SLURM_JOB_ID": "812",
    "SLURM_JOB_NUM_NODES": "5",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "localhost,node[07-09]",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_NODEID": "1",
    "SLURM_GPUS_ON_NODE": "8",
}
ONE_NODE = {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "1", "SLURM_NODEID": "0"}


def options(flags="", **variables):
    """A variable that is None is unset."""
    environment = {name: value for name, value in (STEP | variables).items() if value is not None}
    return resolve(command_line.parse([*flags.split(), "/bin/true"]), environment)


def shape(chosen):
    return chosen.layout.world_size, chosen.layout.local_size, chosen.rendezvous.spares


@pytest.mark.parametrize(
    ("flags", "world", "local", "spares"),
    [
        ("", 32, 8, 0),
        ("--spares=1", 24, 8, 1),
        ("--nnodes=2", 16, 8, 2),
        ("--nproc_per_node=2", 8, 2, 0),
        ("--local_worker_num=2 --spares=1", 6, 2, 1),
        ("--worker_num=12", 12, 3, 0),
        ("--worker_num=12 --spares=1", 12, 4, 1),
        ("--worker_num=12 --local_worker_num=6", 12, 6, 2),
        ("--worker_num=12 --nproc_per_node=4", 12, 4, 1),
        ("--worker_num=12 --nnodes=2", 12, 6, 2),
        ("--local_worker_num=2 --nnodes=3", 6, 2, 1),
    ],
)
def test_the_step_fills_in_the_counts_that_are_left_open(flags, world, local, spares):
    assert shape(options(flags)) == (world, local, spares)


def test_a_node_without_gpus_has_one_rank():
    assert shape(options(SLURM_GPUS_ON_NODE=None)) == (4, 1, 0)


def test_the_hosts_meet_on_the_first_node_and_spares_have_no_index():
    working, spare = (options("--spares=1", SLURM_NODEID=node) for node in "23")
    assert (working.layout.node, spare.layout.node, working.warnings) == (2, None, ())
    assert working.rendezvous == spare.rendezvous
    assert (spare.rendezvous.host, spare.rendezvous.run_id) == ("localhost", "slurm-812.0")


def test_neighbouring_jobs_steps_and_requeues_have_ports_of_their_own():
    places = [(job, step, restarts) for job in (812, 813, 2**32 - 9) for step in range(3) for restarts in range(3)]
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    ports = {options(**dict(zip(names, map(str, place), strict=True))).rendezvous.controller_port for place in places}
    assert len(ports) == len(places) and all(1024 < port < 29400 for port in ports)


def test_a_flag_a_variable_and_a_file_each_beat_slurm(tmp_path):
    Path(config := tmp_path / "job.yaml").write_text("rdzv_id: mine\nworker_num: 8")
    chosen = options(f"--config={config} --master_port=77", PET_NODE_RANK="3")
    assert (chosen.rendezvous.run_id, chosen.rendezvous.controller_port, chosen.layout.node) == ("mine", 77, 3)
    assert shape(chosen) == (8, 2, 0)
    for flag in ("--master_addr=127.0.0.9", "--rdzv_endpoint=127.0.0.9:77", "--controller=127.0.0.9:77"):
        assert (options(flag).rendezvous.host, shape(options(flag))) == ("127.0.0.9", (32, 8, 0))


@pytest.mark.parametrize(
    "flags",
    [
        "--nnodes=6 --nproc_per_node=2 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.9",
        "--worker_num=12 --local_worker_num=8 --master_addr=127.0.0.9",
        "--standalone --nproc_per_node=2",
    ],
)
def test_a_command_that_is_complete_means_the_same_as_without_slurm(flags):
    inside = options(flags, SLURM_STEP_NUM_TASKS="8")
    outside = options(flags, **dict.fromkeys(STEP))
    assert (inside.layout, inside.warnings) == (outside.layout, ())
    assert inside.rendezvous == outside.rendezvous or "standalone" in flags


def test_a_step_of_one_node_keeps_to_loopback_and_takes_any_port():
    chosen = options(**ONE_NODE)
    assert (shape(chosen), chosen.warnings) == ((8, 8, 0), ())
    assert (chosen.rendezvous.address, chosen.rendezvous.controller_port) == ("127.0.0.1", 0)


def test_an_allocation_without_srun_is_told_of_its_idle_nodes():
    chosen = options("--worker_num=2", SLURM_STEP_NODELIST=None)
    assert shape(chosen) == (2, 2, 0) and "5 nodes, but only this one is used" in chosen.warnings[0]
    assert not options(SLURM_STEP_NODELIST=None, SLURM_JOB_NUM_NODES="1").warnings


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ("", {"SLURM_STEP_NUM_TASKS": "32"}, "srun started 32 launchers"),
        ("--spares=4", {}, "--spares=4 leaves no node to train on"),
        ("--nnodes=5", {}, "--nnodes=5 needs 5 hosts, but srun has 4"),
        ("--worker_num=10 --local_worker_num=2", {}, "--worker_num=10 needs 5 hosts"),
        ("--worker_num=6", {}, "--worker_num=6 cannot be shared evenly among 4"),
        ("", {"SLURM_NODEID": None}, "SLURM_NODEID= is not a whole number"),
        ("", {"SLURM_GPUS_ON_NODE": "5000"}, r"--nproc_per_node=5000 \(from Slurm\) is above the limit"),
        ("", {"SLURM_STEP_NODELIST": "node[1-"}, "is not a list of nodes"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, variables, words):
    with pytest.raises(UsageError, match=words):
        options(flags, **variables)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu-a.lab", "gpu-a.lab"),
        ("b7,a[1-3]", "b7"),
        ("node[008-120,300],login", "node008"),
        ("n[9,11-12]", "n9"),
        ("rack[1-2]n[07,09-12]-ib", "rack1n07-ib"),
        ("n[0-999999999]", "n0"),
    ],
)
def test_the_first_host_of_a_compressed_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(("granted", "usable", "warns"), [(1, 1, True), (1, 64, False), (8, 8, False)])
def test_a_launcher_that_is_held_to_fewer_cpus_than_gpus_warns(monkeypatch, granted, usable, warns):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(usable)))
    warnings = options(SLURM_CPUS_ON_NODE=str(granted)).warnings
    assert any("8 GPUs only 1 CPU" in warning for warning in warnings) == warns
