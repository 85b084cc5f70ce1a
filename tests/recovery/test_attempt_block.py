"""What a script with job.attempt() sees of a fault. Each job must end as the same script does under torchrun."""

import gzip
import re
import textwrap
from collections import Counter
from functools import partial

import pytest
from launching import JOBS, results_in, torchrun, wait_for

long = pytest.mark.long

SCRIPT = """
import enum, os, random, sys
sys.path.append({jobs!r})
import torch, torch.distributed as dist, rankguard
from torch.utils.data import DataLoader, Dataset, get_worker_info
from tqdm import tqdm
from faults import OUT, at, save_result, trace

class Noisy(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return torch.full((8,), index / 24) + torch.rand(8), os.getpid() if get_worker_info() else 0

def forever(loader):
    while True:
        yield from loader

@rankguard.resilient
def train(job):
{start}
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    job.protect(model=model, optimizer=optimizer)
    trace("entered")
    torch.manual_seed(job.rank)
    loader = DataLoader(Noisy(), 2, shuffle=True, num_workers={workers})
    seen = []
    count = 0
{setup}
    for {loop}:
        with job.attempt():
            at("top", step)
{top}
            loss = model(x).square().mean()
            loss.backward()
            total = loss.detach().clone()
            at("reduce", step)
            dist.all_reduce(total)
            trace("reduced", step=step, total=total.item(), count=count, loaded_by=int(pids[0]))
            seen.append((count, total.item()))
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()
            at("tail", step)
            trace("tail", step=step)
{after}
    save_result("script", {{"model": model, "seen": seen}})

train()
"""
BATCHES = "step, (x, pids) in job.batches(loader)"
FAULTS = (("exit", 1, "reduce", 3), ("communication", 0, "reduce", 7))


@pytest.fixture
def train(start, script, tmp_path):
    launch = partial(run_with_standby, start)

    def run_script(*faults, start="torch.manual_seed(0)", setup="", loop=BATCHES, top="", after="", workers=0):
        depths = {"start": (start, 4), "setup": (setup, 4), "top": (top, 12), "after": (after, 8)}
        parts = {name: textwrap.indent(textwrap.dedent(code), " " * depth) for name, (code, depth) in depths.items()}
        path = script(SCRIPT.format(jobs=str(JOBS), loop=loop, workers=workers, **parts))
        run = launch(path, *(faults or FAULTS))
        torchrun(tmp_path, 2, path)
        assert len(results_in(tmp_path, "script")) == 2
        assert results_in(run.folder, "script") == results_in(tmp_path, "script"), run.console
        assert all(event["exact"] for event in run.events("recovered")), run.console
        return run

    return run_script


def run_with_standby(start, path, *faults):
    """The faults come once the standby waits in the script."""
    run = start("--worker_num=2", path, faults=[("hold", 1, "top", 2), *faults])
    log = run.folder / "logs/scheduler.log"
    wait_for(lambda: log.exists() and re.search(r"waits for a rank: .*script\.py:", log.read_text()))
    (run.folder / "go").touch()
    return run.wait().assert_finished()


def entries_of(run, rank):
    return sum(entry["rank"] == rank for entry in run.traced("entered"))


def of_rank_0(run, what):
    return [entry for entry in run.traced(what) if entry["rank"] == 0]


def test_a_healthy_rank_keeps_its_set_up_and_sees_no_garbage(train):
    setup = 'log = open(OUT / f"log_{job.rank}", "a")'
    faults = (*FAULTS, ("exit", 1, "tail", 9))
    run = train(*faults, setup=setup, top="print(step, file=log)", workers=1)
    assert entries_of(run, 0) == 1
    reduced = of_rank_0(run, "reduced")
    assert [entry["step"] for entry in reduced] == list(range(12))
    assert len({entry["loaded_by"] for entry in reduced}) == 1
    assert sorted(set(map(int, (run.folder / "log_0").read_text().split()))) == list(range(12))
    assert [entry["step"] for entry in run.traced("tail") if entry["rank"] == 1] == [*range(9), 10, 11]
    assert run.warnings() == []


@long
@pytest.mark.parametrize(
    "loop",
    [
        "step, (x, pids) in tqdm(job.batches(loader), total=12)",
        "count, (step, (x, pids)) in enumerate(job.batches(loader), 1)",
        "count, (step, (x, pids)) in enumerate(tqdm(job.batches(loader)))",
        "count, (step, (x, pids)) in tqdm(enumerate(job.batches(loader)))",
        "step, x, pids in ((step, x * 2, pids) for step, (x, pids) in job.batches(loader))",
    ],
)
def test_wrapped_loops(train, loop):
    run = train(loop=loop)
    assert entries_of(run, 0) == 1, run.console


@long
@pytest.mark.parametrize(
    ("setup", "workers"),
    [
        ("batches = iter(loader)", 1),
        ("batches = forever(loader)", 0),
        ("batches = forever(loader)", 1),
        ("batches = forever(DataLoader(Noisy(), 2, shuffle=True, num_workers=1, persistent_workers=True))", 0),
    ],
)
def test_an_iterator_that_the_step_advances_keeps_its_workers(train, setup, workers):
    run = train(setup=setup, loop="step in job.steps(12)", top="x, pids = next(batches)", workers=workers)
    assert entries_of(run, 0) == 1, run.console
    assert len({entry["loaded_by"] for entry in of_rank_0(run, "reduced")}) == 1


@long
@pytest.mark.parametrize(
    "setup",
    [
        """
        def counting():
            nonlocal count
            for batch in loader:
                count += 1
                yield batch
        batches = counting()
        """,
        """
        def counting(notes):
            for batch in loader:
                notes.append(0)
                yield batch
        batches = counting(seen)
        """,
    ],
    ids=["variable", "object"],
)
def test_a_generator_that_writes_state_is_not_given_its_items_back(train, setup):
    run = train(setup=setup, loop="step in job.steps(12)", top="x, pids = next(batches)")
    assert "enters the resilient function again, since `batches` has changed" in run.console


@long
@pytest.mark.parametrize(
    ("setup", "loop", "top"),
    [
        ("", BATCHES, "x.mul_(2)"),
        ("batches = iter(loader)", "step in job.steps(12)", "x, pids = next(batches)\nx.mul_(2)"),
    ],
)
def test_a_batch_that_the_step_changes_is_loaded_again(train, setup, loop, top):
    run = train(setup=setup, loop=loop, top=top, workers=1)
    assert entries_of(run, 0) == 1, run.console


@long
def test_compiled_code_is_not_compiled_again(train):
    setup = """
        def backend(graph, inputs):
            trace("compiled")
            return graph
        net[0].forward = torch.compile(lambda x: x @ net[0].weight + net[0].bias, backend=backend)
    """
    run = train(setup=setup)
    assert entries_of(run, 0) == 1, run.console
    assert len(of_rank_0(run, "compiled")) == 1


@long
def test_code_after_the_block_never_runs_for_a_broken_step(train):
    run = train(after='trace("after", step=step)')
    assert Counter(entry["step"] for entry in of_rank_0(run, "after")) == Counter(range(12))
    (warning,) = run.warnings()
    assert "code follows the block of job.attempt() in line" in warning


@long
def test_an_exception_that_the_script_catches_by_name_passes_the_block(launch, script):
    source = """
        import rankguard

        class Enough(Exception):
            pass

        @rankguard.resilient(framework="numpy")
        def train(job):
            state = job.protect(total=0)
            try:
                for step in job.steps(9):
                    with job.attempt():
                        if step == 4:
                            raise Enough
                        with job.update():
                            state.total += 1
            except Enough:
                print("total", state.total)

        train()
    """
    run = launch("--worker_num=2", script(source)).assert_finished()
    assert (run.blamed(), "total 4" in run.log(0)) == ([], True)


@long
def test_a_replacement_gets_the_first_results_of_the_set_ups_collectives(train):
    setup = """
        scale = torch.tensor([job.rank + 1.0])
        dist.all_reduce(scale)
        names = [None, None]
        dist.all_gather_object(names, "x" * (job.rank + 1))
        offset = job.broadcast(lambda: 0.25)
        dist.barrier()
    """
    run = train(setup=setup, top="x = x * scale + len(''.join(names)) * offset")
    assert entries_of(run, 0) == 1, run.console


@long
def test_all_ranks_set_up_again_if_a_replacement_cannot_alone(train):
    setup = """
        scale = torch.tensor([job.rank + 2.0])
        dist.recv(scale, 0) if job.rank else dist.send(scale, 1)
    """
    run = train(setup=setup, top="x = x * scale")
    assert entries_of(run, 0) == 2
    assert "all ranks enter the resilient function again, since one could not set up alone" in run.console


@long
def test_a_set_up_with_no_seed_draws_the_same_in_a_replacement(start, script):
    draws = "    numbers = [random.random(), torch.rand(1).item()]"
    setup = "    trace('drawn', numbers=numbers)"
    source = SCRIPT.format(jobs=str(JOBS), loop=BATCHES, workers=0, start=draws, setup=setup, top="", after="")
    run = run_with_standby(start, script(source), ("exit", 1, "reduce", 3))
    first, *later = [entry["numbers"] for entry in run.traced("drawn") if entry["rank"] == 1]
    assert later[-1] == first
    assert entries_of(run, 0) == 1, run.console


@pytest.mark.parametrize("block", ["with job.attempt():", pytest.param("if job:", marks=long)])
def test_files_that_the_script_never_closes_lose_nothing(launch, script, block):
    source = f"""
        import csv, gzip, sys
        sys.path.append({str(JOBS)!r})
        import rankguard
        from faults import at

        outside = open("outside", "a")

        @rankguard.resilient(framework="numpy")
        def train(job):
            state = job.protect(total=0)
            plain = open("plain", "a")
            zipped = gzip.open("zipped", "at")
            table = csv.writer(open("table", "a"))
            for step in job.steps(4):
                {block}
                    at("top", step)
                    with job.update():
                        state.total += 1
                    for file in (outside, plain, zipped):
                        print(step, file=file)
                    table.writerow([step])

        train()
    """
    run = launch("--worker_num=1", script(source), faults=[("communication", 0, "top", 2)]).assert_finished()
    texts = [(run.folder / name).read_text() for name in ("outside", "plain", "table")]
    texts.append(gzip.decompress((run.folder / "zipped").read_bytes()).decode())
    assert [sorted(text.split()) for text in texts] == [["0", "1", "2", "3"]] * 4


@long
def test_a_standby_may_get_its_rank_inside_new_group(start, script):
    source = SCRIPT.format(
        jobs=str(JOBS), loop=BATCHES, workers=0, start="    dist.new_group()", setup="", top="", after=""
    )
    source = source.replace("with job.attempt():", "if job:")
    run = run_with_standby(start, script(source), ("exit", 1, "reduce", 5))
    assert run.recoveries() == [("replica", 5)]


@long
def test_a_replaced_source_gets_the_objects_that_it_has_broadcast_at_first(train):
    setup = """
        chosen = [len(list(OUT.glob("injected_*"))) + 1 if job.rank == 0 else None]
        dist.broadcast_object_list(chosen)
    """
    run = train(("exit", 0, "reduce", 3), setup=setup, top="x = x * chosen[0]")
    assert entries_of(run, 1) == 1, run.console


@long
@pytest.mark.parametrize(
    ("setup", "top"),
    [
        (
            "",
            """
            hook = net[0].weight.register_hook(lambda gradient: gradient * 2)
            at("changed", step)
            model(x).sum().backward()
            hook.remove()
            """,
        ),
        (
            "",
            """
            torch.set_default_dtype(torch.float64)
            at("changed", step)
            dist.barrier()
            torch.set_default_dtype(torch.float32)
            """,
        ),
        (
            """
            Task = enum.Enum("Task", "A")
            loader = [({"x": x, "task": Task.A}, pids) for x, pids in loader]
            """,
            """
            x = x.pop("x") if step in (3, 7) else x["x"]
            at("changed", step)
            """,
        ),
        (
            "work, summed = None, torch.zeros(1)",
            """
            if work:
                work.wait()
                seen.append(summed.item())
            summed = x.sum().reshape(1)
            at("changed", step)
            work = dist.all_reduce(summed, async_op=True)
            """,
        ),
    ],
    ids=["hook", "dtype", "enum", "async"],
)
def test_what_a_broken_step_leaves_behind(train, setup, top):
    run = train(("communication", 1, "changed", 3), ("exit", 1, "changed", 7), setup=setup, top=top)
    assert entries_of(run, 0) == 1, run.console


@long
def test_a_step_that_changes_the_models_keys_is_redone_from_a_new_set_up(train):
    top = 'if step == 3: prune.l1_unstructured(net[0], "weight", 0.5)'
    run = train(("communication", 1, "reduce", 3), setup="from torch.nn.utils import prune", top=top)
    assert "enters the resilient function again" in run.console


@long
def test_a_collective_that_outlasts_its_step_is_refused(launch, script):
    source = """
        import torch, torch.distributed as dist, rankguard

        @rankguard.resilient
        def train(job):
            job.protect(total=0)
            work = None
            for step in job.steps(3):
                if work:
                    work.wait()
                if job.rank == 0:
                    work = dist.all_reduce(torch.ones(1), async_op=True)

        train()
    """
    run = launch("--worker_num=2", script(source))
    assert (run.code, "a collective that still runs when its step ends" in run.console) == (1, True)


@long
def test_a_list_whose_first_entry_starts_like_an_arrays_goes_back(train):
    """A chunk starts with its first element's length, and one of these is the byte that marks an array."""
    setup = "lists = [[] for _ in range(80)]"
    top = """
        for size, texts in enumerate(lists if step == 3 else ()):
            texts.append("x" * size)
        count += sum(map(len, lists))
    """
    assert entries_of(train(setup=setup, top=top), 0) == 1


@long
def test_a_value_with_two_names_goes_back_after_it_is_kept_under_the_other(train, script):
    """The global is met only through the local's class, so a tree that is built again meets it first."""
    meters = """
        class Meter:
            def add(self, step):
                current.parts["late" if step == 7 else "early"][len(current.parts["late"]), step] = step
                current.calls = step

        def make():
            global current
            current = Meter()
            current.parts = {"early": {}, "late": {}}
            return current
    """
    script(meters, "meters.py")
    setup = "own = __import__('meters').make()"
    top = """
        if step >= 3:
            own.add(step)
        count += len(own.parts["late"])
    """
    run = train(("communication", 1, "reduce", 3), ("communication", 0, "reduce", 7), setup=setup, top=top)
    assert entries_of(run, 0) == 1


@long
def test_a_metric_whose_hash_changes_with_its_state(train):
    setup = """
        import torchmetrics
        net.metric = torchmetrics.SumMetric()
        job.protect(net=net)
    """
    top = """
        net.metric.update(step)
        count = int(net.metric.sum_value)
    """
    assert entries_of(train(setup=setup, top=top), 0) == 1
