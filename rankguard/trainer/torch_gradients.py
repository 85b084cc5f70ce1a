"""Keeps the ranks' torch models equal: it averages a task's gradients, and broadcasts rank 0's tensors.

DistributedDataParallel would not do: it regroups its buckets after the first step, so the first step after a restart
would sum in another order. With `find_unused_parameters` it runs a second collective instead, and reduces idle heads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rankguard.trainer.errors import ConfigError

_BUCKET_BYTES = 25 << 20


class GradientAverager:
    """All-reduces buckets in the same order on all ranks, each as soon as its gradients are there."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._buckets = list(_in_buckets(reversed(parameters)))  # about the order of a backward pass

    def run_backward(self, backward: Callable[[], None]) -> None:
        """A parameter that no rank has used is left without a gradient."""
        awaited = [set(map(id, bucket)) for bucket in self._buckets]
        sent: list[tuple[torch.Tensor, Any]] = []
        is_running = False

        def arrived(index: int, parameter: torch.Tensor) -> None:
            if not is_running:  # a fault has kept this hook from being removed
                return
            if index < len(sent):
                raise ConfigError("a parameter got its gradient twice; give torch's checkpoint use_reentrant=False")
            awaited[index].discard(id(parameter))
            while len(sent) < len(awaited) - 1 and not awaited[len(sent)]:  # the last has nothing left to overlap
                sent.append(_send(self._buckets[len(sent)]))

        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(arrived, index))
            for index, bucket in enumerate(self._buckets[:-1])
            for parameter in bucket
            if parameter.requires_grad
        ]
        try:
            is_running = True
            backward()
        finally:
            is_running = False
            for hook in hooks:
                hook.remove()
        sent += map(_send, self._buckets[len(sent) :])
        for bucket, (flat, work) in zip(self._buckets, sent, strict=True):
            work.wait()
            *means, uses = flat.split([*(parameter.numel() for parameter in bucket), len(bucket)])
            for index, (parameter, mean) in enumerate(zip(bucket, means, strict=True)):
                parameter.grad = mean.view_as(parameter) if parameter.grad is not None or uses[index] else None


def broadcast_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    with torch.no_grad():
        for bucket in _in_buckets(tensors):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            dist.broadcast(flat.view(torch.uint8), 0)  # gloo and NCCL each lack some types
            for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(values.view_as(tensor))


def _send(bucket: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Any]:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
    uses = bucket[0].new_tensor([p.grad is not None for p in bucket])
    flat = torch.cat([*(gradient.reshape(-1) for gradient in gradients), uses]).div_(dist.get_world_size())
    return flat, dist.all_reduce(flat, async_op=True)


def _in_buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        bucket, size = filling.pop(kind, ([], 0))
        bucket.append(tensor)
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[kind] = bucket, size
    yield from (bucket for bucket, _ in filling.values())
