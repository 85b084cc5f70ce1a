"""An operator's commands: pause, resume, save and stop. Each is answered when it has taken effect."""

from collections import defaultdict

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE
from rankguard.supervisor import events
from rankguard.supervisor.cluster.outbox import Outbox

VERBS = ("pause", "resume", "save", "stop")


class CommandQueue:
    def __init__(self, outbox: Outbox) -> None:
        self._must_stop = False  # whether or not the save succeeds
        self.paused_at: int | None = None  # the step, once all ranks have paused there
        self._order = outbox.order
        self.pause_wanted = False
        self._waiting: dict[str, dict[int, int]] = defaultdict(
            dict
        )  # for each verb, its callers' ids and commit indices
        self._standing: dict[int, pb.Paused] = {}  # the ranks that wait for Proceed
        self._save_again = False  # asked for in a pause, which may have seen a save already
        self._last_write = pb.SaveResult()  # since the last fault
        self._failed_commit = 0  # of a write from before the request to stop, which must be tried again

    @property
    def stop_wanted(self) -> bool:
        return self._must_stop or bool(self._waiting["stop"])

    def take(self, command: pb.Command, commit_index: int) -> None:
        self._waiting[command.verb][command.id] = commit_index
        self._save_again |= command.verb == "save" and bool(self._standing)
        if command.verb == "stop" and len(self._waiting["stop"]) == 1:
            self._save_again |= bool(self._standing) and not self._is_written()
            if self._last_write.error:
                self._failed_commit = self._last_write.commit_index
                self._last_write = pb.SaveResult()
        if command.verb == "resume" and not self._must_stop:
            self._answer("stop", False, "a later resume overruled it")
        if command.verb in ("pause", "resume"):
            self.pause_wanted = command.verb == "pause"
            self._answer("resume" if self.pause_wanted else "pause", False, f"a later {command.verb} overruled it")
        if command.verb == "resume" and self.paused_at is None:
            self._answer("resume", True, "the job is not paused")
        self._ask()

    def refuse(self, command: pb.Command, why: str) -> None:
        self._order(answer=pb.Answer(id=command.id, ok=False, text=why))

    def stop(self) -> None:
        self._must_stop = True
        self._ask()

    def note_forming(self, step: int) -> None:
        """A fault may have cut a between-step action short, or ended a pause that is no longer wanted."""
        if not self.pause_wanted:
            self._note_going_on(step)
        self._ask()

    def _ask(self) -> None:
        orders = pb.SAVE * bool(self._waiting["save"]) | (pb.SAVE | pb.HOLD) * self.stop_wanted
        if orders := orders | pb.PAUSE * (self.pause_wanted and not self._standing):
            self._order(actions=pb.StepActions(bits=orders))

    def note_paused(self, rank: int, paused: pb.Paused) -> None:
        self._standing[rank] = paused

    def note_broken(self) -> None:
        self._standing.clear()
        self._last_write = pb.SaveResult()
        self._waiting["save"] = dict.fromkeys(self._waiting["save"], 0)  # the job may go back

    def note_stored(self, stored: pb.SaveResult) -> None:
        if stored.on_disk:
            self._last_write = max(stored, self._last_write, key=lambda write: write.commit_index)
            self._answer_saves(stored)

    def advance(self, world_size: int) -> bool:
        """Acts once all ranks stand still. Says whether a stop has come so far that the job may end."""
        if len(self._standing) < world_size:
            return False
        step, commit_index = self._standing[0].step, self._standing[0].commit_index
        unsaved = not self._standing[0].saved or commit_index == self._failed_commit
        if self._save_again or (unsaved and (self.stop_wanted or self._waiting["save"])):
            self._save_again = False
            self._failed_commit = 0
            self._last_write = pb.SaveResult()
            self._proceed(pb.SAVE | pb.HOLD)
            return False
        if self._must_stop or (self.stop_wanted and self._is_written()):
            return True
        if self.stop_wanted:
            failure = self._last_write
            if not failure.error or failure.commit_index < commit_index:
                return False
            going_on = "stays paused" if self.pause_wanted else "goes on"
            self._order(notice=events.warning(f"the job does not stop, since step {step} was not saved"))
            self._answer("stop", False, f"step {step} was not saved, so the job {going_on}: {failure.error}")
        if self.pause_wanted:
            if self.paused_at is None:
                self._order(notice=events.paused(step))
            self.paused_at = step
            self._answer("pause", True, events.paused(step).sentence)
        else:
            self._proceed(0)
            self._note_going_on(step)
        return False

    def close(self, exit_code: int, text: str) -> None:
        for verb in VERBS:
            self._answer(verb, verb == "stop" and exit_code in (0, RESUMABLE), text)

    def _is_written(self) -> bool:
        """Whether the state at which the ranks stand is on disk."""
        commit_index = next(iter(self._standing.values())).commit_index
        return (
            bool(self._last_write.path) and not self._last_write.error and self._last_write.commit_index >= commit_index
        )

    def _note_going_on(self, step: int) -> None:
        if self.paused_at is not None:
            self._order(notice=events.resumed(step))
        self.paused_at = None
        self._answer("resume", True, events.resumed(step).sentence)

    def _proceed(self, orders: int) -> None:
        self._standing.clear()
        self._order(proceed=pb.StepActions(bits=orders))

    def _answer_saves(self, stored: pb.SaveResult) -> None:
        text = (
            f"step {stored.step} was not saved: {stored.error}"
            if stored.error
            else f"saved step {stored.step} in {stored.path}"
        )
        for caller, commit_index in list(self._waiting["save"].items()):
            if commit_index <= stored.commit_index:
                del self._waiting["save"][caller]
                self._order(answer=pb.Answer(id=caller, ok=not stored.error, text=text))

    def _answer(self, verb: str, ok: bool, text: str) -> None:
        for caller in self._waiting.pop(verb, {}):
            self._order(answer=pb.Answer(id=caller, ok=ok, text=text))
