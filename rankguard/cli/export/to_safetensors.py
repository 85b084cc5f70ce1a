"""Writes an item as safetensors, with the names and configs that transformers and PEFT look for."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rankguard.cli.export.arrays import Array
from rankguard.cli.export.item import Item
from rankguard.errors import UsageError
from rankguard.state.format.model_keys import ADAPTER_KEYS
from rankguard.state.format.tensor_file import lay_out

Tell = Callable[[str], None]

_MAX_LISTED = 3


def write_folder(item: Item, folder: Path, max_bytes: int, as_state_dict: bool, tell: Tell) -> str:
    """Returns what it has written, in words."""
    arrays, notes = _contents(item, as_state_dict, tell)
    if adapters := notes.get("adapters"):
        for name, adapter in adapters.items():
            place = folder if name == "default" or len(adapters) == 1 else folder / _as_folder_name(name)
            place.mkdir(exist_ok=True)
            _write(place / "adapter_model.safetensors", _of_adapter(adapter, arrays))
            _write_json(place / "adapter_config.json", adapter["config"])
        return f"the PEFT adapter{'s' * (len(adapters) > 1)} {', '.join(map(repr, adapters))}"
    groups = _grouped(arrays, max_bytes)
    if len(groups) == 1:
        _write(folder / "model.safetensors", arrays)
    else:
        weight_map: dict[str, str] = {}
        for number, group in enumerate(groups, 1):
            name = f"model-{number:05}-of-{len(groups):05}.safetensors"
            _write(folder / name, group)
            weight_map |= dict.fromkeys(group, name)
        index = {"metadata": {"total_size": sum(array.size for array in arrays.values())}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)
    for name in ("config", "generation_config"):
        if name in notes:
            _write_json(folder / f"{name}.json", notes[name])
    return "a transformers model" if "config" in notes else "a state dict"


def write_file(item: Item, path: Path, as_state_dict: bool, tell: Tell) -> str:
    """The tensors alone. Returns what it has written, in words."""
    arrays, notes = _contents(item, as_state_dict, tell)
    adapters = list(notes.get("adapters", {}).values())
    if len(adapters) > 1:
        raise UsageError(f"{item.name!r} has several adapters, so OUT must be a folder")
    _write(path, _of_adapter(adapters[0], arrays) if adapters else arrays)
    return "a PEFT adapter's tensors" if adapters else "a state dict"


def _contents(item: Item, as_state_dict: bool, tell: Tell) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays by name, and the notes of the Hugging Face model that they are, if any."""
    if not as_state_dict:
        for prefix in item.pretrained:  # a LightningModule often holds nothing but its model
            if prefix and all(key.startswith(prefix) for key in item.tree):
                item = item.module(prefix)
                break
    notes = {} if as_state_dict else item.pretrained.get("", {})
    if "problem" in notes:
        raise UsageError(f"{notes['problem']}; --state_dict exports the tensors under the model's own keys")
    if not (notes or as_state_dict):
        for prefix in item.pretrained:
            tell(f"{item.name!r} holds a Hugging Face model among other state; --module={prefix[:-1]} exports it alone")
        if not item.pretrained and any(str(key).startswith(ADAPTER_KEYS) for key in item.tree):
            tell(f"the checkpoint has no PEFT config for {item.name!r}, so it is exported as a whole state dict")
    arrays = {}
    others = []
    for name, value in _flattened(item.tree, ""):
        if not isinstance(value, Array):
            others.append(name)
        elif name in arrays:
            raise UsageError(f"two tensors of {item.name!r} would be called {name}")
        else:
            arrays[name] = value
    if not arrays:
        raise UsageError(f"{item.name!r} holds no tensor")
    if others:
        listed = ", ".join(others[:_MAX_LISTED]) + (", ..." if len(others) > _MAX_LISTED else "")
        tell(f"left out the values that are not tensors ({listed}); --format=dcp keeps them")
    return arrays, notes


def _flattened(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(member, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def _of_adapter(adapter: Mapping[str, Any], arrays: Mapping[str, Array]) -> dict[str, Array]:
    if missing := [key for key in adapter["keys"].values() if key not in arrays]:
        raise UsageError(f"the adapter's {missing[0]} is not in the checkpoint; --state_dict exports what is there")
    return {name: arrays[key] for name, key in adapter["keys"].items()}


def _as_folder_name(adapter: str) -> str:
    if Path(adapter).name != adapter or adapter in ("", ".."):
        raise UsageError(f"the adapter {adapter!r} has a name that no folder can have")
    return adapter


def _grouped(arrays: Mapping[str, Array], max_bytes: int) -> list[dict[str, Array]]:
    """By file. An array that is over the limit gets one of its own."""
    groups: list[dict[str, Array]] = []
    size = 0
    for name, array in arrays.items():
        if not groups or size + array.size > max_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = array
        size += array.size
    return groups


def _write(path: Path, arrays: Mapping[str, Array]) -> None:
    head, order = lay_out(arrays, {"format": "pt"})
    with path.open("wb") as file:
        file.write(head.data)
        for name in order:
            for rows in arrays[name].blocks():
                file.write(arrays[name].read(rows).data)


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
