"""One folder or run for each of Lightning's loggers, with each point once, and LightningCLI's config in it."""

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rankguard.integrations.hooking import by_class_name
from rankguard.integrations.lightning import private
from rankguard.integrations.lightning.metrics_file import MetricsFile
from rankguard.integrations.logs import Logs
from rankguard.trackers.rewinding.event_files import move_writer
from rankguard.worker import TrainerLoop


@contextlib.contextmanager
def keeping_runs(loop: TrainerLoop, internals: private.Internals) -> Iterator[None]:
    logs = Logs(loop)

    def set_up(call_setup_hooks: Callable[..., None], trainer: Any) -> None:
        with contextlib.ExitStack() as changes:
            if trainer is internals.trainer and trainer.is_global_zero:
                with _moving_checkpoints(trainer):
                    _open_loggers(loop, internals, logs)
                if loop.resumes:
                    changes.enter_context(_leaving_config_alone(internals))
            call_setup_hooks(trainer)

    with contextlib.closing(logs), internals.wrapping_setup_hooks(set_up):
        yield


def _open_loggers(loop: TrainerLoop, internals: private.Internals, logs: Logs) -> None:
    classes = internals.pl.loggers
    loggers: dict[str, Any] = by_class_name(internals.trainer.loggers)
    for logger in loggers.values():  # first, as in Lightning, since wandb may patch TensorBoard
        if isinstance(logger, classes.WandbLogger):
            logs.start_wandb(partial(getattr, logger, "experiment"), private.is_offline(logger))
    for name, logger in loggers.items():  # in order, since a logger's version depends on the folders that exist
        if isinstance(logger, classes.TensorBoardLogger):
            _keep_folder(loop, name, logger, _move_event_files)
            logs.add_summary_writer(logger.experiment)
        elif isinstance(logger, classes.CSVLogger):
            _keep_folder(loop, name, logger, _move_metrics_file)
            with warnings.catch_warnings():
                if logs.clock.is_in_repeated_setup:
                    warnings.filterwarnings("ignore", "Experiment logs directory")
                writer = logger.experiment
            if logs.is_local(logger.log_dir):
                logs.add(MetricsFile(writer, logs.clock))


def _keep_folder(loop: TrainerLoop, name: str, logger: Any, move: Callable[[Any, Any], None]) -> None:
    """The folder's name may have the next free version in it, or the time."""
    folder = loop.remember(f"folder of {name}", lambda: private.read_folder(logger))
    if folder != private.read_folder(logger):
        own = logger.log_dir
        private.write_folder(logger, folder)
        if writer := private.opened_experiment(logger):  # the script has used the logger before fit()
            Path(own, "hparams.yaml").unlink(missing_ok=True)
            move(logger, writer)


def _move_event_files(logger: Any, writer: Any) -> None:
    if hasattr(writer, "log_dir"):
        move_writer(writer, logger.log_dir)


def _move_metrics_file(logger: Any, writer: Any) -> None:
    Path(writer.metrics_file_path).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        Path(writer.log_dir).rmdir()
    writer.log_dir = logger.log_dir
    writer.metrics_file_path = str(Path(logger.log_dir, writer.NAME_METRICS_FILE))


@contextlib.contextmanager
def _moving_checkpoints(trainer: Any) -> Iterator[None]:
    """After a validate() before fit(), ModelCheckpoint has taken its folder from the logger already."""
    callbacks = [callback for callback in trainer.checkpoint_callbacks if getattr(callback, "dirpath", None)]
    own = _default_checkpoint_folder(trainer) if callbacks else None
    yield
    for callback in callbacks:
        if own and Path(callback.dirpath).resolve() == own != _default_checkpoint_folder(trainer):
            callback.dirpath = None


def _default_checkpoint_folder(trainer: Any) -> Path | None:
    if not (logger := trainer.logger):
        return None
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return Path(logger.save_dir or trainer.default_root_dir, str(logger.name), version, "checkpoints").resolve()


@contextlib.contextmanager
def _leaving_config_alone(internals: private.Internals) -> Iterator[None]:
    """SaveConfigCallback refuses the first set-up's file. With `overwrite` it would skip a recorded collective."""
    cli = sys.modules.get(f"{internals.pl.__name__}.cli")
    with contextlib.ExitStack() as changes:
        for callback in internals.trainer.callbacks:
            if cli and isinstance(callback, cli.SaveConfigCallback) and not callback.overwrite:
                folder = changes.enter_context(tempfile.TemporaryDirectory())
                changes.callback(setattr, callback, "config_filename", callback.config_filename)
                callback.config_filename = str(Path(folder, Path(callback.config_filename).name))
        yield
