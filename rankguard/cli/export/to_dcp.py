"""Writes an item as a folder of `torch.distributed.checkpoint`, one block of a tensor at a time."""

import io
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType

from rankguard.cli.export.arrays import Array
from rankguard.cli.export.item import Item, Setting
from rankguard.errors import CheckpointError
from rankguard.worker.frameworks.torch.state.tensors import host_tensors


class _BlockPlanner(dcp.DefaultSavePlanner):
    """Its state dict has a tensor on the meta device for each array, whose blocks it reads as they are written."""

    def __init__(self) -> None:
        super().__init__()
        self._arrays: dict[int, Array] = {}  # by the id of that tensor

    def with_placeholders(self, value: Any) -> Any:
        if isinstance(value, Array):
            if not isinstance(dtype := getattr(torch, value.type_name, None), torch.dtype):
                raise CheckpointError(f"torch has no type for {value.name}, which is {value.type_name}")
            placeholder = torch.empty(value.shape, dtype=dtype, device="meta")
            self._arrays[id(placeholder)] = value
            return placeholder
        if isinstance(value, Setting):
            return host_tensors().from_raw(value.description, np.empty(0, np.uint8), share=True)
        if isinstance(value, Mapping):
            return {key: self.with_placeholders(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            count = len(self._arrays)
            members = [self.with_placeholders(member) for member in value]
            return type(value)(members) if len(self._arrays) == count else members  # torch looks into no tuple
        return value

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        self.plan = replace(plan, items=[block for item in plan.items for block in self._blocks_of(item)])
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor | io.BytesIO:
        if not write_item.tensor_data:
            return super().resolve_data(write_item)
        chunk = write_item.tensor_data.chunk
        dtype = write_item.tensor_data.properties.dtype
        rows = range(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0]) if chunk.sizes else range(1)
        raw = self._array_of(write_item).read(rows)
        if not len(raw):
            return torch.empty(chunk.sizes, dtype=dtype)
        return torch.from_numpy(raw).view(dtype).reshape(chunk.sizes)

    def _blocks_of(self, item: dcp.WriteItem) -> list[dcp.WriteItem]:
        if not item.tensor_data:
            return [item]
        array = self._array_of(item)
        if len(blocks := list(array.blocks())) == 1:
            return [item]
        items = []
        for rows in blocks:
            offsets = torch.Size([rows.start] + [0] * (len(array.shape) - 1))
            chunk = ChunkStorageMetadata(offsets, torch.Size([len(rows), *array.shape[1:]]))
            index = MetadataIndex(item.index.fqn, offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=replace(item.tensor_data, chunk=chunk)))
        return items

    def _array_of(self, item: dcp.WriteItem) -> Array:
        return self._arrays[id(self.state_dict[item.index.fqn])]


def write_folder(item: Item, folder: Path) -> str:
    """Returns what it has written, in words."""
    planner = _BlockPlanner()
    # torch holds all tensors of a file until that is closed. Without a copy ahead, it leaves any GPU alone.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(planner.with_placeholders(item.tree), storage_writer=writer, planner=planner, no_dist=True)
    except dcp.CheckpointException as failure:
        [(error, _)] = failure.failures.values()
        # torch.save reports a full disk as a RuntimeError, while it handles the OSError.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    return "a torch.distributed.checkpoint folder"
