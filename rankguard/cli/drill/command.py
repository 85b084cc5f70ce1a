"""The command: its options, the runs, and the verdict."""

import math
import os
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rankguard.cli.drill import comparison
from rankguard.cli.drill.fault_plan import STEPS_FOR_A_FAULT, plan_faults, room_for
from rankguard.cli.drill.trial import Trial
from rankguard.errors import UsageError
from rankguard.faults import phrases
from rankguard.faults.drill_faults import REPORTED_AS, DrillFault
from rankguard.faults.kinds import TRAITS, FaultKind
from rankguard.launcher.config import values
from rankguard.launcher.config.flags import OURS, Flag
from rankguard.launcher.config.options import Options
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.logs.job_log import printable
from rankguard.proto.drill_folder import DrillFolder, PlannedFault
from rankguard.proto.events import WarningEvent
from rankguard.proto.schedule import has_audits

_DEFAULT_FAULTS = 12
_MAJORITY = 3  # replicas that it takes to name the one with a flipped bit
_SHORTEST_HANG_SECONDS, _MARGIN = 3, 5
_SHOWN_LINES = 25


def _kinds(text: str) -> list[str]:
    if not (names := values.names(text)) or set(names) - REPORTED_AS.keys():
        raise ValueError(f"is not a list of {', '.join(REPORTED_AS)}")
    return names


_FLAGS = (
    Flag(
        "faults", OURS, "N", values.whole_number(1), f"How many faults strike. Default: {_DEFAULT_FAULTS}, if they fit."
    ),
    Flag("seed", OURS, "N", values.whole_number(0), "Decides their kinds, ranks and moments. Default: a new one."),
    Flag("kinds", OURS, "KINDS", _kinds, f"Some of {','.join(REPORTED_AS)}. Default: all."),
)
_HELP = """\
usage: rankguard drill [options] SCRIPT [its arguments]

Runs a job that uses rankguard's API once with no fault and once through many, and compares its protected state after
every step. It exits with 0 if the bits are the same and each fault was blamed on its rank. It takes the options of
`rankguard run`, on one host, and these:
"""


def run(words: Sequence[str]) -> int:
    line = command_line.parse(words, "drill", _FLAGS)
    if line.wants_help:
        print(_HELP, *(f"  --{f'{flag.name} {flag.metavar}':<13}{flag.help}" for flag in _FLAGS), sep="\n")
        return 0
    return _Drill(line).run()


class _Drill:
    def __init__(self, line: command_line.CommandLine) -> None:
        self._own = {flag.name: line.typed.pop(flag.name).value for flag in _FLAGS if flag.name in line.typed}
        self._flags = [f"--{name}={text}" for name, text in line.as_typed if name not in self._own]
        self._task, self._options = line.task, resolve(line, os.environ)
        _refuse_what_cannot_be_drilled(self._options)
        try:
            self._options.output.log_dir.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix="drill-", dir=self._options.output.log_dir))
        except OSError as error:
            raise UsageError(f"--log_dir: cannot write {error.filename}: {error.strerror}") from None

    def run(self) -> int:
        _say(f"The logs go to {self._folder}.", "Running the job with no fault.")
        clean = self._trial("clean")
        if clean.exit_code:
            return _failed(clean, "The job fails with no fault.")
        plan, added = self._plan(clean)
        struck = self._trial("faults", plan, added)
        outcomes, strays = comparison.outcomes_of(struck)
        _say("", *comparison.table(outcomes), "")
        problems = [f"A fault that was not planned: {comparison.culprit_in(e)}: {e['message']}" for e in strays]
        if wrong := sum(bool(outcome.strike) and not outcome.is_right for outcome in outcomes):
            problems.append(f"{wrong} of the faults did not get the right culprit.")
        if struck.exit_code:
            return _failed(struck, *problems, "The job did not get through the faults.")
        hits = [outcome for outcome in outcomes if outcome.strike]
        if difference := comparison.first_difference(clean, struck):
            problems += [f"The bits DIFFER: first {difference}.", *self._explain(clean, struck, difference, hits)]
        elif not hits:
            problems.append("No fault struck, so nothing is shown.")
        else:
            names = ", ".join(dict.fromkeys(key for reading in clean.readings[0].values() for key in reading.digests))
            faults = phrases.count(len(hits), "fault")
            _say(f"The bits are the same through {faults}, after each of {clean.steps} steps: {names}.")
        _say(*problems)
        return int(bool(problems))

    def _trial(self, name: str, plan: Sequence[PlannedFault] = (), added: Sequence[str] = ()) -> Trial:
        trial = Trial(DrillFolder(self._folder / name), self._options.layout.world_size)
        # Each run must start from nothing, and leave the user's checkpoints alone.
        saving = [f"--checkpoint_dir={trial.folder.path / 'checkpoints'}"] * bool(self._options.protection.named_folder)
        trial.run([*self._flags, *added, *saving], self._task, list(plan))
        return trial

    def _plan(self, clean: Trial) -> tuple[list[PlannedFault], list[str]]:
        """With the options that those faults need."""
        if not any(reading.digests for reading in clean.readings[0].values()):
            raise UsageError("the job protects nothing, or runs no loop of a resilient function; a drill needs both")
        room = room_for(clean.steps)
        if (count := self._own.get("faults", min(_DEFAULT_FAULTS, room) or 1)) > room:
            needed = next(steps for steps in range(STEPS_FOR_A_FAULT * count, 2**62) if room_for(steps) >= count)
            raise UsageError(f"the job has {clean.steps} steps, and needs {needed} for --faults={count}")
        kinds, seed = self._usable_kinds(clean), self._own.get("seed", secrets.randbelow(10**6))
        plan = plan_faults(seed, count, kinds, clean.ranks, clean.steps, clean.step_seconds)
        added, job = [], self._options.protection.job
        if any(REPORTED_AS[fault.kind] is FaultKind.HANG for fault in plan) and not job.hang_timeouts.HasField("step"):
            added.append(f"--hang_timeout={math.ceil(max(_SHORTEST_HANG_SECONDS, _MARGIN * max(clean.pauses)))}")
        if any(fault.kind == DrillFault.FLIP for fault in plan) and not job.schedule.audit_steps:
            added.append(f"--audit_every={STEPS_FOR_A_FAULT}")
        _say(f"Running it through {phrases.count(count, 'fault')}, with {' '.join([f'--seed={seed}', *added])}.")
        return plan, added

    def _usable_kinds(self, clean: Trial) -> list[str]:
        hang_timeouts, kinds = self._options.protection.job.hang_timeouts, self._own.get("kinds", list(REPORTED_AS))
        reasons = {
            kind: f"mode {TRAITS[REPORTED_AS[kind]].mode} is off"
            for kind in kinds
            if TRAITS[REPORTED_AS[kind]].mode not in self._options.modes.enabled
        }
        if hang_timeouts.HasField("step") and not hang_timeouts.step:
            reasons |= {kind: "--hang_timeout is 0" for kind in kinds if REPORTED_AS[kind] is FaultKind.HANG}
        if "flip" in kinds and not has_audits(self._options.protection.schedule):
            reasons.setdefault("flip", "--audit_every is off")
        elif "flip" in kinds and min(own[max(own)].replicas for own in clean.readings) < _MAJORITY:
            reasons["flip"] = f"no weights have the {_MAJORITY} replicas that it takes to outvote one"
        said = [f"{kind} is left out: {reason}" for kind, reason in reasons.items()]
        if said and ("kinds" in self._own or len(reasons) == len(REPORTED_AS)):
            raise UsageError("; ".join(said).replace("is left out", "cannot strike"))
        _say(*(f"{line}." for line in said))
        return [kind for kind in kinds if kind not in reasons]

    def _explain(
        self, clean: Trial, struck: Trial, difference: comparison.Difference, hits: list[comparison.Outcome]
    ) -> list[str]:
        before = [hit for hit in hits if hit.strike and hit.strike.time < difference.time]
        other, apart = struck, difference
        if before:
            _say("The bits differ, so the job runs once more with no fault.")
            if (other := self._trial("clean-again")).exit_code:
                return [f"A second run with no fault has failed; see {other.console}."]
            if not (found := comparison.first_difference(clean, other)):
                last = before[-1]
                return [
                    "Two runs with no fault agree, so some state is NOT PROTECTED: the last fault before was "
                    f"{last.fault.kind!r} on rank {last.fault.rank} in step {last.strike and last.strike.step}. "
                    "Pass all "
                    "that changes from step to step to job.protect(), and change shared state only in job.update().",
                    *dict.fromkeys(f"The job warned: {event['message']}" for event in struck.events(WarningEvent)),
                ]
            apart = found
        names = ", ".join(comparison.unseeded_generators(clean, other))
        advice = f"It draws from generators that it has not seeded: {names}." if names else "Seed all that is random."
        return [f"The script is NOT DETERMINISTIC: with no fault at all, two runs differ {apart}. {advice}"]


def _refuse_what_cannot_be_drilled(options: Options) -> None:
    refusals = {
        "a drill runs on one host": options.rendezvous.spread,
        "a drill plans its own faults, so it takes no --inject": options.injections,
        "a drill waits for its job, so it takes no --join=False": not options.join,
        "a dry run has no recovery to drill": options.layout.sim_level is not None,
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        raise UsageError(reason)


def _failed(trial: Trial, *lines: str) -> int:
    last = trial.console.read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
    _say(*last, "", *lines, f"It exited with {trial.exit_code}; its whole output is in {trial.console}.")
    return 2 if trial.exit_code == 2 else 1


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)
