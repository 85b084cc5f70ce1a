"""Any backend, with the fault points of jobs/faults.py in it. TEST_BACKEND names the backend."""

import itertools
import os
import pkgutil
import signal
import sys

import configs
import faults

_BACKENDS = {
    "numpy": "numpy_backend:NumpyBackend",
    "torch": "rankguard.trainer.torch_backend:TorchBackend",
    "jax": "rankguard.trainer.jax_backend:JaxBackend",
}
_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.symlink", "os.truncate", "os.mkdir", "os.rmdir")

if os.environ.get("TEST_WATCH_REPAIR"):
    pkgutil.resolve_name("repair_watch:start")()


class FaultyBackend(pkgutil.resolve_name(_BACKENDS[os.environ["TEST_BACKEND"]])):
    """Steps count from 1, as the trainer shows them."""

    def join(self, job):
        self.own_job = job
        faults.trace("join")
        faults.at("join")
        super().join(job)

    @property
    def done(self):
        return self.plan.first_step + self.own_job.step

    def compute(self, task, batches, rate):
        faults.trace("task", step=self.done + 1, task=task)
        is_nan = faults.due("nan", self.done + 1) or os.environ.get("TEST_BAD_STEP") == str(self.done + 1)
        faults.at("step", self.done + 1)
        return super().compute(task, [(x, y * float("nan")) for x, y in batches] if is_nan else batches, rate)

    def apply(self):
        super().apply()
        faults.at("update", self.done + 1)

    def evaluate(self, task, batch):
        faults.trace("evaluate")
        faults.at("evaluate", self.done)
        return super().evaluate(task, batch)

    def learning_rate(self, step):
        if step < self.done:
            faults.at("display", self.done)
        return super().learning_rate(step)

    @classmethod
    def write(cls, path, checkpoint):
        faults.trace("write")
        super().write(path, checkpoint)
        faults.at("best" if "best" in path.name else "save", checkpoint["step"])


def stream():
    for seed in itertools.count():
        faults.trace("load")
        yield configs.points(4, seed)


class Traced:
    def __len__(self):
        return 36

    def __getitem__(self, index):
        faults.trace("sample", index=index)
        return index


def with_sampler(rank, world_size):
    """Its global batch is 6 on any number of ranks."""
    from torch.utils.data import DataLoader, DistributedSampler

    inputs, targets = configs.points(36)
    sampler = DistributedSampler(Traced(), world_size, rank)
    return DataLoader(Traced(), 6 // world_size, sampler=sampler, collate_fn=lambda rows: (inputs[rows], targets[rows]))


def own_share(rank, world_size):
    return [configs.points(4, seed) for seed in range(rank, 36, world_size)]


def die_at_a_file_operation():
    """Rank 0's first process dies at its first operation in the folder of results, the next at its second..."""
    lives = faults.OUT / "lives"
    with lives.open("a") as file:
        file.write(".")
    fatal = 1 + lives.stat().st_size % int(os.environ["TEST_FILE_OPERATIONS"])
    operations = itertools.count(1)

    def audit_hook(event, arguments):
        if event in _FILE_EVENTS and "out/" in f"{arguments[0]}/{arguments[1]}" and next(operations) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_hook)


if "TEST_FILE_OPERATIONS" in os.environ and "RANKGUARD_SEAT" in os.environ and not faults.RANK:
    die_at_a_file_operation()
