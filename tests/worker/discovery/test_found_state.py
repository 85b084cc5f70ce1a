"""Real jobs whose state has no name. They need no framework, so they run on the other Python too."""

import pytest
from launching import JOBS, results_in

SECRET = "hf_9c1d4e7aNeverStored"
EVERYWHERE = [
    ("exit", 1, "top", 3),
    ("user", 0, "before", 6),
    ("exit", 0, "block", 9),
    ("exit", 1, "tail", 13),
    ("user", 1, "tail", 17),
    ("exit", 0, "top", 21),
]


@pytest.fixture
def unnamed(launch):
    def run_job(*flags, faults=()):
        flags = ["--worker_num=2", "--max_restarts=9", *flags]
        return launch(*flags, JOBS / "unnamed.py", faults=faults, TEST_SECRET=SECRET)

    return run_job


@pytest.fixture
def numpy_job(launch, script):
    def run_job(setup, step, *flags, after="pass", faults=(), steps=8):
        lines = [
            "import sys",
            f"sys.path.insert(0, {str(JOBS)!r})",
            "import faults, rankguard",
            "@rankguard.resilient(framework='numpy')",
            "def train(job):",
            *(f"    {line}" for line in setup.splitlines()),
            f"    for step in job.steps({steps}):",
            "        faults.at('top', step)",
            "        with job.update():",
            *(f"            {line}" for line in step.splitlines()),
            f"    {after}",
            "train()",
        ]
        return launch("--worker_num=2", *flags, script("\n".join(lines)), faults=faults)

    return run_job


def information(run):
    return [event["message"] for event in run.events("info")]


def test_it_comes_back_after_faults_anywhere_in_a_step_and_from_a_checkpoint(unnamed, tmp_path):
    expected = results_in(unnamed().assert_finished().folder, "unnamed")
    run = unnamed(faults=EVERYWHERE).assert_finished()
    saved = unnamed(f"--checkpoint_dir={tmp_path}/saved", "--checkpoint_every=15", faults=[]).assert_finished()
    resumed = unnamed(f"--resume_from={tmp_path}/saved/step_00000015").assert_finished()

    assert len(expected) == 2
    assert results_in(run.folder, "unnamed") == expected
    assert [event["exact"] for event in run.events("recovered")] == [True] * len(EVERYWHERE)
    assert [event["step"] for event in resumed.events("resumed")] == [15]
    assert results_in(resumed.folder, "unnamed") == expected
    assert not run.warnings()
    names = " ".join(information(saved))
    assert all(name in names for name in ("batch", "meter", "HISTORY", "late", "scale"))
    assert "VOCABULARY" not in names
    files = [path for folder in (tmp_path / "saved", saved.folder) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_what_cannot_come_back_is_refused_with_its_name_its_line_and_a_cure(numpy_job):
    run = numpy_job("rule = lambda: 0", "rule = lambda inner=rule: inner() + 1", after="print(rule())")

    assert run.code == 1
    assert "'rule' (line 6 of " in run.verdict
    assert "job.ignore('rule')" in run.verdict


def test_what_is_ignored_is_neither_refused_nor_restored(numpy_job):
    setup = "rule = lambda: 0\ncount = kept = 0\njob.ignore('rule', 'count', 'cuont')"
    step = "rule = lambda inner=rule: inner() + 1\ncount += 1\nkept += 1"
    run = numpy_job(setup, step, after="print('counted', rule(), count, kept)", faults=[("exit", 1, "top", 5)])

    run.assert_finished()
    assert "counted 3 3 8" in run.log(1)
    assert [event["exact"] for event in run.events("recovered")] == [True]
    assert run.warnings() == ["job.ignore() was given 'cuont', but the script has no such variable"]


def test_what_shows_only_late_does_not_end_the_job_but_makes_recoveries_inexact(numpy_job):
    step = "if step == 20:\n    rule = lambda: 1"
    run = numpy_job("rule = None", step, after="print(rule)", faults=[("exit", 1, "top", 25)], steps=30)

    (recovered,) = run.assert_finished().events("recovered")
    assert (recovered["exact"], recovered["inexact"]) == (False, ["rule"])


def test_variables_that_are_new_gone_or_of_another_type_are_listed_on_resuming(numpy_job, tmp_path):
    flag = f"--checkpoint_dir={tmp_path}/saved"
    meter = "class Meter: pass\nmeter = Meter()\nmeter.mean = 0\n"
    setup = meter + "kept = old = retyped = meter.best = 0"
    numpy_job(setup, "kept += 1\nold += 1\nretyped += 1\nmeter.best += 1\nmeter.mean = [step]", flag).assert_finished()
    setup = meter + "added = kept = 0\nretyped = []\nmeter.best = {}"
    step = "added += 1\nkept += 1\nretyped.append(step)\nmeter.best['last'] = step"
    after = "print('has', added, kept, retyped, meter.best, meter.mean)"
    run = numpy_job(setup, step, flag, after=after, steps=10).assert_finished()

    assert "has 2 10 [8, 9] {'last': 9} [7]" in run.log(0)
    (listing,) = [text for text in information(run) if "not those of the checkpoint" in text]
    assert "new: added; gone: old; of another type" in listing
    assert listing.endswith(": meter.best, retyped")


def test_a_rank_that_cannot_reset_an_iterator_gets_a_new_process_with_no_warning(launch, script):
    lines = [
        "import itertools, rankguard",
        "NUMBERS = itertools.count()",
        "@rankguard.resilient(framework='numpy')",
        "def train(job):",
        "    for step in job.steps(6):",
        "        assert next(NUMBERS) == step",
        "train()",
    ]
    run = launch("--worker_num=2", "--inject=exit:1:3", script("\n".join(lines))).assert_finished()

    assert sorted(run.started()) == [0, 0, 1, 1]
    assert not run.warnings()


@pytest.mark.parametrize(
    ("before", "started"), [("pass", [0, 1, 1]), ("registry.MODELS['own'] = 0", [0, 0, 1, 1])], ids=["alone", "mixed"]
)
def test_what_an_import_in_the_function_registers_outlasts_the_attempt(launch, script, before, started):
    script("MODELS = {}", "registry.py")
    script("import inner, registry\nregistry.MODELS['outer'] = 1", "plugin.py")
    script("import random, registry\nregistry.MODELS['inner'] = 2\nRNG = random.Random(0)", "inner.py")
    path = script(f"""
        import random, sys, rankguard, registry

        @rankguard.resilient(framework="numpy")
        def train(job):
            {before}
            import plugin
            from inner import RNG
            assert (registry.MODELS["outer"], registry.MODELS["inner"]) == (1, 2)
            assert RNG.random() == random.Random(0).random()
            for step in job.steps(6):
                RNG.random()

        train()
        assert "rankguard.worker" not in repr([sys.meta_path, type(sys.modules["plugin"].__loader__)])
        assert "exec_module" not in vars(sys.modules["plugin"].__loader__)
    """)
    run = launch("--worker_num=2", "--inject=exit:1:3", path).assert_finished()

    assert (sorted(run.started()), run.blamed()) == (started, [("exit", 1)])


def test_a_method_may_wrap_a_built_in(numpy_job):
    setup = """import functools
class Meter:
    count = 0
    __repr__ = functools.wraps(object.__repr__)(lambda self: f"counted {self.count}")
meter = Meter()"""
    run = numpy_job(setup, "meter.count += 1", after="print(meter)", faults=[("exit", 1, "top", 3)])

    assert "counted 8" in run.assert_finished().log(1)


def test_steps_go_on_calling_a_handle_that_an_earlier_step_has_opened(numpy_job):
    setup = "import types\nshard = log = None\nowner = types.SimpleNamespace()"
    step = [
        "if step % 4 == 0: shard = open(f'{job.rank}.shard{step}', 'a')",
        "if log is None: log = open(f'{job.rank}.log', 'a')",
        "if not hasattr(owner, 'log'): owner.log = open(f'{job.rank}.log', 'a')",
        "for file in (shard, log, owner.log): print(step, end='', file=file, flush=True)",
    ]
    run = numpy_job(setup, "\n".join(step), faults=[("exit", 1, "top", 2)]).assert_finished()

    assert [event["exact"] for event in run.events("recovered")] == [True]
    assert [(run.folder / f"1.shard{step}").read_text() for step in (0, 4)] == ["01", "4567"]
    assert (run.folder / "1.log").read_text() == "0011223344556677"
    assert [text for text in information(run) if "do nothing" in text and "'shard'" in text]
