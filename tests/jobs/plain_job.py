"""What a job does, as ordinary loops. No code of rankguard takes part."""

import contextlib
from itertools import islice
from types import SimpleNamespace


class PlainJob:
    def __init__(self, rank, world_size):
        self.rank = rank
        self.world_size = world_size
        self.step = 0
        self.epoch = 0
        self.works = []
        self.finished = False

    def protect(self, **items):
        return SimpleNamespace(**items)

    def per_rank(self, value):
        return value

    def per_group(self, value, group):
        return value

    def ignore(self, *names):
        pass

    def once(self, function):
        return function()

    def update(self, *values):
        return contextlib.nullcontext()

    def finish(self):
        self.finished = True

    def every(self, function, steps=None, epochs=None):
        self.works.append((function, "step" if steps else "epoch", steps or epochs))

    def steps(self, count):
        for _ in range(count):
            yield self.step
            self.advance("step")

    def batches(self, loader, epochs=1, per_step=1):
        for _ in range(epochs):
            if hasattr(getattr(loader, "sampler", None), "set_epoch"):
                loader.sampler.set_epoch(self.epoch)
            batches = (batch for batch in loader)
            while window := list(islice(batches, per_step)):
                yield self.step, window if per_step > 1 else window[0]
                self.advance("step")
            self.advance("epoch")
            if self.finished:
                return

    def advance(self, counter):
        setattr(self, counter, getattr(self, counter) + 1)
        for function, unit, period in self.works:
            if unit == counter and getattr(self, counter) % period == 0:
                function()
