"""All use of the private API of Lightning's `Trainer`, which has two import names."""

import contextlib
import importlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rankguard.integrations.hooking import wrapping
from rankguard.worker import TrainerLoop
from rankguard.worker.frameworks.torch.private import all_groups

TESTED_VERSION = "2.6"
FIT_METHOD = "_fit_impl"  # inside the handler that tears the trainer down after an exception
SWA_SCHEDULE = "_swa_scheduler"  # an attribute of StochasticWeightAveraging

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_CONNECTOR_FIELDS = ("_progress_bar_metrics", "_logged_metrics", "_callback_metrics", "_current_fx", "_first_loop_iter")
_METRIC_FIELDS = ("has_reset", "_forward_cache", "_computed", "_update_count", "cumulated_batch_size")
_FOLDER_FIELDS = ("_root_dir", "_save_dir", "_sub_dir")
_SCALARS = (bool, int, float, str)

Wrapper = Callable[..., Any]


class Internals:
    def __init__(self, trainer: Any, package: str) -> None:
        self.trainer = trainer
        self.pl: Any = importlib.import_module(_PACKAGES[package])
        self._call = self._module("trainer.call")
        self._result = self._module("trainer.connectors.logger_connector.result")
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._forward: dict[str, object] = {}

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self.pl.__name__}.{name}")

    # The set-up

    @property
    def start_method(self) -> str:
        return str(getattr(self.trainer.strategy, "_start_method", "popen"))

    def backend(self) -> str:
        strategy = self.trainer.strategy
        return strategy._get_process_group_backend() if hasattr(strategy, "_get_process_group_backend") else "gloo"

    @contextlib.contextmanager
    def leaving_signals_alone(self) -> Iterator[None]:
        """Lightning's handler of SIGTERM runs a collective wherever the rank is. rankguard saves and stops instead."""
        with (
            wrapping(self.trainer._signal_connector, "register_signal_handlers", lambda _: None),
            wrapping(self._epoch_loop, "_broadcast_sigterm_tensor", lambda _: None),
        ):
            yield

    def wrapping_setup_hooks(self, wrapper: Wrapper) -> AbstractContextManager[None]:
        """They open the loggers. The wrapper gets the original and the trainer."""
        return wrapping(self._call, "_call_setup_hook", wrapper)

    def wrapping_fit_loop(self, wrapper: Callable[[], None]) -> AbstractContextManager[None]:
        return wrapping(self._fit_loop, "run", lambda _: wrapper())

    def wrapping_callback_hooks(self, wrapper: Wrapper) -> AbstractContextManager[None]:
        """The wrapper gets the original, the trainer, the hook's name and its arguments."""
        return wrapping(self._call, "_call_callback_hooks", wrapper)

    def wrapping_training_step(self, wrapper: Callable[[dict[str, Any]], None]) -> AbstractContextManager[None]:
        """The wrapper gets the outputs for on_train_batch_end(), before the backward pass."""

        def run(training_step: Wrapper, kwargs: object) -> Any:
            result = training_step(kwargs)
            wrapper({} if result.loss is None else result.asdict())
            return result

        return wrapping(self._epoch_loop.automatic_optimization, "_training_step", run)

    def after_clipping(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        """The last moment before an optimizer changes the weights."""
        return _calling_after(self.trainer.precision_plugin, "_after_closure", call)

    def begin_training(self) -> bool:
        """False if there is nothing to train."""
        fit_loop = self._fit_loop
        fit_loop.setup_data()
        if fit_loop.skip:
            return False
        fit_loop.reset()
        fit_loop.on_run_start()
        if self.trainer.enable_validation:  # it runs collectives, which a replacement could not do later, alone
            self.trainer.validating = True
            self._epoch_loop.val_loop.setup_data()
            self.trainer.training = True
        self._forward = {
            name: value for name, value in vars(self.trainer.lightning_module).items() if name == "forward"
        }
        return True

    def end_training(self) -> None:
        self._fit_loop._restarting = False
        self._fit_loop.on_run_end()

    def describe_classes(self, loop: TrainerLoop) -> None:
        """The loops' own state is kept by `read_progress` and `read_results`."""
        pl = self.pl
        fetchers = self._module("loops.fetchers")
        combining = self._module("utilities.combined_loader")
        loop.leave_alone(pl.Trainer, self._module("loops.loop")._Loop)
        loop.look_into(pl.Trainer, leave_out=[FIT_METHOD, "save_checkpoint", "should_stop", "accumulate_grad_batches"])
        loop.look_into(pl.LightningModule, leave_out=["forward", "_trainer", "_current_fx_name", "_metric_attributes"])
        loop.look_into(pl.callbacks.ModelCheckpoint, leave_out=["file_exists", "_fs", "_last_time_checked"])
        loop.look_into(fetchers._DataFetcher, leave_out=["_start_profiler", "_stop_profiler"])
        loop.look_into(fetchers._DataFetcherWrapper)
        loop.look_into(combining.CombinedLoader, leave_out=["_spec"])
        loop.look_into(combining._ModeIterator)
        loop.look_into(self._module("overrides.distributed")._DatasetSamplerWrapper, leave_out=["_sampler_list"])
        loop.look_into(pl.callbacks.StochasticWeightAveraging, leave_out=[SWA_SCHEDULE])

    def data_sources(self) -> dict[str, object]:
        validation = self._epoch_loop.val_loop._combined_loader
        loaders = [] if validation is None else validation.flattened
        return {"train_data": self._fit_loop._data_fetcher, "validation_data": loaders}

    # Lightning's own checkpoints

    def wrapping_load(self, wrapper: Callable[[dict[str, Any]], None]) -> AbstractContextManager[None]:
        """The wrapper gets the checkpoint once the module and the callbacks have. It is empty if there is none."""
        connector = self.trainer._checkpoint_connector
        return _calling_after(
            connector, "_restore_modules_and_callbacks", lambda: wrapper(connector._loaded_checkpoint)
        )

    def call_load_hooks(self, checkpoint: dict[str, Any]) -> None:
        connector = self.trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        self._call._call_lightning_module_hook(self.trainer, "on_load_checkpoint", checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector._loaded_checkpoint = {}

    def after_loading_loops(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        """That moment comes also if there is no checkpoint."""
        return _calling_after(self.trainer._checkpoint_connector, "restore_training_state", call)

    def load_loops(self, checkpoint: dict[str, Any]) -> None:
        connector = self.trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        connector.restore_loops()
        connector._loaded_checkpoint = {}

    @staticmethod
    def file_system_of(model_checkpoint: Any) -> Any:
        return model_checkpoint._fs

    @staticmethod
    def path_in(file_system: Any, path: object) -> str:
        """As the file system's listings have it."""
        return str(file_system._strip_protocol(str(path)))

    # The parts of its loops

    @property
    def is_fit_done(self) -> bool:
        return bool(self._fit_loop.done)

    @property
    def is_epoch_done(self) -> bool:
        return bool(self._epoch_loop.done)

    @property
    def completed_batches(self) -> int:
        return int(self._epoch_loop.batch_progress.total.completed)

    @property
    def is_accumulating(self) -> bool:
        return bool(self.trainer.lightning_module.automatic_optimization and self._epoch_loop._should_accumulate())

    @property
    def is_validation_due(self) -> bool:
        return bool(self._epoch_loop._should_check_val_fx(self._fit_loop._data_fetcher))

    def start_epoch(self) -> None:
        self._fit_loop.on_advance_start()
        with wrapping(self._epoch_loop, "run", lambda *_: None):
            self._fit_loop.advance()  # for its checks
        self._epoch_loop.reset()
        self._epoch_loop.on_run_start(self._fit_loop._data_fetcher)

    def run_batch(self) -> None:
        """Raises StopIteration at the epoch's end."""
        self._epoch_loop.advance(self._fit_loop._data_fetcher)

    def skip_batch(self) -> None:
        fetcher = self._fit_loop._data_fetcher
        progress = self._epoch_loop.batch_progress
        next(fetcher)
        progress.increment_by(1, is_last_batch=fetcher.done)

    def end_batch(self, outputs: object, batch: object, batch_size: int | None) -> None:
        """What `run_batch` does from its call of on_train_batch_end()."""
        trainer = self.trainer
        self._epoch_loop._results.batch_size = batch_size
        arguments = (trainer, "on_train_batch_end", outputs, batch, self._epoch_loop.batch_idx)
        self._call._call_callback_hooks(*arguments)
        self._call._call_lightning_module_hook(*arguments)
        trainer._logger_connector.on_batch_end()
        self._epoch_loop.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def batch_size(self, batch: object) -> int | None:
        """As self.log() works it out."""
        if (known := self._epoch_loop._results.batch_size) is not None:
            return int(known)
        with contextlib.suppress(RecursionError):
            return next(self._module("utilities.data")._extract_batch_size(batch), None)
        return None

    def validate_if_due(self) -> None:
        self._epoch_loop.on_advance_end(self._fit_loop._data_fetcher)
        self.end_iteration()

    def end_iteration(self) -> None:
        self._epoch_loop.on_iteration_done()

    def end_epoch(self) -> None:
        self._fit_loop.on_advance_end()
        self._fit_loop.on_iteration_done()

    def forget_broken_call(self) -> None:
        """Lightning routes each step through the wrapper by swapping forward(), and has no `finally` for that."""
        module = self.trainer.lightning_module
        vars(module).pop("forward", None)
        vars(module).update(self._forward)
        module._current_fx_name = None
        if isinstance(wrapper := self.trainer.strategy.model, DistributedDataParallel):
            wrapper.require_backward_grad_sync = True

    # Their state. It is read three times a step, and plain values are quicker to keep as one text.

    def read_progress(self) -> str:
        """What an optimizer's step changes. It is the same on all ranks."""
        return json.dumps([_read_loop(loop) for loop in self._training_loops()])

    def write_progress(self, states: str) -> None:
        for loop, state in zip(self._training_loops(), json.loads(states), strict=True):
            _write_loop(loop, state)

    def read_results(self) -> dict[str, Any]:
        """What self.log() has gathered, and all else that may differ between ranks."""
        trainer = self.trainer
        validation = self._epoch_loop.val_loop
        return {
            "training": self._read_collection(self._epoch_loop._results),
            "validation": self._read_collection(validation._results),
            "validation loop": json.dumps(_read_loop(validation)),
            "validation batches": dict(validation._seen_batches_per_dataloader),
            "connector": {name: getattr(trainer._logger_connector, name) for name in _CONNECTOR_FIELDS},
            "should_stop": bool(trainer.should_stop),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
        }

    def write_results(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        validation = self._epoch_loop.val_loop
        self._write_collection(self._epoch_loop._results, state["training"])
        self._write_collection(validation._results, state["validation"])
        _write_loop(validation, json.loads(state["validation loop"]))
        validation._seen_batches_per_dataloader.clear()
        validation._seen_batches_per_dataloader.update(state["validation batches"])
        vars(trainer._logger_connector).update(state["connector"])
        trainer.should_stop = state["should_stop"]
        trainer.accumulate_grad_batches = state["accumulate_grad_batches"]
        trainer.training = True

    def _training_loops(self) -> list[Any]:
        epoch_loop = self._epoch_loop
        return [self._fit_loop, epoch_loop, epoch_loop.automatic_optimization, epoch_loop.manual_optimization]

    def _read_collection(self, results: Any) -> dict[str, Any]:
        return {key: _read_metric(metric) for key, metric in results.items()}

    def _write_collection(self, results: Any, saved: dict[str, Any]) -> None:
        results.clear()
        results.update({key: self._make_metric(*state) for key, state in saved.items()})
        results.batch = None
        results.batch_size = None
        results.dataloader_idx = None

    def _make_metric(self, description: str, fields: dict[str, Any]) -> Any:
        options, should, rank_zero_only, group_name = json.loads(description)
        group = next((group for group in all_groups() if group.group_name == group_name), None)
        meta = self._result._Metadata(**options)
        meta.sync = self._result._Sync(self.trainer.strategy.reduce, should, rank_zero_only, _group=group)
        metric = self._result._ResultMetric(meta, is_tensor="value" in fields)
        if metric.is_tensor:
            metric.to(fields["value"].device)
        else:  # a metric of the module's, whose own state is found there
            metric.value = self.trainer.lightning_module.get_submodule(meta.metric_attribute)
        vars(metric).update(fields)
        return metric


def read_folder(logger: Any) -> dict[str, Any]:
    """What the folder of a TensorBoardLogger or a CSVLogger is made of."""
    fields = {name: vars(logger)[name] for name in _FOLDER_FIELDS if name in vars(logger)}
    return fields | {"_name": os.fspath(logger._name), "_version": logger.version}


def write_folder(logger: Any, folder: dict[str, Any]) -> None:
    vars(logger).update(folder)


def opened_experiment(logger: Any) -> Any:
    return logger._experiment


def is_offline(wandb_logger: Any) -> bool:
    return bool(wandb_logger._offline) or wandb_logger._wandb_init.get("mode") == "offline"


def _calling_after(holder: object, name: str, call: Callable[[], None]) -> AbstractContextManager[None]:
    def run(original: Wrapper, *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        call()

    return wrapping(holder, name, run)


def _read_metric(metric: Any) -> tuple[str, dict[str, Any]]:
    meta = metric.meta
    options = {name: value for name, value in vars(meta).items() if name != "_sync"}
    options["reduce_fx"] = meta.reduce_fx.__name__
    sync = [meta.sync.should, meta.sync.rank_zero_only, getattr(meta.sync.group, "group_name", None)]
    fields = {name: vars(metric)[name] for name in _METRIC_FIELDS if name in vars(metric)}
    if isinstance(metric.value, torch.Tensor):
        fields["value"] = metric.value
    return json.dumps([options, *sync]), fields


def _read_loop(loop: Any) -> dict[str, Any]:
    """Its flags, and its counters of progress. Its limits are the script's, which a later launch may change."""
    state = {name: value for name, value in vars(loop).items() if name.startswith("_") and type(value) in _SCALARS}
    return state | {name: _counters(value) for name, value in vars(loop).items() if name.endswith("progress")}


def _write_loop(loop: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, dict):
            _write_loop(getattr(loop, name), value)
        else:
            vars(loop)[name] = value


def _counters(progress: object) -> dict[str, Any]:
    return {name: value if type(value) in _SCALARS else _counters(value) for name, value in vars(progress).items()}
