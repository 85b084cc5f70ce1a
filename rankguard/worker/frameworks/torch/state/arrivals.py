"""The order in which a DistributedDataParallel wrapper gets its gradients, until it has rebuilt its buckets by that."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch.nn.parallel import DistributedDataParallel

from rankguard.worker.frameworks.torch import private


class Arrivals:
    """It starts as the wrapper is made, since a script may run passes to warm up before its loop. Keys are ids."""

    def __init__(self, ddp: DistributedDataParallel, parameters: Iterable[torch.Tensor]) -> None:
        self.order: dict[int, None] = {}  # in the last pass before the rebuild
        self.counts: Counter[int] = Counter()  # with static_graph, the first pass fixes how often each comes
        self._ddp = ddp
        self._in_first_pass = True
        trained = (parameter for parameter in parameters if parameter.requires_grad)
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._note) for parameter in trained]

    def between_passes(self, *_: object) -> None:
        self._in_first_pass = not private.static_graph_is_learnt(self._ddp)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, parameter: torch.Tensor) -> None:
        if not private.has_reducer(self._ddp):
            return
        if self._ddp.static_graph and self._in_first_pass:
            if not self.counts:
                self._hooks.append(self._ddp.register_forward_pre_hook(self.between_passes))
            self.counts[id(parameter)] += 1
        if not private.has_rebuilt_buckets(self._ddp):
            self.order.pop(id(parameter), None)  # its last arrival counts
            self.order[id(parameter)] = None
