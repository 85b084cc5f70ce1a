"""From a command line, the environment and a config file to a job's options."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from rankguard.errors import UsageError
from rankguard.launcher.config import help_page
from rankguard.launcher.config.flags import FLAGS
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line, rank_counts
from rankguard.launcher.config.sources.config_file import MAX_BYTES
from rankguard.launcher.system.accelerators import Accelerators


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.py").touch()
    Path("api.py").write_text("import rankguard\nrankguard.resilient(print)()")


def options(flags="", task="t.py", **variables):
    return resolve(command_line.parse([*(flags.split() if isinstance(flags, str) else flags), task]), variables)


def refusal(*args, **variables):
    with pytest.raises(UsageError) as caught:
        options(*args, **variables)
    return str(caught.value)


def configured(text, flags="", **variables):
    Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return options(f"--config=job.yaml {flags}", **variables)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_every_flag_of_torchrun_is_known_with_its_short_form():
    from torch.distributed.run import get_args_parser

    theirs = [action for action in get_args_parser()._actions if action.option_strings and action.dest != "help"]
    assert {action.dest for action in theirs} == {name for name, flag in FLAGS.items() if "torchrun" in flag.origins}
    for action in theirs:
        flag = FLAGS[action.dest]
        assert (action.nargs == 0) == (not flag.metavar), action.dest
        assert [option[1:] for option in action.option_strings if len(option) == 2] == list(flag.short)
    assert sum("msrun" in flag.origins for flag in FLAGS.values()) == 15


def test_the_manual_and_the_help_come_from_the_table():
    assert (Path(__file__).parents[3] / "docs/options.md").read_text() == help_page.page(), "run make docs"
    assert all(f"--{name}" in help_page.help_text() for name in FLAGS)


@pytest.mark.parametrize(
    "flags",
    [
        "--worker_num=3",
        "--worker-num 3 --local_worker_num 3 --node_rank -1 --tail_worker_log -1 --join=1",
        "--worker_n=3 --log=logs --cluster 5",
        "--local=3",
        "--nproc=3",
        "--nproc-per-node 3 --nnodes 1:1 --rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id 7",
        "--standalone --nproc_per_node=3 -r3 -t 0:1,1:2 --monitor-interval .1 --start-method fork --",
        "--nproc_per_node=3 --worker_num=3 --logs-specs=default --event-log-handler=null",
        "--worker_num=8 --worker_num=3",
    ],
)
def test_spellings(flags):
    chosen = options(flags)
    assert (chosen.layout.world_size, chosen.layout.ranks, chosen.warnings) == (3, range(3), ())


def test_everything_after_the_task_is_the_tasks():
    theirs = ["--n", "-m", "--", "--help", "--worker_num=9"]
    line = command_line.parse(["--worker_num", "2", "t.py", *theirs])
    assert (line.task, list(line.typed)) == (["t.py", *theirs], ["worker_num"])


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        ("--workers=4", {}, "unknown option --workers; did you mean --worker_num?"),
        ("-nproc 4", {}, "unknown option -nproc"),
        ("--master=x", {}, "--master is ambiguous"),
        ("--log_dir --worker_num=2", {}, "--log_dir needs a value"),
        ("--worker_num=0", {}, "--worker_num=0 is not a whole number from 1 up"),
        ("--worker_num=5000", {}, "--worker_num=5000 is above the limit"),
        ("--worker_num=2 --local_worker_num=4", {}, "--local_worker_num=4 is above --worker_num=2"),
        ("--nnodes=2 --node_rank=2", {}, "--node_rank=2 is no host of this job: the last can be 1"),
        ("--nnodes=2 --host_timeout=0.2", {}, "--host_timeout=0.2 is below 1 s"),
        ("", {"MS_TFT_IP": "127.0.0.1"}, "MS_TFT_IP and MS_TFT_PORT must be set together"),
        ("", {"MS_TFT_IP": "127.0.0.1", "MS_TFT_PORT": "x"}, "MS_TFT_PORT=x are not a host and a port"),
        ("--tls_key=t.py", {}, "--tls_key needs --tls_cert"),
        ("--tls_ca=t.py", {}, "t.py is no readable PEM certificate"),
        ("--local_worker_num=2 --nproc_per_node=3", {}, "--nproc_per_node=3 contradicts --local_worker_num=2"),
        ("--worker_num=4 --nnodes=1 --nproc_per_node=2", {}, "contradicts --worker_num=4"),
        ("--nnodes=2 --standalone", {}, "contradicts a job on several hosts"),
        ("--nnodes=1:4", {}, "--nnodes=1:4 is an elastic range"),
        ("--nproc_per_node=2 --node_rank=1", {}, "--node_rank=1 contradicts"),
        ("", {"PET_NPROC_PER_NODE": "many"}, "--nproc_per_node=many (from PET_NPROC_PER_NODE) is not"),
        ("--rdzv-backend=etcd-v2", {}, "--rdzv_backend=etcd-v2 is not supported"),
        ("--rdzv-conf=store_type=file", {}, "'store_type=file', which is not supported"),
        ("--rdzv-conf=timeout=soon", {}, "has a timeout that is not a duration"),
        ("--rdzv-endpoint=host:port", {}, "--rdzv_endpoint=host:port is not HOST"),
        ("--logs-specs=mine", {}, "--logs_specs=mine is a plug-in"),
        ("--event-log-handler=mine", {}, "--event_log_handler=mine is a plug-in"),
        ("--join=maybe", {}, "--join=maybe is neither"),
        ("--cluster_time_out=nan", {}, "--cluster_time_out=nan"),
        ("--max_restarts=-1", {}, "--max_restarts"),
        ("--master_port=70000", {}, "--master_port"),
        ("--master_addr=192.0.2.1", {}, "--master_addr=192.0.2.1 is not an address of this host"),
        ("--local_addr=192.0.2.1", {}, "--local_addr=192.0.2.1 is not an address of this host"),
        ("--tee=4", {}, "--tee=4 is not 0, 1, 2 or 3"),
        ("--tail_worker_log=a", {}, "--tail_worker_log=a is not a list of ranks"),
        ("--worker_log_name=../x", {}, "--worker_log_name=../x must be a name"),
        ("--signals-to-handle=SIGKILL", {}, "cannot be caught"),
        ("--signals-to-handle=TERN", {}, "'TERN', which is not a signal's name"),
        ("--sim_level=4", {}, "--sim_level=4"),
        ("--sim_rank_id=1", {}, "--sim_rank_id=1 needs --sim_level"),
        ("--sim_level=0 --worker_num=2", {"RANK_ID": "2"}, "(from RANK_ID) is no rank of this job"),
        ("--inject=exit:1", {}, "KIND:RANK:STEP"),
        ("--inject=flood:0:1", {}, "unknown kind"),
        ("--inject=exit:1:1", {}, "--inject names rank 1"),
        ("--inject=exit:0:1", {}, "t.py does not use rankguard's API"),
        ("--preload=json --no_preload", {}, "contradict"),
        ("-m --no-python", {}, "contradict"),
        ("--worker_num=2 --virtual-local-rank", {"CUDA_VISIBLE_DEVICES": "3"}, "CUDA_VISIBLE_DEVICES names 1"),
        ("--config=none.yaml", {}, "none.yaml cannot be read"),
    ],
)
def test_refusals(flags, variables, named):
    assert named in refusal(flags, **variables)


def test_a_flag_beats_a_variable_which_beats_the_file():
    text = "worker_num: 2\nmax_restarts: 2\nrole: filed"
    assert configured(text).layout.world_size == 2
    chosen = configured(text, PET_NPROC_PER_NODE="3", PET_MAX_RESTARTS="3", PET_ROLE="")
    assert (chosen.layout.world_size, chosen.max_restarts, chosen.environment.role) == (3, 3, "filed")
    chosen = configured(text, "--worker_num=4 --max-restarts=4", PET_NPROC_PER_NODE="3", PET_MAX_RESTARTS="3")
    assert (chosen.layout.world_size, chosen.max_restarts) == (4, 4)


def test_variables():
    assert options(task="json", PET_MODULE="2").task.python_arguments == ("-m", "json")
    assert options(PET_MODULE="0", PET_NUMA_BINDING="nonsense").task.python_arguments == ("t.py",)
    assert options(TORCH_ELASTIC_SHUTDOWN_TIMEOUT="7").shutdown.seconds == 7
    assert options(PET_SIGNALS_TO_HANDLE="SIGUSR1, SIGTERM").shutdown.signals == (signal.SIGUSR1, signal.SIGTERM)


@pytest.mark.parametrize(
    ("wanted", "found", "count"),
    [("cpu", ("cuda", 5), None), ("auto", ("", 0), None), ("auto", ("xpu", 5), 5), ("gpu", ("cuda", 3), 3)],
)
def test_counting_devices(monkeypatch, wanted, found, count):
    monkeypatch.setattr(rank_counts, "find_accelerators", lambda: Accelerators(*found))
    assert options(f"--nproc_per_node={wanted}").layout.world_size == (count or len(os.sched_getaffinity(0)))


def test_a_kind_of_device_that_torch_does_not_find():
    assert "--nproc_per_node=xpu counts XPUs, but torch finds none" in refusal("--nproc_per_node=xpu")


def test_the_port_goes_to_whoever_may_need_to_know_it():
    port = free_port()

    def ports(flags, task="t.py"):
        rendezvous = options(flags, task).rendezvous
        return rendezvous.store_port, rendezvous.controller_port

    assert ports(f"--master_port={port}") == ports(f"--rdzv_endpoint=localhost:{port} --master_port=1") == (port, 0)
    assert ports(f"--master_port={port}", "api.py") == (0, port)
    assert ports(f"--rdzv_backend=c10d --rdzv_endpoint=localhost:{port}") == (0, port)
    assert ports(f"--standalone --master_port={port}") == (0, 0)


def test_how_long_ranks_wait():
    flags = ("", "--rdzv-conf=join_timeout=9,last_call_timeout=1", "--rdzv-conf=timeout=9 --cluster_time_out=-1")
    assert [options(text).rendezvous.arrival_seconds for text in flags] == [600, 9, -1]


@pytest.mark.parametrize(
    ("flags", "variables", "ranks"),
    [
        ("--sim_level=0 --worker_num=4", {}, range(4)),
        ("--sim_level=1 --worker_num=4096 --sim_rank_id=4000", {"RANK_ID": "1"}, range(4000, 4001)),
        ("--worker_num=8", {"MS_SIMULATION_LEVEL": "3", "RANK_ID": "5"}, range(5, 6)),
        ("--sim_level=2 --worker_num=16 --local_worker_num=4 --node_rank=2 --master_addr=192.0.2.1", {}, range(8, 12)),
        ("--sim_level=0 --worker_num=129", {}, range(1)),
    ],
)
def test_the_ranks_of_a_dry_run(flags, variables, ranks):
    chosen = options(flags, "api.py", **variables)
    assert (chosen.layout.ranks, chosen.uses_api) == (ranks, False)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--join=True", "where msrun would start 8"),
        ("--worker_num=2 --node_rank=1", "--node_rank=1 has no effect"),
        ("--worker_num=2 --tail_worker_log=0,3", "names rank 3, but the last is 1"),
    ],
)
def test_what_has_no_effect_is_said(flags, warning):
    (said,) = options(flags).warnings
    assert warning in said


def table(*servers, **top):
    listed = [{"server_id": "192.0.2.1", "device": [{"device_id": "0", "rank_id": str(r)} for r in s]} for s in servers]
    return json.dumps({"version": "1.0", "server_count": str(len(servers)), "server_list": listed} | top)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rank_table(encoding):
    Path("table.json").write_text(table([1, 0]), encoding)
    assert (
        options("--worker_num=2 --rank_table_file=table.json").environment.rank_table == Path("table.json").absolute()
    )


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (table([0, 1, 2]), "lists 3 ranks, but the job has 2"),
        (table([0, 0]), "has no rank_id 1"),
        (table([0], [1]), "has no server with 2 devices"),
        (table([0, 1], server_count="2"), "server_count of 2"),
        (table(["x", 1]), "is not a rank table"),
        ("{}", "the key 'server_list' is missing"),
        ('{"a": 1,}', "is not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_wrong_rank_table(text, named):
    Path("table.json").write_text(text)
    said = refusal("--worker_num=2 --rank_table_file=table.json")
    assert said.startswith("--rank_table_file=table.json") and named in said


CLEAN = "worker_num: 2\nrole: Grüße\njoin: false\nrdzv_id: 010\nredirects: 1:2\npreload: json,csv\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# mine\n---\n" + CLEAN.replace("\n", "   # note\n\n") + "log_dir:\ntee: ~\n...\n",
        CLEAN.replace(": 2", ': "2"').replace("worker_num", "--worker-num").replace("false", "No"),
        CLEAN.replace("1:2", "{1: 2}").replace("json,csv", "\n  - json\n  - csv"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n"),
        CLEAN + "---\n",
        "".join(f"  {line}\n" for line in CLEAN.splitlines()),
        '{\n\t"worker_num": 2, "role": "Gr\\u00fc\\u00dfe", "join": false, "rdzv_id": "010",\n'
        '\t"redirects": "1:2", "preload": ["json", "csv"]\n}',
    ],
    ids=range(10),
)
def test_a_config_as_people_save_it(saved):
    chosen = configured(saved)
    assert (chosen.layout.world_size, chosen.environment.role, chosen.join) == (2, "Grüße", False)
    assert (chosen.rendezvous.run_id, chosen.output.redirects.by_rank) == ("010", ((1, 2),))
    assert (chosen.preload, chosen.output.log_dir.name) == (("json", "csv"), "rankguard_logs")


def test_a_config_holds_json_values_as_yaml():
    cpu = min(os.sched_getaffinity(0))
    chosen = configured(f"bind_core:\n  device0: [{cpu}]\nduplicate_stdout_filters: ['a,b', c]")
    assert (chosen.bindings.of(0), chosen.output.filters[1]) == (([cpu], []), ["a,b", "c"])
    assert configured("# nothing yet\n").layout.world_size == 1


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("role: a\nworkers_num: 2", "line 2: unknown key 'workers_num'; did you mean worker_num?"),
        ("worker_num: 2\nworker-num: 3", "line 2: worker_num is given twice"),
        ("\nworker_num: 2.5", "job.yaml, line 2) is not a whole number"),
        ("worker_num: [2]", "worker_num takes N"),
        ("worker_num:2", "with a space after the colon"),
        ("role: a\n  join: [", "is not valid YAML: line 2"),
        ("role: a\n---\nrole: b", "more than one document"),
        ("role: é".encode("latin-1"), "save it as UTF-8"),
        ("role: !!python/object/apply:os.getpid []", "means nothing here"),
        ("role:\xa0a\njoin: 1", "no-break spaces"),
        ("config: other.yaml", "cannot name another"),
        ("preload: " + "[" * 9, "nested deeper"),
        ("preload: &a [x]\ninject: [*a, *a]", "alias"),
        ("#" * (MAX_BYTES + 1), "over the limit"),
    ],
    ids=range(14),
)
def test_a_wrong_config(text, named):
    with pytest.raises(UsageError) as caught:
        configured(text)
    assert "--config=" in str(caught.value) and named in str(caught.value)


@pytest.mark.parametrize(
    ("words", "forked"),
    [
        (["t.py", "-x"], ("t.py", "-x")),
        (["python", "-u", "t.py"], ("t.py",)),
        ([sys.executable, "-m", "json", "a"], ("-m", "json", "a")),
        (["pytest", "-s"], (str(Path(sys.executable).with_name("pytest")), "-s")),
        (["--no-python", "pytest"], (str(Path(sys.executable).with_name("pytest")),)),
        (["python", "-O", "t.py"], ()),
        (["python", "-c", "pass"], ()),
        (["/bin/sh", "-c", "true"], ()),
    ],
)
def test_which_tasks_a_forked_worker_can_run(words, forked):
    chosen = resolve(command_line.parse(words), {"PATH": str(Path(sys.executable).parent)})
    assert chosen.task.python_arguments == forked


@pytest.mark.parametrize(
    ("flags", "task", "content", "named"),
    [
        ("", "no-such-program", None, "cannot run no-such-program: there is no such file"),
        ("-m", "no_such_module", None, "cannot run -m no_such_module"),
        ("python", "gone.py", None, "cannot read the script gone.py"),
        ("--no-python", "./data", b"text", "it is not executable"),
        ("", "run.sh", b"#!/bin/sh\r\ntrue\r\n", "Windows line ends"),
        ("", "run", b"#!/no/such/shell\n", "/no/such/shell, the interpreter of"),
        ("--preload=json", "run.sh", b"true\n", "--preload=json needs a script or module"),
    ],
)
def test_a_task_that_cannot_run(flags, task, content, named):
    if content:
        Path(task).write_bytes(content)
    assert named in refusal(flags, task)


@pytest.mark.parametrize(
    ("flags", "modes", "expected"),
    [
        ("", "", {"snapshots": True}),
        ("--snapshot_every=off --checkpoint_every=50", "", {"checkpoint_steps": 50, "final_checkpoint": True}),
        ("--snapshot_every=0 --checkpoint_dir=c", "", {"checkpoint_seconds": 1800, "final_checkpoint": True}),
        ("--snapshot_every=1h30m", "TRE:2,TRE_SNAPSHOT_STEPS:7", {"snapshots": True, "snapshot_seconds": 5400}),
        ("", "TRE:2,TRE_SNAPSHOT_STEPS:7", {"snapshots": True, "snapshot_steps": 7}),
    ],
)
def test_the_schedule(flags, modes, expected):
    schedule = options(flags, RANKGUARD_MODES=modes).protection.schedule
    assert {field.name: value for field, value in schedule.ListFields()} == expected | {"audit_auto": True}


@pytest.mark.parametrize(
    ("flags", "modes", "named"),
    [
        *((f"--checkpoint_every={text}", "", "is not a number of steps") for text in ("1.5", "-3", "10x", "m", "1h30")),
        ("--hang_timeout=soon", "", "--hang_timeout=soon is not a duration"),
        ("--checkpoint_dir=", "", "--checkpoint_dir='' is empty"),
        ("--checkpoint_keep=0", "", "--checkpoint_keep=0"),
        ("--spike_factor=1", "", "above 1"),
        ("--audit_every=5", "ARF:1", "--audit_every=5 needs mode TRE"),
        ("", "ATO:1,ATO_PATH:bad.json", "bad.json must hold whole numbers"),
    ],
)
def test_wrong_protection(flags, modes, named):
    Path("bad.json").write_text('{"failure_count": "many"}')
    assert named in refusal(flags, RANKGUARD_MODES=modes)


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("--worker_num=4 --local_worker_num=3 --master_addr=first", {}, ("first", 8118, None, False)),
        ("--nnodes=2 --node_rank=1", {}, ("127.0.0.1", 29500, 1, False)),
        ("--nnodes=2 --node_rank=1 --rdzv_backend=c10d --rdzv_endpoint=[::1]", {}, ("::1", 29400, None, False)),
        ("--spares=1 --master_port=7000", {}, ("127.0.0.1", 7000, None, False)),
        ("", {"MS_TFT_IP": "::1", "MS_TFT_PORT": " 30051 "}, ("::1", 30051, None, True)),
        ("--controller=apart:7000", {"MS_TFT_IP": "other", "MS_TFT_PORT": "1"}, ("apart", 7000, None, True)),
    ],
)
def test_where_several_hosts_meet(flags, variables, expected, monkeypatch):
    monkeypatch.setattr("rankguard.launcher.config.checks.rendezvous.own_address", lambda host: None)
    resolved = options(flags, **variables)
    rendezvous = resolved.rendezvous
    assert rendezvous.multi_host
    assert (
        rendezvous.host,
        rendezvous.controller_port,
        resolved.layout.node,
        rendezvous.external_controller,
    ) == expected
