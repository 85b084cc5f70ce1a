"""The small things that a step reads of tensors: the values of update(), and a GradScaler's state."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from rankguard.state.format.tree import SMALL_BYTES
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.device_reads import device_reads
from rankguard.worker.frameworks.torch.state.meshes import local
from rankguard.worker.frameworks.torch.state.readback import is_on_device
from rankguard.worker.frameworks.torch.state.tensors import flat_bytes

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def expect(values: object) -> bool:
    """Has the small tensors in them come with this reading's first copy. False if there are none on a device."""
    if not device_reads.reading:
        return False
    watches = [device_reads.watch(flat_bytes(piece)) for piece in _pieces_on_device(values) if _is_small(piece)]
    device_reads.expect(watches)
    return bool(watches)


class ValueInspector:
    """Tells whether tensors are finite. Of a large one, only the answer leaves its device."""

    def __init__(self) -> None:
        self._expected: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by id: a piece, and its summary

    def expect(self, values: object) -> None:
        self._expected = {id(piece): (piece, _summary_of(piece)) for piece in _pieces_on_device(values)}
        if self._expected:
            expect([summary for _, summary in self._expected.values()])

    def inspect(self, tensor: torch.Tensor) -> tuple[bool, float | None]:
        piece = local(tensor)
        is_scalar = _is_scalar(piece)
        if id(piece) in self._expected:
            _, summary = self._expected.pop(id(piece))
        else:
            summary = piece if is_scalar else _summary_of(piece)
        if is_on_device(summary) and _is_small(summary):
            (summary,) = _on_host([summary])
        value = summary.item()
        return (math.isfinite(value), float(value)) if is_scalar else (bool(value), None)


def state_dict_of(value: Any) -> Any:
    """A GradScaler's own would wait for the device twice."""
    tensors = private.scaler_tensors(value) if isinstance(value, torch.amp.GradScaler) else {}
    if tensors and all(map(is_on_device, tensors.values())):
        on_host = _on_host(list(tensors.values()), may_be_stale=True)
        value = private.scaler_with(value, dict(zip(tensors, on_host, strict=True)))
    return value.state_dict()


def _on_host(scalars: list[torch.Tensor], may_be_stale: bool = False) -> list[torch.Tensor]:
    contents = device_reads.read_tensors(list(map(flat_bytes, scalars)), may_be_stale)
    pairs = zip(contents, scalars, strict=True)
    return [torch.frombuffer(bytearray(data), dtype=scalar.dtype) for data, scalar in pairs]


def _summary_of(piece: torch.Tensor) -> torch.Tensor:
    return piece if _is_scalar(piece) else torch.isfinite(piece.detach()).all()


def _is_scalar(piece: torch.Tensor) -> bool:
    return piece.numel() == 1 and not piece.is_complex()


def _is_small(piece: torch.Tensor) -> bool:
    """And its bytes can be read as they lie."""
    if type(piece) not in _PLAIN or piece.layout is not torch.strided or piece.is_nested or piece.is_quantized:
        return False
    return 0 < piece.nbytes <= SMALL_BYTES and piece.is_contiguous() and not (piece.is_conj() or piece.is_neg())


def _pieces_on_device(values: object) -> Iterator[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        if is_on_device(values):
            yield local(values)
    elif isinstance(values, dict | list | tuple):
        for member in values.values() if isinstance(values, dict) else values:
            yield from _pieces_on_device(member)
