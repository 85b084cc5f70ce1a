"""A third backend: parts are matrices, and the optimizer is SGD with momentum."""

import numpy as np

from rankguard.trainer import Backend


class NumpyBackend(Backend):
    def build(self):
        self.matrices = dict(self.parts)
        self.speeds = {name: 0 * self.parts[name] for name in self.trainable}

    def join(self, job):
        self.job = job
        job.protect(matrices=self.matrices, speeds=self.speeds)

    def compute(self, task, batches, rate):
        backbone, head = self.tasks[task]
        inputs, targets = map(np.concatenate, zip(*batches, strict=True))
        hidden = inputs @ self.matrices[backbone]
        outputs = hidden @ self.matrices[head]
        slope = 2 * (outputs - targets) / targets.size
        ranks = self.job.gather({backbone: inputs.T @ slope @ self.matrices[head].T, head: hidden.T @ slope})
        self.rate = rate
        self.gradients = {name: np.mean([own[name] for own in ranks], 0) for name in ranks[0]}
        return self.losses[task](outputs, targets), None

    def apply(self):
        for name in self.gradients.keys() & self.speeds.keys():
            self.speeds[name] = self.config.optimizer.momentum * self.speeds[name] + self.gradients[name]
            self.matrices[name] = self.matrices[name] - self.rate * self.speeds[name]

    def evaluate(self, task, batch):
        backbone, head = self.tasks[task]
        return self.losses[task](batch[0] @ self.matrices[backbone] @ self.matrices[head], batch[1])

    def weights(self):
        return {name: {"matrix": matrix} for name, matrix in self.matrices.items()}

    def load_weights(self, weights):
        self.matrices = {name: tree["matrix"] for name, tree in weights.items()}

    def optimizer_state(self):
        return self.speeds

    def load_optimizer_state(self, state):
        self.speeds |= state
