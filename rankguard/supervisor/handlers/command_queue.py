"""An operator's commands that are under way: pause, resume, save and stop. Each is answered when it takes effect."""

from collections import defaultdict

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.outbox import Outbox

VERBS = ("pause", "resume", "save", "stop")


class CommandQueue:
    def __init__(self, outbox: Outbox) -> None:
        self.pause_wanted = False
        self.is_paused = False  # all ranks have paused, and none has gone on since
        self._outbox = outbox
        self._must_stop = False  # whether or not the save succeeds
        # By verb, then by the command's id: the commit index at which it came.
        self._unanswered: dict[str, dict[int, int]] = defaultdict(dict)
        self._paused_ranks: dict[int, pb.Paused] = {}
        self._save_again = False  # asked for in a pause, which may have seen a save already
        self._last_write = pb.SaveResult()  # since the last fault
        self._failed_commit = 0  # of a write from before the request to stop, which must be tried again

    @property
    def stop_wanted(self) -> bool:
        return self._must_stop or bool(self._unanswered["stop"])

    def add(self, command: pb.Command, commit_index: int) -> None:
        self._unanswered[command.verb][command.id] = commit_index
        match command.verb:
            case "save" if self._paused_ranks:
                self._save_again = True
            case "stop" if len(self._unanswered["stop"]) == 1:
                if self._paused_ranks and not self._is_written():
                    self._save_again = True
                if self._last_write.error:
                    self._failed_commit = self._last_write.commit_index
                    self._last_write = pb.SaveResult()
            case "pause":
                self.pause_wanted = True
                self._answer("resume", False, "a later pause overruled it")
            case "resume":
                self.pause_wanted = False
                if not self._must_stop:
                    self._answer("stop", False, "a later resume overruled it")
                self._answer("pause", False, "a later resume overruled it")
                if not self.is_paused:
                    self._answer("resume", True, "the job is not paused")
        self._order_actions()

    def refuse(self, command: pb.Command, why: str) -> None:
        self._outbox.order(answer=pb.Answer(id=command.id, ok=False, text=why))

    def force_stop(self) -> None:
        self._must_stop = True
        self._order_actions()

    def note_new_group(self, step: int) -> None:
        """A fault may have cut a between-step action short, or ended a pause that is no longer wanted."""
        if not self.pause_wanted:
            self._end_pause(step)
        self._order_actions()

    def note_group_stopped(self) -> None:
        self._paused_ranks.clear()
        self._last_write = pb.SaveResult()
        self._unanswered["save"] = dict.fromkeys(self._unanswered["save"], 0)  # the job may go back

    def note_paused(self, rank: int, paused: pb.Paused) -> None:
        self._paused_ranks[rank] = paused

    def note_save_result(self, result: pb.SaveResult) -> None:
        if not result.on_disk:
            return
        if result.commit_index >= self._last_write.commit_index:
            self._last_write = result
        if result.error:
            text = f"step {result.step} was not saved: {result.error}"
        else:
            text = f"saved step {result.step} in {result.path}"
        for command_id, commit_index in list(self._unanswered["save"].items()):
            if commit_index <= result.commit_index:
                del self._unanswered["save"][command_id]
                self._outbox.order(answer=pb.Answer(id=command_id, ok=not result.error, text=text))

    def advance(self, world_size: int) -> bool:
        """Acts once all ranks have paused. Says whether a stop has come so far that the job may end."""
        if len(self._paused_ranks) < world_size:
            return False
        paused = self._paused_ranks[0]
        unsaved = not paused.saved or paused.commit_index == self._failed_commit
        if self._save_again or (unsaved and (self.stop_wanted or self._unanswered["save"])):
            self._save_again = False
            self._failed_commit = 0
            self._last_write = pb.SaveResult()
            self._proceed(pb.SAVE | pb.PAUSE_BEFORE_END)
            return False
        if self._must_stop or (self.stop_wanted and self._is_written()):
            return True
        if self.stop_wanted:
            if not self._last_write.error or self._last_write.commit_index < paused.commit_index:
                return False  # the write is still under way
            self._call_off_stop(paused.step)
        if self.pause_wanted:
            self._begin_pause(paused.step)
        else:
            self._proceed(pb.NO_ACTION)
            self._end_pause(paused.step)
        return False

    def close(self, exit_code: int, text: str) -> None:
        for verb in VERBS:
            self._answer(verb, verb == "stop" and exit_code in (0, RESUMABLE), text)

    def _order_actions(self) -> None:
        """For the ranks' next commit vote."""
        bits: int = pb.NO_ACTION
        if self._unanswered["save"]:
            bits |= pb.SAVE
        if self.stop_wanted:
            bits |= pb.SAVE | pb.PAUSE_BEFORE_END
        if self.pause_wanted and not self._paused_ranks:
            bits |= pb.PAUSE
        if bits:
            self._outbox.order(actions=pb.StepActions(bits=bits))

    def _is_written(self) -> bool:
        """Whether the state at which the ranks have paused is on disk."""
        paused = next(iter(self._paused_ranks.values()))
        write = self._last_write
        return bool(write.path) and not write.error and write.commit_index >= paused.commit_index

    def _call_off_stop(self, step: int) -> None:
        outcome = "stays paused" if self.pause_wanted else "goes on"
        self._outbox.announce(notices.warning(f"the job does not stop, since step {step} was not saved"))
        self._answer("stop", False, f"step {step} was not saved, so the job {outcome}: {self._last_write.error}")

    def _begin_pause(self, step: int) -> None:
        notice = notices.paused(step)
        if not self.is_paused:
            self._outbox.announce(notice)
        self.is_paused = True
        self._answer("pause", True, notice.sentence)

    def _end_pause(self, step: int) -> None:
        notice = notices.resumed(step)
        if self.is_paused:
            self._outbox.announce(notice)
        self.is_paused = False
        self._answer("resume", True, notice.sentence)

    def _proceed(self, bits: int) -> None:
        self._paused_ranks.clear()
        self._outbox.order(proceed=pb.StepActions(bits=bits))

    def _answer(self, verb: str, ok: bool, text: str) -> None:
        for command_id in self._unanswered.pop(verb, {}):
            self._outbox.order(answer=pb.Answer(id=command_id, ok=ok, text=text))
