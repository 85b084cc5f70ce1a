"""Makes a DistributedDataParallel wrapper sum after a fault in the same order as in a run with no fault.

A wrapper's first backward pass uses one bucket layout. Later ones use another, built from the order in
which gradients became ready, and the layout decides the order of the sums. So that order is rank-local
state, and a new wrapper is taught it with a pass of zero gradients, in which no code of the script runs.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.arrivals import Arrivals
from rankguard.worker.frameworks.torch.state.host_memory import zeros_in_huge_pages
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor


class DdpBuckets:
    """The bucket layout of one wrapper, as a LocalStateOwner."""

    def __init__(self, ddp: DistributedDataParallel, key: str, arrivals: Arrivals) -> None:
        self.ddp = ddp
        self.key = key
        self._parameters = private.reduced_parameters(ddp)
        self.size = len(self._parameters)
        self._loaded = b""
        self._is_final = False
        self._indices = {id(parameter): index for index, (parameter, _) in enumerate(self._parameters)}
        self._follow(arrivals)

    def save(self, local_state: LocalState) -> None:
        local_state[f"{self.key}/buckets"] = self._layout
        local_state[f"{self.key}/syncs buffers"] = bytes([self.ddp.require_forward_param_sync])

    def load(self, local_state: LocalState, saved_key: str = "") -> None:
        """`saved_key` is for a wrapper that had another key when it was saved."""
        key = saved_key or self.key
        if syncs := local_state.get(f"{key}/syncs buffers"):
            self.ddp.require_forward_param_sync = bool(syncs[0])
            self._loaded = local_state[f"{key}/buckets"]

    def note_layout(self, with_peers: bool = True) -> None:
        """Call it on all ranks, at a vote or a commit."""
        if self._is_final:
            return
        self._arrivals.between_passes()
        skipping = private.intercepting_collectives(private.COLLECTIVES, private.Collective.skip)
        with contextlib.nullcontext() if with_peers else skipping:
            private.rebuild_buckets(self.ddp)
        is_final = private.has_rebuilt_buckets(self.ddp)
        order = [self._indices[key] for key in self._arrivals.order if key in self._indices] if is_final else []
        if is_final and with_peers and not self.ddp.static_graph:
            order = self._order_of_first_rank(order)
        self._is_final = is_final
        if is_final:
            self.unhook()
        counts = self._arrivals.counts if private.static_graph_is_learnt(self.ddp) else {}
        arrivals = sorted((self._indices[key], count) for key, count in counts.items() if key in self._indices)
        self._layout = json.dumps([order, arrivals]).encode()

    def rewind(self) -> None:
        """After `load`, for a wrapper that has been in use. Most often its reducer can go on as it is."""
        ddp = self.ddp
        keeps_no_more = not (ddp.find_unused_parameters or ddp.static_graph)
        if keeps_no_more and self._is_final and self._layout == self._loaded and not private.is_inside_backward(ddp):
            self._end_awaited_pass()
            return
        self._renew_reducer()

    def resume(self) -> None:
        """It needs no peer."""
        is_half_taught = self._arrivals.order and not (self._is_final or private.has_rebuilt_buckets(self.ddp))
        if is_half_taught and any(self._loaded_layout()) and private.can_renew_reducer(self.ddp):  # by a warm-up
            self._renew_reducer()
        order, _ = self._loaded_layout()
        if order and not (self._is_final or self.ddp.static_graph or self._arrivals.order):
            with private.without_all_reduce(self.ddp):
                self._dummy_backward(order)

    def resume_with_peers(self, all_have_set_up: bool) -> None:
        """With static_graph, a wrapper learns from the other ranks which parameters none of them uses."""
        if not self.ddp.static_graph or (self._arrivals.order and all_have_set_up):  # their warm-up has taught it
            return
        if self._arrivals.order:  # the ranks that have stayed are about to teach a new reducer
            self._renew_reducer()
        order, arrivals = self._loaded_layout()
        counts = Counter(dict(arrivals) if arrivals else order)
        if arrivals:
            self._dummy_backward(list(counts.elements()))
        if order:
            self._dummy_backward([index for index in order for _ in range(counts[index])])

    def unhook(self) -> None:
        self._arrivals.unhook()

    def _renew_reducer(self) -> None:
        self.unhook()
        with self._all_training():
            private.renew_reducer(self.ddp, self._parameters)
            self._follow(Arrivals(self.ddp, (parameter for parameter, _ in self._parameters)))

    def _follow(self, arrivals: Arrivals) -> None:
        self._arrivals = arrivals
        self._layout = b""
        self._is_final = self.ddp.find_unused_parameters and not self.ddp.static_graph  # it never rebuilds
        if self._is_final:
            self.unhook()

    def _loaded_layout(self) -> tuple[list[int], list[tuple[int, int]]]:
        order, arrivals = json.loads(self._loaded) if self._loaded else ([], [])
        return order, arrivals

    def _order_of_first_rank(self, own: list[int]) -> list[int]:
        """The rebuild has gone by that one, so a rank needs it to get the same layout with no peer."""
        order = dict.fromkeys([*own, *range(self.size)])
        shared = torch.tensor(list(order), device=self._parameters[0][0].device)
        dist.broadcast(shared, group=self.ddp.process_group, group_src=0)
        return shared.tolist()

    def _end_awaited_pass(self) -> None:
        """After a forward pass the reducer takes the next gradients for that pass's, even those under no_sync()."""
        first, *others = sorted(range(self.size), key=lambda index: self._parameters[index][0].numel())
        with private.without_all_reduce(self.ddp), self._gradients_set_aside():
            self._arrive([first])
            if private.is_inside_backward(self.ddp):
                self._arrive(others)

    def _dummy_backward(self, arrivals: list[int]) -> None:
        self._arrivals.between_passes()
        with self._gradients_set_aside(), private.backward_without_forward(self.ddp):
            self._arrive(arrivals)

    def _arrive(self, indices: list[int]) -> None:
        with self._all_training():
            for index in indices:
                parameter, sparse = self._parameters[index]
                if sparse or is_dtensor(parameter):
                    zeros = torch.zeros_like(parameter)
                    parameter.backward(zeros.to_sparse(1) if sparse else zeros)
                    continue
                if parameter.grad is None:  # page faults are most of this pass's time
                    parameter.grad = zeros_in_huge_pages(parameter)
                parameter.backward(parameter.new_zeros(()).expand(parameter.shape))

    @contextlib.contextmanager
    def _gradients_set_aside(self) -> Iterator[None]:
        gradients = [parameter.grad for parameter, _ in self._parameters]
        for parameter, _ in self._parameters:
            parameter.grad = None
        yield
        for (parameter, _), gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    @contextlib.contextmanager
    def _all_training(self) -> Iterator[None]:
        frozen = [parameter for parameter, _ in self._parameters if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_()
        yield
        for parameter in frozen:
            parameter.requires_grad_(False)
