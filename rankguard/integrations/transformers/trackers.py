"""One run of TensorBoard or Weights & Biases for `report_to`, with each point once."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from transformers.integrations import TensorBoardCallback, WandbCallback
from transformers.integrations.integration_utils import default_logdir

from rankguard.integrations.hooking import by_class_name, wrapping
from rankguard.integrations.logs import Logs
from rankguard.trackers.rewinding.event_files import move_writer
from rankguard.worker import TrainerLoop


@contextlib.contextmanager
def keeping_runs(loop: TrainerLoop, trainer: Any) -> Iterator[None]:
    handler = trainer.callback_handler
    boards = [callback for callback in handler.callbacks if isinstance(callback, TensorBoardCallback)]
    wandbs = [callback for callback in handler.callbacks if isinstance(callback, WandbCallback)]
    logs = Logs(loop)
    with contextlib.closing(logs), contextlib.ExitStack() as setup:

        def begin(on_train_begin: Callable[..., Any], *args: object) -> Any:
            control = on_train_begin(*args)
            setup.close()  # before the search for state sees the callbacks
            for callback in boards:
                if callback.tb_writer:
                    logs.add_summary_writer(callback.tb_writer)
            return control

        if trainer.is_world_process_zero():
            for name, callback in by_class_name(boards).items():
                _keep_folder(loop, name, callback, trainer.args.output_dir)
            for callback in wandbs:
                setup.enter_context(wrapping(callback, "on_train_begin", partial(_begin_wandb, logs)))
            setup.enter_context(wrapping(handler, "on_train_begin", begin))
        yield


def _keep_folder(loop: TrainerLoop, name: str, callback: Any, output_dir: str) -> None:
    """A writer is there already if the script has given one, or has logged before the training."""
    own = callback.logging_dir or Path(output_dir, default_logdir())
    callback.logging_dir = loop.remember(f"folder of {name}", lambda: str(own))  # also for a log after the training
    writer = callback.tb_writer
    if hasattr(writer, "log_dir"):
        folder = loop.remember(f"folder of the writer of {name}", lambda: str(writer.log_dir))
        if folder != str(writer.log_dir):
            move_writer(writer, folder)


def _begin_wandb(logs: Logs, on_train_begin: Callable[..., None], *args: object, **kwargs: object) -> None:
    import wandb

    def start() -> Any:
        on_train_begin(*args, **kwargs)
        return wandb.run

    logs.start_wandb(start)
