"""A standby's run of the resilient function before it has a rank, and whether that run holds for the rank it gets."""

import contextlib

from rankguard.worker.attempt import Attempt
from rankguard.worker.local_state.early_draws import EarlyDraws
from rankguard.worker.recovery.setup_collectives import Mode


class StandbyRun:
    def __init__(self, attempt: Attempt, may_guess: bool) -> None:
        """Make it as the function is entered. With `may_guess`, it passes collectives whose results it can guess."""
        runtime = attempt.runtime
        self.must_start_again = False  # the function has to be entered again, at the next point where that is safe
        self._has_other_draws = False
        self._attempt = attempt
        self._runtime = runtime
        self._collectives = runtime.setup_collectives
        self._draws = EarlyDraws(runtime.generators)
        self._guards = contextlib.ExitStack()
        self._guards.callback(self._draws.close)
        self._guards.enter_context(runtime.framework.group.guarding_rank(runtime.await_rank))
        self._collectives.may_guess = may_guess
        self._collectives.set_mode(Mode.GUESS)
        self._collectives.start()

    def note_rank(self) -> None:
        """What follows, up to `check_against_rank`, is not the script's set-up."""
        self._guards.close()
        self._collectives.may_guess = False
        self._collectives.set_mode(Mode.PASS)

    def check_against_rank(self, mode: Mode) -> None:
        """Once the attempt has its state. `mode` is that of a rank which enters the function in this generation."""
        guesses = self._collectives.take_guesses()
        has_guessed_right = not guesses or (mode is Mode.REPLAY and self._collectives.are_recorded(guesses))
        self._has_other_draws = not self._runtime.setup_replay.enter_late(self._draws)
        self.must_start_again = self._has_other_draws or not has_guessed_right or self._attempt.is_past_outer_loop_start
        self._collectives.set_mode(Mode.GUESS if self.must_start_again else mode)

    def close(self) -> None:
        """The function has been left."""
        self._guards.close()
        self._collectives.take_guesses()
        if self._has_other_draws or not self.must_start_again:  # else the draws were checked, and found right
            self._runtime.setup_replay.forget_draws()
