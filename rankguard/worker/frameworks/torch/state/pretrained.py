"""What `rankguard export` must know of the transformers and PEFT models in a module, as JSON for its checkpoints.

It imports neither library unless the script has, reads no weight, and reaches no network.
"""

import contextlib
import json
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from rankguard.state.format.model_keys import ADAPTER_KEYS, without_compile

_MODEL_TYPES = {"peft.peft_model": "PeftModel", "transformers.modeling_utils": "PreTrainedModel"}


class Pretrained:
    """Describes a model again only when its keys, its configs or what trains in it have changed."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[nn.Module, tuple[object, dict[str, Any]]] = weakref.WeakKeyDictionary()

    def describe(self, root: nn.Module, state: Mapping[str, Any], wrapper_prefix: str) -> dict[str, Any]:
        """By the prefix of each model's keys. `state` is the root's state dict, with its own tensors."""
        types = tuple(getattr(sys.modules.get(module), name, ()) for module, name in _MODEL_TYPES.items())
        if not any(types) or not (models := list(dict.fromkeys(_outermost(root, types)))):
            return {}
        state = {key.removeprefix(wrapper_prefix): item for key, item in state.items() if torch.is_tensor(item)}
        tensors = [(key, tensor.requires_grad, tensor.dtype) for key, tensor in state.items()]
        version = (tensors, list(map(_settings_of, models)))
        if root not in self._known or self._known[root][0] != version:
            self._known[root] = (version, dict(filter(None, (_located(model, state) for model in models))))
        return self._known[root][1]


def _outermost(module: nn.Module, types: Any) -> Iterator[Any]:
    if isinstance(module, types):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, types)


def _settings_of(model: Any) -> str:
    configs = [getattr(model, name, None) for name in ("config", "generation_config", "peft_config")]
    try:
        return repr([getattr(config, "__dict__", config) for config in configs])
    except Exception:  # a nested config is shown as JSON, which it may not be; `_located` reports that
        return ""


def _located(model: Any, outer: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The prefix comes from the tensors, since wrappers may leave their names out of a state dict."""
    state = {without_compile(key): value for key, value in model.state_dict(keep_vars=True).items()}
    first = next(iter(state), "")
    names = (without_compile(key) for key, value in outer.items() if state and value is state[first])
    if not (name := next((name for name in names if f".{name}".endswith(f".{first}")), None)):
        return None
    try:
        notes = json.loads(json.dumps(_adapters_of(model, state) or _configs_of(model), default=_as_json))
    except Exception as error:  # training must not end for what only an export needs
        notes = {"problem": f"the job could not describe its {type(model).__name__} ({error})"}
    return name.removesuffix(first), notes


def _configs_of(model: Any) -> dict[str, Any]:
    """As `save_pretrained` writes them."""
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    if not model.can_generate():
        return {"config": config}
    generation = json.loads(model.generation_config.to_json_string())
    generation.pop("compile_config", None)
    return {"config": config, "generation_config": generation}


def _adapters_of(model: Any, state: Mapping[str, Any]) -> dict[str, Any] | None:
    """Each has its config, and the model's key for each name in its file."""
    if not (configs := getattr(model, "peft_config", None)):
        return None
    keys = {name: _adapter_keys(model, name, state) for name in configs}
    if not any(keys.values()):  # they have been merged into the weights
        return None
    # PEFT would leave these out, and the export would not be the trained model. It does load them.
    taken = {id(state[key]) for found in keys.values() for key in found.values()}
    trained = [key for key, value in state.items() if getattr(value, "requires_grad", False) and id(value) not in taken]
    is_wrapped = isinstance(model, sys.modules["peft"].PeftModel)
    prefix = "" if is_wrapped else ADAPTER_KEYS  # transformers' add_adapter() puts the layers into the model itself
    base = model.get_base_model() if is_wrapped else model
    adapters = {}
    for name, config in configs.items():
        document = config.to_dict() | {"inference_mode": True}
        if config.base_model_name_or_path is None:
            document["base_model_name_or_path"] = getattr(base, "name_or_path", "") or None
        if config.task_type is None:
            kind = next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))
            document["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        names = keys[name] | {key: key for key in trained}
        adapters[name] = {"config": document, "keys": {prefix + saved: key for saved, key in names.items()}}
    return {"adapters": adapters}


def _adapter_keys(model: Any, name: str, state: Mapping[str, Any]) -> dict[str, str]:
    """PEFT itself picks and names them, from placeholders: it would gather sharded tensors."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    computed = ValueError(f"PEFT computes the saved tensors of the adapter {name!r}, and rankguard only copies them")
    if config.is_prompt_learning:  # PEFT would run the encoder
        if list(model.prompt_encoder[name].state_dict()) != ["embedding.weight"]:
            raise computed
        return {"prompt_embeddings": f"prompt_encoder.{name}.embedding.weight"}
    if config.peft_type == "ADALORA" and config.rank_pattern:  # PEFT would also rewrite the live config
        raise computed
    placeholders = {key: torch.empty(0, device="meta") for key in state}
    key_of = {id(placeholder): key for key, placeholder in placeholders.items()}
    saved = get_peft_model_state_dict(model, placeholders, name, save_embedding_layers=_needs_embeddings(model, config))
    if any(id(tensor) not in key_of for tensor in saved.values()):
        raise computed
    return {saved_name: key_of[id(tensor)] for saved_name, tensor in saved.items()}


def _needs_embeddings(model: Any, config: Any) -> bool:
    """PEFT saves them if they are adapted or resized. Left to itself, it would ask the Hub for their first size."""
    from peft.utils.other import EMBEDDING_LAYER_NAMES

    if not hasattr(model, "get_input_embeddings"):
        return False
    targets = getattr(config, "target_modules", None) or ()
    trains_tokens = config.peft_type == "TRAINABLE_TOKENS" or getattr(config, "trainable_token_indices", None)
    if any(name in targets for name in EMBEDDING_LAYER_NAMES) and not trains_tokens:
        return True
    if source := config.base_model_name_or_path:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            first = type(model.config).from_pretrained(source, local_files_only=True)
            return bool(first.vocab_size != model.config.vocab_size)
    return False


def _as_json(value: object) -> object:
    if isinstance(value, set):
        return sorted(value)
    raise TypeError(f"its config holds a {type(value).__name__}")
