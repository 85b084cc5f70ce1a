"""Makes a new DistributedDataParallel wrapper sum in the same order as the one that it replaces.

A wrapper's first backward pass uses one bucket layout. Later ones use another, built from the order in
which gradients became ready, and the layout decides the order of the sums. So that order is rank-local
state, and a new wrapper is taught it with a pass of zero gradients, in which no code of the script runs.
"""

import json
from collections import Counter
from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel

from rankguard.worker.leaves import Leaves
from rankguard.worker.torch import private


class Wrapper:
    def __init__(self, ddp: DistributedDataParallel, leaf: str) -> None:
        self.ddp = ddp
        self.leaf = leaf
        self._parameters = private.reduced_parameters(ddp)
        self._layout = b""
        self._loaded = b""
        # With static_graph, the first pass also fixes how often each gradient arrives.
        self._arrivals: Counter[int] = Counter()
        self._counters = [
            parameter.register_post_accumulate_grad_hook(partial(_count, self._arrivals, index))
            for index, (parameter, _) in enumerate(self._parameters if ddp.static_graph else ())
        ]
        self._settled = ddp.find_unused_parameters and not ddp.static_graph  # such a wrapper never rebuilds

    def save(self, leaves: Leaves) -> None:
        leaves[f"{self.leaf}/buckets"] = self._layout
        leaves[f"{self.leaf}/syncs buffers"] = bytes([self.ddp.require_forward_param_sync])

    def load(self, leaves: Leaves) -> None:
        if syncs := leaves.get(f"{self.leaf}/syncs buffers"):
            self.ddp.require_forward_param_sync = bool(syncs[0])
            self._loaded = leaves[f"{self.leaf}/buckets"]

    def note_layout(self) -> None:
        """Call it on all ranks, before a vote."""
        if self._settled:
            return
        order = None
        if rebuilt := private.rebuild_buckets(self.ddp):
            indices = {id(parameter): index for index, (parameter, _) in enumerate(self._parameters)}
            order, self._settled = [indices[id(parameter)] for parameter in rebuilt], True
        learnt = private.static_graph_is_learnt(self.ddp)
        if learnt:
            self.unhook()
        self._layout = json.dumps([order, list(self._arrivals.items()) if learnt else None]).encode()

    def resume(self) -> None:
        order, arrivals = json.loads(self._loaded) if self._loaded else (None, None)
        if arrivals is not None:
            self._throw_away_pass(list(Counter(dict(arrivals)).elements()))
        if order is not None:
            counts = dict(arrivals) if arrivals is not None else dict.fromkeys(order, 1)
            self._throw_away_pass([index for index in order for _ in range(counts.get(index, 0))])

    def unhook(self) -> None:
        while self._counters:
            self._counters.pop().remove()

    def _throw_away_pass(self, arrivals: list[int]) -> None:
        trains = [parameter.requires_grad for parameter, _ in self._parameters]
        with private.backward_without_forward(self.ddp):
            for index in arrivals:
                parameter, sparse = self._parameters[index]
                zeros = torch.zeros_like(parameter)
                parameter.requires_grad_().backward(zeros.to_sparse(1) if sparse else zeros)
        for (parameter, _), trained in zip(self._parameters, trains, strict=True):
            parameter.requires_grad_(trained).grad = None


def _count(arrivals: Counter[int], index: int, _: torch.Tensor) -> None:
    arrivals[index] += 1
