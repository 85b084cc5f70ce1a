"""A user at pdb's prompt, on the launcher's terminal."""

import contextlib
import json
import os
import pty

import pytest
from launching import JOBS, wait_for

SCRIPT = f"""
    import os, pdb, sys
    sys.path.append({str(JOBS)!r})
    import faults, rankguard, torch
    import torch.distributed as dist

    if faults.due("top"):
        breakpoint()

    def validate():
        if faults.due("work"):
            pdb.set_trace()
        dist.barrier()

    @rankguard.resilient
    def train(job):
        if faults.due("setup"):
            breakpoint()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        job.protect(model=model, optimizer=optimizer)
        job.every(validate, steps=2, timeout=4)
        for step in job.steps(8):
            if step == 4 and not (faults.OUT / "injected_0").exists():
                dist.breakpoint(rank=1)
            faults.at("step", step)
            model(torch.ones(1)).backward()
            with job.update():
                optimizer.step()

    train()
"""


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        os.set_blocking(self.ours, False)
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        self.shown = ""

    def read(self):
        with contextlib.suppress(BlockingIOError):
            self.shown += os.read(self.ours, 1 << 16).decode()
        return self.shown

    def type_at_prompt(self, line):
        wait_for(lambda: self.read().endswith("(Pdb) "))
        self.shown += "\n"
        os.write(self.ours, f"{line}\n".encode())


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.ours)
    os.close(terminal.theirs)


def sit_at_prompt(run, terminal, seconds):
    """For that long by the controller's clock, which is longer than the limits."""

    def status():
        terminal.read()
        return json.loads(run.command("status", "--json", "logs").communicate()[0])

    wait_for(lambda: terminal.read().endswith("(Pdb) "))
    first = wait_for(lambda: (now := status())["state"] == "paused" and now)
    last = wait_for(lambda: (now := status())["time"] > first["time"] + seconds and now)
    assert (last["state"], last["detail"]) == ("paused", "for the debugger in rank 1")
    assert (last["ranks"][0]["rank"], last["ranks"][0]["unusual"]) == (1, "in_debugger")
    answers = terminal.shown.count("('rank', '1', 42)")
    terminal.type_at_prompt("p 'rank', __import__('os').environ['RANK'], 6 * 7")
    wait_for(lambda: terminal.read().count("('rank', '1', 42)") > answers)
    assert "the job waits for the debugger in rank 1" in terminal.shown
    terminal.type_at_prompt("continue")


def finish(run, terminal):
    wait_for(lambda: terminal.read() is None or run.process.poll() is not None)
    return run.wait().assert_finished()


def test_a_rank_at_the_prompt_has_not_hung_but_a_later_one_has(start, script, terminal):
    run = start(
        "--worker_num=2", "--hang_timeout=3", script(SCRIPT), faults=[("sleep", 0, "step", 6)], popen=terminal.streams
    )
    sit_at_prompt(run, terminal, 4)
    assert finish(run, terminal).blamed() == [("hang", 0)]
    assert run.events("fault")[0]["step"] == 6


@pytest.mark.long
def test_prompts_before_the_function_in_the_set_up_and_under_a_declared_timeout(start, script, terminal):
    limits = ["--cluster_time_out=6", "--setup_timeout=6", "--local_ranks_filter=0"]
    faults = [("stop", 1, point, None) for point in ("top", "setup", "work")]
    run = start("--worker_num=2", *limits, script(SCRIPT), faults=faults, popen=terminal.streams)
    for _ in faults:
        sit_at_prompt(run, terminal, 8)
    assert (finish(run, terminal).blamed(), run.started()) == ([], [0, 1])


@pytest.mark.long
def test_a_standby_has_no_prompt_until_it_has_a_rank(start, script, terminal):
    source = SCRIPT.replace('if faults.due("top"):', "if True:").replace("step == 4", "False")
    faults = [("hold", 0, "step", 2), ("exit", 0, "step", 3)]
    run = start("--worker_num=1", script(source), faults=faults, popen=terminal.streams)
    terminal.type_at_prompt("continue")
    wait_for(lambda: "waits for a rank" in (run.folder / "logs/scheduler.log").read_text())
    assert terminal.read().count("(Pdb)") == 1
    (run.folder / "go").touch()
    terminal.type_at_prompt("continue")
    assert finish(run, terminal).started() == [0, 0]


@pytest.mark.long
def test_a_sub_group_waits_as_long_as_the_world_group_unless_it_has_a_timeout(launch, script):
    path = script("""
        import datetime, rankguard, torch
        import torch.distributed as dist

        @rankguard.resilient
        def train(job):
            groups = [dist.group.WORLD, dist.new_group(), dist.new_group(timeout=datetime.timedelta(days=1))]
            print([group._get_backend(torch.device("cpu")).options._timeout.days for group in groups])

        train()
    """)
    assert launch(path).assert_finished().log(0).startswith("[7, 7, 1]\n")
