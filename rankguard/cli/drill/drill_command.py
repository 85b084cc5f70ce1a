"""The `drill` subcommand: its options, its two or three runs of the job, and its conclusion."""

import itertools
import math
import os
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rankguard.cli.drill.comparison import (
    StateDifference,
    differing_variables,
    first_difference,
    first_difference_in_items,
    unseeded_generators,
)
from rankguard.cli.drill.fault_plan import STEPS_FOR_A_FAULT, plan_faults, room_for
from rankguard.cli.drill.outcomes import FaultOutcome, culprit_in, outcomes_of, table_of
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
from rankguard.proto.events import FaultEvent, RecoveredEvent, WarningEvent
from rankguard.proto.schedule import has_audits

_DEFAULT_FAULTS = 12
_MAJORITY = 3  # replicas that it takes to name the one with a flipped bit
_SHORTEST_HANG_SECONDS = 3
_HANG_FACTOR = 5  # times the longest step
_SHOWN_LINES = 25


def _kinds(text: str) -> list[str]:
    if not (names := values.names(text)) or set(names) - REPORTED_AS.keys():
        raise ValueError(f"is not a list of {', '.join(REPORTED_AS)}")
    return names


DRILL_FLAGS = (
    Flag(
        "faults",
        OURS,
        "N",
        values.whole_number(1),
        f"How many faults to inject. Default: {_DEFAULT_FAULTS}, if they fit.",
    ),
    Flag("seed", OURS, "N", values.whole_number(0), "Decides their kinds, ranks and moments. Default: a new one."),
    Flag("kinds", OURS, "KINDS", _kinds, f"Some of {','.join(REPORTED_AS)}. Default: all."),
)
_HELP = """\
usage: rankguard drill [options] SCRIPT [its arguments]

Runs a job that uses rankguard's API once with no fault and once through many, and compares its state, protected
or found, after every step. It exits with 0 if the bits are the same, each recovery was exact, and each fault was
blamed on its rank. It takes the options of `rankguard run`, on one host, and these:
"""


def run(words: Sequence[str]) -> int:
    line = command_line.parse(words, "drill", DRILL_FLAGS)
    if line.wants_help:
        print(_HELP, *(f"  --{f'{flag.name} {flag.metavar}':<13}{flag.help}" for flag in DRILL_FLAGS), sep="\n")
        return 0
    return _Drill(line).run()


class _Drill:
    def __init__(self, line: command_line.CommandLine) -> None:
        self._drill_options = {
            flag.name: line.typed.pop(flag.name).value for flag in DRILL_FLAGS if flag.name in line.typed
        }
        self._run_flags = [f"--{name}={text}" for name, text in line.as_typed if name not in self._drill_options]
        self._task = line.task
        self._options = resolve(line, os.environ)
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
        plan, extra_flags = self._plan(clean)
        faulty = self._trial("faults", plan, extra_flags)
        outcomes, unplanned = outcomes_of(faulty)
        _say("", *table_of(outcomes), "")
        injected = [outcome for outcome in outcomes if outcome.injected]
        problems = [f"A fault that was not planned: {culprit_in(event)}: {event['message']}" for event in unplanned]
        if wrong := sum(not outcome.has_right_culprit for outcome in injected):
            problems.append(f"{wrong} of the faults did not get the right culprit.")
        if faulty.exit_code:
            return _failed(faulty, *problems, "The job did not get through the faults.")
        if inexact := [event for event in faulty.events(RecoveredEvent) if not event["exact"]]:
            names = sorted({name for event in inexact for name in event["inexact"]})
            recoveries = phrases.count(len(inexact), "recovery was", "recoveries were")
            problems.append(f"{recoveries} {phrases.not_exact(names)}.")
        left_out, differences = self._compare(clean, faulty, injected)
        if left_out:
            _say(f"Left out, since they differ with no fault, as a clock's values do: {', '.join(sorted(left_out))}.")
        compared = [name for name in clean.names if name not in left_out]
        if differences:
            problems += differences
        elif not injected:
            problems.append("No fault was injected, so nothing is shown.")
        elif not compared:
            problems.append("The script is NOT DETERMINISTIC: no state is left to compare. Seed all that is random.")
        elif not inexact:
            faults = phrases.count(len(injected), "fault")
            _say(f"The bits are the same through {faults}, after each of {clean.steps} steps: {', '.join(compared)}.")
        if inexact or differences:
            problems += dict.fromkeys(f"The job warned: {event['message']}" for event in faulty.events(WarningEvent))
        _say(*problems)
        return 1 if problems else 0

    def _trial(self, name: str, plan: Sequence[PlannedFault] = (), extra_flags: Sequence[str] = ()) -> Trial:
        trial = Trial(DrillFolder(self._folder / name), self._options.layout.world_size)
        flags = [*self._run_flags, *extra_flags]
        if self._options.protection.named_folder:
            # Each run must start from nothing, and leave the user's checkpoints alone.
            flags.append(f"--checkpoint_dir={trial.folder.path / 'checkpoints'}")
        trial.run(flags, self._task, list(plan))
        return trial

    def _plan(self, clean: Trial) -> tuple[list[PlannedFault], list[str]]:
        """The faults, and the flags that the job needs in order to notice them soon."""
        if not clean.names:
            raise UsageError("the job has no state, or runs no loop of a resilient function; a drill needs both")
        room = room_for(clean.steps)
        count = self._drill_options.get("faults", min(_DEFAULT_FAULTS, room) or 1)
        if count > room:
            needed = next(steps for steps in itertools.count(STEPS_FOR_A_FAULT * count) if room_for(steps) >= count)
            raise UsageError(f"the job has {clean.steps} steps, and needs {needed} for --faults={count}")
        seed = self._drill_options.get("seed", secrets.randbelow(10**6))
        plan = plan_faults(seed, count, self._usable_kinds(clean), clean.ranks, clean.steps, clean.step_seconds)
        job = self._options.protection.job
        flags = []
        if any(REPORTED_AS[fault.kind] is FaultKind.HANG for fault in plan) and not job.hang_timeouts.HasField("step"):
            seconds = max(_SHORTEST_HANG_SECONDS, _HANG_FACTOR * max(clean.commit_intervals))
            flags.append(f"--hang_timeout={math.ceil(seconds)}")
        if any(fault.kind == DrillFault.FLIP for fault in plan) and not job.schedule.audit_steps:
            flags.append(f"--audit_every={STEPS_FOR_A_FAULT}")
        _say(f"Running it through {phrases.count(count, 'fault')}, with {' '.join([f'--seed={seed}', *flags])}.")
        return plan, flags

    def _usable_kinds(self, clean: Trial) -> list[str]:
        kinds = self._drill_options.get("kinds", list(REPORTED_AS))
        unusable = {kind: reason for kind in kinds if (reason := self._why_unusable(kind, clean))}
        if unusable and ("kinds" in self._drill_options or len(unusable) == len(REPORTED_AS)):
            raise UsageError("; ".join(f"{kind} cannot be injected: {reason}" for kind, reason in unusable.items()))
        _say(*(f"{kind} is left out: {reason}." for kind, reason in unusable.items()))
        return [kind for kind in kinds if kind not in unusable]

    def _why_unusable(self, kind: str, clean: Trial) -> str | None:
        protection = self._options.protection
        hang_timeouts = protection.job.hang_timeouts
        mode = TRAITS[REPORTED_AS[kind]].mode
        if REPORTED_AS[kind] is FaultKind.HANG and hang_timeouts.HasField("step") and not hang_timeouts.step:
            return "--hang_timeout is 0"
        if mode not in self._options.modes.enabled:
            return f"mode {mode} is off"
        if kind == DrillFault.FLIP and not has_audits(protection.schedule):
            return "--audit_every is off"
        if kind == DrillFault.FLIP and min(of_rank[max(of_rank)].replicas for of_rank in clean.states) < _MAJORITY:
            return f"no weights have the {_MAJORITY} replicas that it takes to outvote one"
        return None

    def _compare(self, clean: Trial, faulty: Trial, outcomes: list[FaultOutcome]) -> tuple[set[str], list[str]]:
        """Returns the variables that differ even with no fault, and the lines that tell of any other difference."""
        if not (difference := first_difference(clean, faulty)):
            return set(), []
        faults = [(outcome.planned, outcome.injected) for outcome in outcomes if outcome.injected]
        first_fault_at = min((injected.time for _, injected in faults), default=math.inf)
        in_items = first_difference_in_items(clean, faulty)
        if in_items and in_items.time <= first_fault_at:
            return set(), [_differ(in_items), _not_deterministic(clean, faulty, in_items)]
        _say("Some bits differ, so the job runs once more with no fault.")
        again = self._trial("clean-again")
        if again.exit_code:
            return set(), [_differ(difference), f"A second run with no fault has failed; see {again.console}."]
        if without_faults := first_difference_in_items(clean, again):
            return set(), [_differ(in_items or difference), _not_deterministic(clean, again, without_faults)]
        left_out = differing_variables(clean, again) | differing_variables(clean, faulty, before=first_fault_at)
        if not (difference := first_difference(clean, faulty, left_out)):
            return left_out, []
        earlier = [(planned, injected) for planned, injected in faults if injected.time < difference.time]
        planned, injected = (earlier or faults)[-1]
        return left_out, [
            _differ(difference),
            "Two runs with no fault agree, so some state is NOT PROTECTED: the last fault before was "
            f"{planned.kind!r} on rank {planned.rank} in step {injected.step}. State that was not found, as "
            "inside another library's object, must be passed to job.protect(). For a variable that does not "
            "matter, call job.ignore().",
        ]


def _differ(difference: StateDifference) -> str:
    return f"The bits DIFFER: first {difference}."


def _not_deterministic(first: Trial, second: Trial, difference: StateDifference) -> str:
    names = ", ".join(unseeded_generators(first, second))
    advice = f"It draws from generators that it has not seeded: {names}." if names else "Seed all that is random."
    return f"The script is NOT DETERMINISTIC: with no fault at all, two runs differ {difference}. {advice}"


def _refuse_what_cannot_be_drilled(options: Options) -> None:
    refusals = {
        "a drill runs on one host": options.rendezvous.multi_host,
        "a drill plans its own faults, so it takes no --inject": options.injections,
        "a drill waits for its job, so it takes no --join=False": not options.join,
        "a dry run has no recovery to drill": options.layout.is_dry_run,
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        raise UsageError(reason)


def _failed(trial: Trial, *lines: str) -> int:
    last = trial.console.read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
    causes = [f"The last fault: {event['message']}" for event in trial.events(FaultEvent)[-1:]]
    _say(*last, "", *lines, *causes, f"It exited with {trial.exit_code}; its whole output is in {trial.console}.")
    return 2 if trial.exit_code == 2 else 1


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)
