"""Tasks of every kind, and what their workers are given."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from launching import JOBS, alive, results_in, wait_for

SHOW_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"
PLAIN_DDP = """
    import os, sys, torch, torch.distributed as dist
    import torch.distributed.nn  # imported later, it would keep the group alive, and the exit could abort
    dist.init_process_group("gloo", init_method=sys.argv[1])
    group = dist.new_group(backend="gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    for step in range(3):
        if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"], step) == ("0", "1", 1):
            os.kill(os.getpid(), 9)
        model(torch.ones(1, 2)).sum().backward()
    dist.broadcast_object_list([step], 0)
    dist.all_reduce(total := torch.ones(1))
    print(dist.get_backend(), dist.get_rank(), "of", dist.get_world_size(), "sum", total.item())
    del model, group
    dist.destroy_process_group()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def test_both_sets_of_variables(launch, script):
    port = free_port()
    table = script('{"server_list": [{"device": [{"rank_id": "0"}, {"rank_id": "1"}]}]}', "table.json")
    flags = ["--nproc-per-node=2", "--role=trainer", "--rdzv-id=job7", "--max-restarts=4", "--cluster_time_out=90"]
    run = launch(*flags, f"--master_port={port}", f"--rank_table_file={table}", script(SHOW_VARIABLES))
    seen = json.loads(run.assert_finished().log(1))
    expected = {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "RANK_ID", "MS_NODE_ID", "DEVICE_ID"], "1"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", "RANK_SIZE", "MS_WORKER_NUM"], "2"),
        **dict.fromkeys(["MASTER_ADDR", "MS_SCHED_HOST"], "127.0.0.1"),
        **dict.fromkeys(["MASTER_PORT", "MS_SCHED_PORT"], port),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "trainer",
        "MS_ROLE": "MS_WORKER",
        "MS_TOPO_TIMEOUT": "90",
        "RANK_TABLE_FILE": str(table),
        "TORCHELASTIC_RUN_ID": "job7",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "4",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        "RANKGUARD_TOKEN": None,
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert seen["TORCHELASTIC_ERROR_FILE"].endswith("/attempt_0/1/error.json")
    assert not [path for path in (run.folder / "logs").iterdir() if path.is_dir()]


def test_a_virtual_local_rank(launch, script):
    run = launch("--worker_num=2", "--virtual-local-rank", script(SHOW_VARIABLES), CUDA_VISIBLE_DEVICES="4, 6")
    seen = json.loads(run.assert_finished().log(1))
    assert (seen["LOCAL_RANK"], seen["CUDA_VISIBLE_DEVICES"]) == ("0", "6")


@pytest.mark.parametrize("kind", ["module", "python -c", "shell script", "shebang", "program", "PYTHON_EXEC"])
def test_a_kind_of_task_gets_its_arguments_as_they_are(launch, script, tmp_path, kind):
    show = "import sys; sys.stdout.buffer.write(b''.join(map(lambda a: b'<%s>' % __import__('os').fsencode(a), sys.argv[1:])))"  # noqa: E501
    script(show, "shown.py")
    shell = script('printf "<%s>" "$@"\n', "my task.sh")
    wrapper = script(f'#!/bin/sh\nprintf "!"; exec {sys.executable} "$@"\n', "wrapper")
    wrapper.chmod(0o755)
    task, variables = {
        "module": (["-m", "shown"], {"PYTHONPATH": str(tmp_path)}),
        "python -c": (["python", "-c", show], {}),
        "shell script": ([shell], {}),
        "shebang": ([wrapper, tmp_path / "shown.py"], {}),
        "program": (["printf", "<%s>"], {}),
        "PYTHON_EXEC": ([tmp_path / "shown.py"], {"PYTHON_EXEC": str(wrapper)}),
    }[kind]
    if kind == "module":  # the launcher must find it without torch's warm start, which is tested elsewhere
        task = ["--no_preload", *task]
    run = launch("--worker_num=2", *task, "a b", "$(touch x);", "${local_rank}", "\udcff", **variables)
    assert (run.assert_finished().folder / "logs/worker_1.log").read_bytes() == (
        (b"!" if kind in ("shebang", "PYTHON_EXEC") else b"") + b"<a b><$(touch x);><1><\xff>\n"
    )


def test_a_program_does_not_inherit_pythons_ignored_signals(launch):
    run = launch("grep", "SigIgn", "/proc/self/status").assert_finished()
    assert not int(run.log(0).split()[1], 16) & 1 << signal.SIGPIPE - 1


def test_workers_read_the_launchers_input(launch, script):
    with script("typed\n", "input.txt").open() as typed:
        assert launch(script("print(input())"), popen={"stdin": typed}).assert_finished().log(0) == "typed\n"


def test_cpus_and_memory_are_really_bound(start, script):
    first = min(os.sched_getaffinity(0))
    last = max(os.sched_getaffinity(0))
    path = script("""
        import json, os, pathlib, time, torch
        maps = pathlib.Path("/proc/self/numa_maps")
        policy = maps.read_text().split()[1] if maps.exists() else None
        print(json.dumps([sorted(os.sched_getaffinity(0)), os.environ["MSRUN_CPU_LIST"], policy]))
        while not os.path.exists("go"):
            time.sleep(0.01)
    """)
    cores = json.dumps({"device1": [str(first)], "device0": [str(last)], "scheduler": [str(last)]})
    run = start("--worker_num=2", f"--bind_core={cores}", '--bind_numa={"device0":["0"]}', path)
    wait_for(lambda: run.console.count("]\n") == 2)
    controller = next(process for process in run.descendants() if "rankguard.supervisor" in process.cmdline())
    assert controller.cpu_affinity() == [last]
    (run.folder / "go").touch()
    (cpus0, list0, policy0), (cpus1, _, policy1) = (json.loads(run.wait().assert_finished().log(r)) for r in (0, 1))
    assert (cpus0, list0, cpus1) == ([last], str(last), [first])
    assert (policy0, policy1) == ("bind:0", "default") or "cannot bind memory" in run.warnings()[0]


def test_join_false_returns_and_the_job_goes_on(start, script):
    path = script("import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('done')")
    run = start("--worker_num=2", "--join=False", path, popen={"stdout": subprocess.PIPE})
    said = run.process.communicate(timeout=60)[0].decode()  # so nothing holds the pipe open
    job = psutil.Process(int(said.partition("as process ")[2].partition(",")[0]))
    try:
        assert (run.code, run.events("job_ended")) == (0, [])
    finally:
        (run.folder / "go").touch()
    wait_for(lambda: not alive([job]))
    assert (run.events("job_ended")[0]["exit_code"], run.log(1)) == (0, "done\n")


def test_a_plain_ddp_script_is_restarted_whole_on_the_port_that_it_names(launch, script):
    port = free_port()
    source = PLAIN_DDP.replace("sys.argv[1]", "sys.argv[1], rank=int(os.environ['RANK']), world_size=3")
    run = launch(
        "--nproc-per-node=3", "--max-restarts=1", f"--master-port={port}", script(source), f"tcp://127.0.0.1:{port}"
    )
    assert (run.assert_finished().blamed(), sorted(run.started())) == ([("exit", 1)], [0, 0, 1, 1, 2, 2])
    assert run.console.count("sum 3.0") == 3
    assert "Traceback" not in run.console


@pytest.mark.long
def test_pytest_with_collectives_on_8_ranks(launch, script):
    path = script(
        """
        import sys
        WARM = "torch" in sys.modules
        import torch, torch.distributed as dist

        def test_sum():
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.tensor(dist.get_rank()))
            dist.destroy_process_group()
            assert WARM and total == 28
        """,
        "test_distributed.py",
    )
    flags = ["--worker_num=8", "--local_worker_num=8", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    run = launch(*flags, "--join=True", "pytest", "-s", path).assert_finished()
    assert (run.console.count("1 passed"), run.warnings()) == (8, [])


def test_a_dry_run_poses_as_one_rank_of_many(launch, script):
    path = script(PLAIN_DDP + "    print(os.environ['MS_SIMULATION_LEVEL'], os.environ.get('MS_ROLE'), os.own)")
    script("import os; os.own = 'site'", "sitecustomize.py")
    flags = ["--worker_num=512", "--local_worker_num=8", "--sim_level=1", "--sim_rank_id=300"]
    run = launch(*flags, path, "env://", PYTHONPATH=str(path.parent)).assert_finished()
    assert (run.started(), run.log(300)) == ([300], "fake 300 of 512 sum 1.0\n1 None site\n")


def test_a_dry_run_of_a_resilient_function(launch):
    gpt = Path(__file__).parents[2] / "examples/gpt.py"
    run = launch("--worker_num=4", "--local_worker_num=2", "--sim_level=3", gpt, "--steps=4").assert_finished()
    assert run.started() == [0, 1] and "step 4: loss" in run.log(0)


@pytest.mark.long
def test_a_resilient_function_below_a_shell_script_recovers(launch, script):
    wrapper = script(f'exec 3>&1\npython {JOBS / "protected.py"} "$@"\n', "train.sh")
    run = launch("--worker_num=2", "--inject=exit:1:3", wrapper, "standard").assert_finished()
    assert (run.blamed(), run.started()) == ([("exit", 1)], [0, 1, 1])
    assert run.events("recovered")[0]["source"] == "replica"
    assert len(results_in(run.folder, "standard")) == 2


def test_a_wrapper_that_closes_our_descriptors_is_named(launch, script):
    inner = script("from rankguard.proto import worker_context; assert worker_context.claim() is None", "inner.py")
    run = launch(script(f"import subprocess, sys; subprocess.run([sys.executable, {str(inner)!r}], check=True)"))
    assert "runs without recovery" in run.assert_finished().console
