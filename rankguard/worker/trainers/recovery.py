"""A worker's side of a recovery under a trainer.

The set-up is the script itself, which cannot be entered again. So a rank that cannot stay in its loop hands its state
to the launcher, and gets a new process.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

from rankguard.worker.attempt import Attempt
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.function_call import release_groups
from rankguard.worker.job import Job
from rankguard.worker.loops.stages import StageRunner
from rankguard.worker.monitor.supervised import SupervisedMonitor
from rankguard.worker.recovery.setup_collectives import Mode
from rankguard.worker.recovery_loop import RecoveryLoop
from rankguard.worker.trainers.wording import for_trainer


def call_trainer(job: Job, function: Callable[[Attempt], Any]) -> Any:
    """It takes the resilient function's place on the stack."""
    return function(job._attempt)


class TrainerRecovery(RecoveryLoop[Any]):
    _loop_runner = StageRunner

    def __init__(self, monitor: SupervisedMonitor, framework: Framework) -> None:
        super().__init__(monitor, framework, (), partial(call_trainer))
        monitor.reword = for_trainer
        self._expect_attempt_blocks()
        self._runtime.search.is_of_trainer = True
        self._setup_collectives.is_of_trainer = True

    def start(self) -> None:
        """Returns with the job's group up. The script's code from here on is the set-up."""
        while True:
            try:
                self._join()
                self._enter_function()
                return
            except BaseException as error:
                self._report(error)

    def limit(self, name: str, seconds: float) -> AbstractContextManager[None]:
        return self._monitor.limit(name, seconds)

    def stop_recording(self) -> None:
        """Without a record, all ranks set up again together."""
        if self._mode is Mode.RECORD:
            self._setup_collectives.stop()

    def finish(self, function: Callable[[Attempt], Any]) -> Any:
        """Returns the function's result once it has returned on all ranks."""
        self._call = partial(call_trainer, function=function)
        try:
            outcome = self._run_function()
        except BaseException as error:
            self.fail(error)
        self._monitor.close()
        release_groups(self._group)
        return outcome()

    def fail(self, error: BaseException) -> NoReturn:
        """For an exception outside the loop."""
        self._report(error)
        self._stop_and_clean(stays=False)
        raise AssertionError("this process waits to be replaced")

    def _needs_new_process(self, stays: bool) -> bool:
        is_ending = self._has_final_fault or self._monitor.page.stop_requested
        is_replacement = self._generations.state is not None  # and has yet to resume
        if self._has_entered and not (stays or self._is_leaving or is_ending or is_replacement):
            self._tell_of_leaving("the fault has reached it before or after the trainer's loop")
        return self._is_leaving or (self._has_entered and not stays)

    def _restore_in_place(self, attempt: Attempt) -> bool:
        """The ranks tell each other of the result as they rebuild their group, so one stop serves all that leave."""
        self._is_leaving = not super()._restore_in_place(attempt)
        return True

    def _leave_function(self) -> NoReturn:
        self._is_leaving = True
        self._await_stop_for_leavers()

    def _tell_of_leaving(self, reason: str) -> None:
        self._monitor.inform(f"a healthy rank gets a new process, since {reason}")

    def _tell_of_setting_up_together(self, reason: str) -> None:
        self._monitor.inform(f"all ranks get new processes, since {reason}")
