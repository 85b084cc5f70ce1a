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

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch import private


class DdpBuckets:
    """The bucket layout of one wrapper, as a LocalStateOwner."""

    def __init__(self, ddp: DistributedDataParallel, key: str) -> None:
        self.ddp = ddp
        self.key = key
        self._parameters = private.reduced_parameters(ddp)
        self.size = len(self._parameters)
        self._layout = b""
        self._loaded = b""
        self._order: dict[int, None] = {}  # of the gradients in the last pass before the rebuild
        self._arrivals: Counter[int] = Counter()  # with static_graph, the first pass fixes how often each comes
        self._is_final = ddp.find_unused_parameters and not ddp.static_graph  # such a wrapper never rebuilds
        self._learns_from_peers = ddp.static_graph  # which parameters no rank uses
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._gradient_arrived, index))
            for index, (parameter, _) in enumerate(self._parameters)
            if not self._is_final
        ]
        self._between_passes()
        if self._in_first_pass:
            self._hooks.append(ddp.register_forward_pre_hook(self._between_passes))

    def save(self, local_state: LocalState) -> None:
        local_state[f"{self.key}/buckets"] = self._layout
        local_state[f"{self.key}/syncs buffers"] = bytes([self.ddp.require_forward_param_sync])

    def load(self, local_state: LocalState, saved_key: str = "") -> None:
        """`saved_key` is for a wrapper that had another key when it was saved."""
        key = saved_key or self.key
        if syncs := local_state.get(f"{key}/syncs buffers"):
            self.ddp.require_forward_param_sync = bool(syncs[0])
            self._loaded = local_state[f"{key}/buckets"]

    def note_layout(self) -> None:
        """Call it on all ranks, at a vote or a commit."""
        if self._is_final:
            return
        self._between_passes()
        private.rebuild_buckets(self.ddp)
        self._is_final = private.has_rebuilt_buckets(self.ddp)
        if self._is_final:
            self.unhook()
        arrivals = sorted(self._arrivals.items()) if private.static_graph_is_learnt(self.ddp) else []
        self._layout = json.dumps([list(self._order) if self._is_final else [], arrivals]).encode()

    def resume(self) -> None:
        order, arrivals = json.loads(self._loaded) if self._loaded else ([], [])
        counts = Counter(dict(arrivals) if arrivals else order)
        if arrivals:
            self._dummy_backward(list(counts.elements()))
        if order and self._learns_from_peers:
            self._dummy_backward([index for index in order for _ in range(counts[index])])
        elif order:
            with private.without_all_reduce(self.ddp):
                self._dummy_backward(order)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _gradient_arrived(self, index: int, _: torch.Tensor) -> None:
        if not private.has_rebuilt_buckets(self.ddp):
            self._order.pop(index, None)  # its last arrival counts
            self._order[index] = None
        if self._in_first_pass:
            self._arrivals[index] += 1

    def _between_passes(self, *_: object) -> None:
        self._in_first_pass = self.ddp.static_graph and not private.static_graph_is_learnt(self.ddp)

    def _dummy_backward(self, arrivals: list[int]) -> None:
        trains = [parameter.requires_grad for parameter, _ in self._parameters]
        self._between_passes()
        with private.backward_without_forward(self.ddp):
            for index in arrivals:
                parameter, sparse = self._parameters[index]
                zeros = torch.zeros_like(parameter)
                parameter.requires_grad_().backward(zeros.to_sparse(1) if sparse else zeros)
        for (parameter, _), trained in zip(self._parameters, trains, strict=True):
            parameter.requires_grad_(trained)
            parameter.grad = None
