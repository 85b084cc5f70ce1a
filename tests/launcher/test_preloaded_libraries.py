"""The fork server imports the trainers' libraries with no flag, unless a worker would get something else."""

import json
import textwrap

import pytest
from launching import JOBS, with_path

# It stands in for a library, under that library's name.
LIBRARY = """
import os, random
PID, HOME = os.getpid(), os.environ.get("HF_HOME")
generator = random.Random()
"""
REPORT = "print(json.dumps([[m.PID != os.getpid(), m.HOME] for m in (peft, trl)]))"


@pytest.fixture
def site(tmp_path):
    def install(**additions):
        (tmp_path / "site").mkdir(exist_ok=True)
        for name in {"peft", "trl", *additions}:
            (tmp_path / f"site/{name}.py").write_text(LIBRARY + textwrap.dedent(additions.get(name, "")))
        return {"PYTHONPATH": with_path(tmp_path / "site")}

    return install


def scheduler_log(run):
    return (run.folder / "logs/scheduler.log").read_text()


def test_each_import_sees_what_the_script_has_set_by_then(launch, script, site):
    path = script(f"""
        import json, os, torch
        os.environ["HF_HOME"] = "fixed"
        os.environ["TOKENIZERS_PARALLELISM"] = str(False)
        import peft
        os.environ["HF_HOME"] = "computed" + os.environ["RANK"]
        import trl
        {REPORT}
        print(peft.generator.random())
    """)
    run = launch("--worker_num=2", path, **site()).assert_finished()
    (seen, draw), (other_seen, other_draw) = (run.log(rank).splitlines() for rank in range(2))
    assert json.loads(seen) == [[True, "fixed"], [False, "computed0"]]
    assert json.loads(other_seen) == [[True, "fixed"], [False, "computed1"]]
    assert draw != other_draw
    assert "import of trl to each worker, since the script may set HF_HOME before that" in scheduler_log(run)
    assert not run.warnings()


@pytest.mark.long
@pytest.mark.parametrize(
    ("addition", "reason"),
    [
        ("RANK = os.environ.get('LOCAL_RANK')", "it reads LOCAL_RANK"),
        ("import threading; threading.Timer(0.5, int).start()", "it starts the thread"),
        ("device = open('/dev/zero')", "it keeps /dev/zero open"),
        ("random.random()", "it draws random numbers after the script has set a seed"),
        ("os.environ['RANK']", "it raises KeyError"),
    ],
    ids=["rank", "thread", "device", "draw", "error"],
)
def test_an_import_that_cannot_be_shared_is_taken_back(launch, script, site, addition, reason):
    path = script(f"import json, os, random, peft\nrandom.seed(1)\nimport trl\n{REPORT}")
    run = launch(path, **site(trl=addition))
    assert json.loads(run.assert_finished().log(0)) == [[True, None], [False, None]]
    assert f"import of trl to each worker, since {reason}" in scheduler_log(run)


@pytest.mark.long
def test_a_variable_that_only_the_worker_sees(launch, script, site):
    path = script(f"import json, os, torch, settings, peft, trl\n{REPORT}")
    run = launch(path, **site(settings="os.environ['HF_HOME'] = 'hidden'")).assert_finished()
    assert json.loads(run.log(0)) == [[False, "hidden"]] * 2
    assert ["sets HF_HOME before importing peft" in warning for warning in run.warnings()] == [True]


def test_no_replacement_imports_the_real_libraries(launch, script):
    """Both kills come in one step, and a host has one standby, so at least one replacement does without."""
    path = script(f"""
        import os, sys
        os.environ["HF_HOME"] = "the-cache"
        sys.path.append({str(JOBS)!r})
        before = set(sys.modules)
        import accelerate, datasets, lightning, peft, torchmetrics, transformers
        from transformers import Trainer
        from trl import SFTTrainer
        cold = sorted(set(sys.modules) - before)
        import faults, rankguard, torch
        from huggingface_hub.constants import HF_HOME
        from lightning.pytorch.utilities import rank_zero_only
        ranks = [rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank]
        faults.trace("imported", cold=cold, ranks=ranks, home=HF_HOME)

        @rankguard.resilient
        def train(job):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            optimizer = torch.optim.SGD(model.parameters())
            job.protect(model=model, optimizer=optimizer)
            for step in job.steps(6):
                faults.at("step", step)
                with job.update():
                    optimizer.step()

        train()
    """)
    run = launch("--worker_num=2", path, faults=[("exit", 1, "step", 3)] * 2).assert_finished()
    imported = run.traced("imported")
    assert sorted(entry["rank"] for entry in imported) == [0, 1, 1, 1]
    assert all((one["cold"], one["ranks"], one["home"]) == ([], [one["rank"]] * 2, "the-cache") for one in imported)
    assert not run.warnings()
