"""Tensors as raw bytes."""

import io
import json
import math
from typing import Any

import numpy as np
import torch

from rankguard.state.format.device_buffer import DeviceBuffer, all_fetched, in_host_memory
from rankguard.state.format.shards import Shard
from rankguard.state.format.tree import SMALL_BYTES, Packed, Raw, Unpackable, from_raw, rebuild
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state import host_memory, staging
from rankguard.worker.frameworks.torch.state.meshes import Meshes, is_dtensor, local
from rankguard.worker.frameworks.torch.state.readback import is_on_device

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NOTHING = np.empty(0, np.uint8)


class TensorCodec:
    """The ArrayCodec for torch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.meshes = Meshes()

    def to_raw(self, value: object) -> tuple[Any, Raw | DeviceBuffer] | None:
        if isinstance(value, torch.dtype):
            return {"dtype": _name(value)}, _NOTHING
        if isinstance(value, torch.device):
            return {"device": value.type}, _NOTHING  # each rank has its own index
        if isinstance(value, torch.Size):
            return {"size": list(value)}, _NOTHING
        if not isinstance(value, torch.Tensor):
            return None
        if is_dtensor(value) and (piece := self.to_raw(local(value).contiguous())):
            of_piece, data = piece
            return of_piece | self.meshes.describe(value), data
        if type(value) not in _PLAIN:
            raise Unpackable(f"a {type(value).__name__}, which is neither a plain tensor nor a DTensor")
        if value.is_meta or value.is_quantized or value.is_nested or value.layout not in _LAYOUTS:
            raise Unpackable("a tensor that is on the meta device, quantized, nested or compressed")
        tensor = value.detach().resolve_conj().resolve_neg()
        description: dict[str, Any] = {
            "dtype": _name(tensor.dtype),
            "shape": list(tensor.shape),
            "device": tensor.device.type,
        }
        if tensor.is_sparse:
            parts = private.sparse_parts(tensor)
            description |= {"parts": [list(part.shape) for part in parts], "coalesced": tensor.is_coalesced()}
            if is_on_device(tensor):
                return description, _on_device(torch.cat([flat_bytes(part.contiguous()) for part in parts]))
            return description, np.concatenate([_bytes_of(part) for part in parts])
        if not tensor.is_contiguous():  # channels-last kernels sum in another order, so the layout counts
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            description["order"] = order
            tensor = tensor.permute(order)
        return description, _on_device(flat_bytes(tensor.contiguous())) if is_on_device(tensor) else _bytes_of(tensor)

    def shard(self, value: object) -> Shard | None:
        return self.meshes.shard(value) if is_dtensor(value) else None

    def from_raw(self, description: Any, raw: Raw | DeviceBuffer, share: bool) -> Any:
        if "mesh" in description:
            piece = _view(raw, _DTYPES[description["dtype"]], self.meshes.local_shape(description))
            return self.meshes.make(description, piece.to(self._place(description["device"]), copy=not share))
        if "size" in description:
            return torch.Size(description["size"])
        if "shape" not in description:
            return self._place(description["device"]) if "device" in description else _DTYPES[description["dtype"]]
        dtype = _DTYPES[description["dtype"]]
        shape = description["shape"]
        if "parts" in description:
            of_indices, of_values = description["parts"]
            split = math.prod(of_indices) * torch.int64.itemsize
            indices = _view(raw[:split], torch.int64, of_indices)
            values = _view(raw[split:], dtype, of_values)
            coalesced = description["coalesced"]
            tensor = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
        else:
            order = description.get("order", range(len(shape)))
            stored = _view(raw, dtype, [shape[dim] for dim in order])
            tensor = stored.permute([order.index(dim) for dim in range(len(shape))])
        return tensor if share else tensor.to(self._place(description["device"]), copy=True)

    def unpack_to_keep(self, packed: Packed) -> Any:
        """No tensor views the buffers, but at their last load the large ones become the tensors' own memory."""

        def make_array(index: int, kind: str, description: Any) -> object:
            raw = packed.buffers[index]
            may_keep = packed.is_last_load and kind == "framework" and len(raw) > SMALL_BYTES
            tensor = self._adopt(description, raw) if may_keep else None
            return from_raw(kind, description, raw, self, share=False) if tensor is None else tensor

        return rebuild(packed.skeleton, make_array)

    def allocate(self, size: int) -> Raw:
        return host_memory.allocate(size)

    def to_entry(self, tensor: torch.Tensor | None) -> bytes:
        if converted := self.to_raw(tensor):
            return b"".join([entry_header(converted[0]), all_fetched([converted[1]])[0].data])
        return b""

    def to_entry_in(self, tensor: torch.Tensor, room: io.BytesIO) -> bytes:
        """As `to_entry`. If nothing else refers to the bytes that `room` was made of, it gives them their new value.

        New memory costs several times as much as the copy into it, since each of its pages faults.
        """
        converted = self.to_raw(tensor)
        assert converted
        description, data = converted
        room.write(entry_header(description))
        for chunk in in_host_memory([data]):
            room.write(chunk.data)
        room.truncate()
        return room.getvalue()

    def equals_entry(self, tensor: torch.Tensor | None, entry: bytes) -> bool:
        """Whether `to_entry` would give it. It copies no large tensor that lies in one piece in host memory."""
        if not (converted := self.to_raw(tensor)):
            return not entry
        description, data = converted
        header = entry_header(description)
        offset = len(header)
        if len(entry) != offset + len(data) or not entry.startswith(header):
            return False
        for chunk in in_host_memory([data]):
            if not entry.startswith(chunk.data, offset):  # a memcmp, which == on a memoryview is not
                return False
            offset += len(chunk)
        return True

    def from_entry(self, entry: bytes, share: bool = False) -> torch.Tensor | None:
        if not entry:
            return None
        start = entry.index(b"\n") + 1
        raw = np.frombuffer(entry, np.uint8)[start:].copy()  # torch wants it aligned and writable
        tensor: torch.Tensor = self.from_raw(json.loads(entry[:start]), raw, share)
        return tensor

    def members(self, value: object) -> None:
        return None

    def fill(self, target: object, source: object, nested: bool) -> object | None:
        # A nested tensor may view something else, as a model's state_dict does. One that trains is an optimizer's.
        if not (isinstance(target, torch.Tensor) and isinstance(source, torch.Tensor)):
            return None
        may_write = target.requires_grad or not nested
        return target if may_write and copy_into(target, source) else None

    def _adopt(self, description: Any, raw: Raw | staging.DeviceBytes) -> torch.Tensor | None:
        if "parts" in description or (isinstance(raw, np.ndarray) and description["device"] != "cpu"):
            return None
        layout = local(self.from_raw(description, raw, share=True))
        piece = raw.adopted(layout) if isinstance(raw, staging.DeviceBytes) else host_memory.adopted(raw, layout)
        return self.meshes.make(description, piece) if piece is not None and "mesh" in description else piece

    def _place(self, kind: str) -> torch.device:
        if kind == self._device.type == "cuda" and self._device.index is None:
            return torch.device(kind, torch.cuda.current_device())
        return self._device if kind == self._device.type else torch.device(kind)


def entry_header(description: object) -> bytes:
    """What an entry has before the tensor's bytes."""
    return json.dumps(description).encode() + b"\n"


def host_tensors() -> TensorCodec:
    return TensorCodec(torch.device("cpu"))


def copy_into(target: torch.Tensor, source: torch.Tensor) -> bool:
    """False if it cannot."""
    if is_dtensor(target) or is_dtensor(source):
        alike = is_dtensor(target) and is_dtensor(source) and target.placements == source.placements
        return alike and copy_into(local(target), local(source))
    if _form_of(target) != _form_of(source):
        return False
    if target.is_inference() or (not target.is_sparse and 0 in target.stride() and target.numel() > 1):
        return False  # made under inference_mode or by expand(), so it cannot be written
    with torch.no_grad():
        target.copy_(source)
    return True


def _form_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.layout, tensor.device


def _bytes_of(tensor: torch.Tensor) -> Raw:
    """A copy of a small tensor, and a view of a large one, which holds until the script's code runs again."""
    if not tensor.numel():
        return _NOTHING
    view = host_memory.host_view(flat_bytes(tensor.cpu().contiguous()))
    return view if len(view) > SMALL_BYTES else view.copy()


def _on_device(flat: torch.Tensor) -> Raw | DeviceBuffer:
    return staging.DeviceBytes(flat) if len(flat) else _NOTHING


def flat_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.detach().as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _view(raw: Raw | DeviceBuffer, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    if isinstance(raw, staging.DeviceBytes):
        return raw.flat.view(dtype).reshape(shape)
    return torch.from_numpy(raw).view(dtype).reshape(shape) if len(raw) else torch.empty(shape, dtype=dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_LAYOUTS = (torch.strided, torch.sparse_coo)
_DTYPES = {_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
