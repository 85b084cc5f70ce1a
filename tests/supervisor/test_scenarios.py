"""Runs the scripts in scenarios/ against the controller's core.

Lines that start with `>` are inputs, and the indented lines below each are what the core must answer.
With REWRITE=1 those are written anew. After `train to step N` the job stands at commit index N+1.
"""

import os
import re
import signal
from pathlib import Path

import pytest

from rankguard.common.modes import modes_from
from rankguard.faults.classify import from_exception
from rankguard.faults.exits import from_exit
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL
from rankguard.supervisor.core import Core

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


def numbers(text):
    return [int(number) for number in text.split(",") if number]


class Player:
    def __init__(self):
        self.core, self.now, self.step, self.commit_index, self.heartbeat = Core(), 0.0, 0, 0, 0
        self.orders, self.disk_is = [], "fine"
        self.agents, self.homes, self.hellos = {}, {}, {}  # their recollections, each rank's agent, and their Hellos
        self.held, self.mute = {}, set()  # by agent, its snapshots; and those that hear and say nothing
        self.cut_after = {}  # by agent, how many more orders reach it

    def play(self, line):
        self.orders = []
        line, _, text = line.partition(": ")
        settings = dict(re.findall(r"(\w+)=(\S+)", line))
        words = [word for word in line.split() if "=" not in word]
        if words[0] in ("rank", "ranks"):
            for rank in numbers(words[1]):
                getattr(self, "on_" + words[2].removesuffix("s"))(rank, *words[3:], text=text, **settings)
        elif words[0] == "host":
            getattr(self, "host_" + words[2])(words[1], **settings)
        else:
            getattr(self, words[0])(*words[1:], **settings)
        if (
            self.brief and self.core.job.pending_end
        ):  # the ranks do their part in the last save, and only its outcome is shown
            for action in (self.on_halt, self.on_clean):
                for rank in self.ranks:
                    action(rank)
            self.orders = [order for order in self.orders if order.WhichOneof("body") in ("notice", "end")]
        return [answer for order in self.orders for answer in describe(order)]

    def send(self, agent="host", **body):
        if agent not in self.mute:
            self.take(self.core.handle(pb.AgentMessage(**body), self.now, agent))

    def take(self, orders):
        self.orders += orders
        heard = [(agent, order) for order in orders for agent in order.agents or self.agents if agent not in self.mute]
        replies = [reply for agent, order in heard for reply in self.obey(agent, order)]
        for agent, body in replies:
            self.send(agent, **body)

    def obey(self, agent, order):
        """Plays an agent's part. With `disk slow` it never finishes a write; `read-only` spares the log folder."""
        if agent in self.cut_after:
            self.cut_after[agent] -= 1
            if self.cut_after[agent] < 0:
                return
        failover_record, ranks = self.agents[agent], [rank for rank, home in self.homes.items() if home == agent]
        idle = [rank for rank in ranks if not failover_record.is_working(rank)]
        failover_record.note_order(order)
        for slot in order.membership.slots:
            if slot.agent == agent and not ranks:
                failover_record.note_assigned(ranks := range(slot.first_rank, slot.first_rank + slot.size))
                self.homes |= dict.fromkeys(ranks, agent)
        if order.HasField("stop") and len(self.agents) > 1:
            for rank in idle:
                yield from ((agent, {"report": r}) for r in failover_record.answer_to_stop(rank, self.commit_index))
        elif order.HasField("list_saved"):
            yield (
                agent,
                {
                    "saved_list": pb.SavedList(
                        serial=order.list_saved.serial,
                        snapshots=self.store(agent, order),
                        wanted_commit=int(self.disk_is in ("full", "read-only")),
                        error="it is damaged" if self.disk_is == "damaged" and order.list_saved.from_disk else "",
                    )
                },
            )
        elif order.HasField("persist") and self.disk_is != "slow":
            held = order.persist.saved.snapshot
            destination = order.persist.destination
            works = self.disk_is == "fine" or (self.disk_is == "read-only" and destination == pb.LOG_FOLDER)
            path = "logs/ckpt" if destination else ""
            written = (
                pb.WrittenCheckpoint(commit_index=held.commit_index, step=held.step, path=path, destination=destination)
                if works
                else None
            )
            yield agent, {"persisted": pb.Persisted(written=written)}
        for rank in order.ranks if order.HasField("report_from_memory") else ():
            for body in (
                {"halted": pb.Halted(passed=self.commit_index)},
                {"ready": pb.Ready(own_commits=[self.commit_index], report_from_memory=True)},
            ):
                yield agent, {"report": pb.Report(rank=rank, generation=order.generation, **body)}

    def store(self, agent, order):
        alone_at_the_end = order.list_saved.closing and len(self.agents) == 1  # it always has some snapshot
        if commit_index := order.list_saved.final_snapshot.commit_index or alone_at_the_end * max(self.commit_index, 1):
            return [
                pb.HeldSnapshot(
                    id=10**6,
                    commit_index=commit_index,
                    step=self.step,
                    rank_files=len(self.ranks),
                    sizes=dict.fromkeys(self.ranks, 1),
                )
            ]
        return self.held.get(agent, [])

    def report(self, rank, generation=None, **body):
        report = pb.Report(
            rank=rank, generation=self.core.job.generation if generation is None else int(generation), **body
        )
        if generation is None:
            self.agents[self.homes[rank]].note_report(report)
        self.send(self.homes[rank], report=report)

    def health(self, rank, **fields):
        self.heartbeat += 1
        known = {
            "generation": self.core.job.generation,
            "commit_index": self.commit_index,
            "step": self.step,
            "phase": pb.STEP,
        }
        known |= {"warm_steps": self.step, "before_update": True}
        self.send(
            self.homes[rank],
            health=pb.HealthBatch(ranks=[pb.Health(rank=rank, heartbeat=self.heartbeat, **(known | fields))]),
        )

    # Inputs about the whole job

    def launch(
        self,
        ranks,
        modes="",
        max_restarts=None,
        api="yes",
        time_out="600",
        hang=None,
        audit=0,
        skips=0,
        every=0,
        ending="brief",
        hosts=None,
        spares=0,
        folder="",
        resume_from="",
    ):
        """`hosts` names those that come at once, and share the ranks equally."""
        self.__init__()
        self.ranks, self.brief = range(int(ranks)), ending == "brief"
        self.spec = pb.JobSpec(
            world_size=int(ranks),
            modes=modes_from({"RANKGUARD_MODES": modes}).enabled,
            max_restarts=max_restarts and int(max_restarts),
            uses_api=api == "yes",
            arrival_seconds=float(time_out),
            hang_timeouts=pb.HangTimeouts(step=hang and float(hang)),
            schedule=pb.Schedule(
                audit_steps=int(audit) if audit != "auto" else 0,
                audit_auto=audit == "auto",
                checkpoint_seconds=float(every) if every != "auto" else 0,
                final_checkpoint=True,
                checkpoint_auto=every == "auto",
            ),
            max_skipped_batches=int(skips),
            spares=int(spares),
            named_folder=bool(folder),
            resume_from=bool(resume_from),
            host_seconds=2.5,
        )
        names = ["host"] if hosts is None else hosts.strip("-").split(",") * (hosts != "-")
        for name in names:
            self.host_comes(name, size=int(ranks) // len(names))
        for rank in self.homes:
            self.on_start(rank)
        self.orders = []

    def job(self, **settings):
        """A launch, up to the first step."""
        self.launch(**settings)
        for action in (self.on_clean, self.on_resume):
            for rank in self.ranks:
                action(rank, has="", own="")
        self.orders = []

    def train(self, _to, _step, step):
        done = [pb.StepReport(step=number) for number in range(self.step, int(step))]
        self.step, self.commit_index = int(step), int(step) + 1
        for rank in self.ranks:
            self.health(rank, steps=done)

    def wait(self, seconds, silent="", agent="running"):
        self.now += float(seconds.removesuffix("s"))
        for name in list(self.agents) if agent == "running" else ():
            self.send(name)
        for number, rank in self.core.job.ranks.items() if agent == "running" else ():
            health = pb.Health()
            health.CopyFrom(rank.health)
            health.rank, health.heartbeat = number, health.heartbeat + (number not in numbers(silent))
            del health.steps[:]
            self.send(self.homes[number], health=pb.HealthBatch(ranks=[health]))
        self.take(self.core.tick(self.now))

    def recover(self):
        """Every rank does its part, and holds the last commit index. Only the answers at the end are shown."""
        for action in (self.on_start, self.on_halt, self.on_clean, self.on_resume):
            for rank in self.ranks:
                if action != self.on_start or self.core.job.ranks[rank].status.name == "ORDERED":
                    action(rank)
        self.orders = [
            order for order in self.orders if order.notice.event in ("fault", "job_ended") or order.end.verdict
        ]

    def see(self, **states):
        """The answer to a look. `r1=idle` is rank 1, in a function of that name; `+` joins states."""
        probe_results = []
        for name, text in states.items():
            state = text.split("+")
            for rank in map(int, name[1:].split("_")):
                flags = dict.fromkeys({"connected", "joining", "in_collective", "stopped"}.intersection(state), True)
                stack = "" if "blind" in state else f"Stack\n  in {state[0]}"
                failing = from_exception(KeyError("label")) if "failing" in state else None
                probe_results.append(
                    pb.ProbeResult(rank=rank, place=f"in {state[0]}", stack=stack, failing=failing, **flags)
                )
        for agent in dict.fromkeys(self.homes.values()):
            own = [result for result in probe_results if self.homes[result.rank] == agent]
            self.send(agent, probe_results=pb.ProbeResults(ranks=own))

    def idle(self, seconds, **settings):
        """Like `wait`, second by second."""
        for _ in range(int(seconds.removesuffix("s"))):
            self.wait("1s", **settings)

    def signal(self, name, grace=None, on="host"):
        self.send(on, signalled=pb.Signalled(signal=signal.Signals[name], save_seconds=grace and float(grace)))

    def command(self, verb):
        self.send(command=pb.Command(verb=verb, id=int(self.now * 1000) + len(verb)))

    def disk(self, state):
        self.disk_is = state

    def snapshot(self, loop=0, on_disk=False, error="", unsent=""):
        """Each host keeps its own rank files, and its buddy has them too unless the host is named in `unsent`."""
        assigned = list(dict.fromkeys(self.homes[rank] for rank in self.ranks))
        for replicated_host, agent in zip([assigned[-1], *assigned], assigned, strict=False):
            kept = {rank: 1 for rank, home in self.homes.items() if home == agent or home == replicated_host != unsent}
            held = pb.HeldSnapshot(
                id=self.commit_index,
                commit_index=self.commit_index,
                step=self.step,
                loop=int(loop),
                rank_files=len(self.ranks),
                sizes=kept,
            )
            self.held.setdefault(agent, []).append(held)
        stored = pb.SaveResult(
            commit_index=self.commit_index, step=self.step, on_disk=on_disk, path="ckpt", error=error
        )
        stored.stall_seconds = stored.work_seconds = 0.5
        self.send(assigned[0], save_result=stored)

    def checkpoint(self, **settings):
        self.snapshot(on_disk=True, **settings)

    def bad_state(self):
        self.report(
            0,
            bad_state=pb.Fault(kind="result", step=self.step, message="w is NaN", bad_state=True, culprit_unknown=True),
        )

    def controller(self, _restarts, missing=""):
        """A new one, which the hosts call in turn."""
        self.core, self.mute = Core(), set(self.agents)
        for agent in self.agents:
            if agent not in missing.split(","):
                self.host_returns(agent)

    def outage(self):
        """The controller is gone: nothing reaches it."""
        self.mute = set(self.agents)

    # Inputs about hosts

    def host_comes(self, name, size=2, node=None, total=None, protocol=PROTOCOL, modes=None):
        hello = pb.Hello(agent=name, host=name, address="127.0.0.1", size=int(size), log_dir="logs", job=self.spec)
        hello.MergeFrom(pb.Hello(protocol=int(protocol), version="9.9", node=node and int(node)))
        hello.job.world_size, hello.job.modes[:] = int(total or len(self.ranks)), [modes] if modes else self.spec.modes
        self.agents[name], self.hellos[name] = FailoverRecorder(), hello
        self.send(name, hello=hello)

    def host_closes(self, name):
        self.send(name, left=pb.Left(reason="has closed its connection"))
        self.mute.add(name)

    def host_vetoes(self, name):
        self.send(name, cannot_start=pb.CannotStart(reason="its folder is not the others'"))

    def host_vanishes(self, name):
        self.mute.add(name)

    def host_hears(self, name, orders):
        """That many more, and then its stream is cut off."""
        self.cut_after[name] = int(orders)

    def host_returns(self, name):
        self.mute.discard(name)
        self.cut_after.pop(name, None)
        self.hellos[name].failover_record.CopyFrom(self.agents[name].for_hello())
        self.hellos[name].failover_record.controller_state_age_seconds = 0
        reports = self.agents[name].reports()
        self.send(name, hello=self.hellos[name])
        for report in reports:
            self.send(name, report=report)

    # Inputs about ranks

    def on_start(self, rank, **_):
        self.report(rank, started=pb.Started(pid=100 + rank, passed=self.commit_index))

    def on_exit(self, rank, how, text="", passed=None):
        code = int(how) if how.isdecimal() else -signal.Signals[how]
        fault = from_exit(code, text.split(" | ") if text else [])
        fault.step = self.step
        self.report(rank, exited=pb.Exited(code=code, passed=int(passed or self.commit_index), fault=fault))

    def on_raise(self, rank, name, text):
        fault = from_exception(type(name, (Exception,), {"__module__": "builtins"})(text))
        fault.step = self.step
        self.report(rank, fault=fault)

    def on_halt(self, rank, passed=None, **_):
        self.report(rank, halted=pb.Halted(passed=int(passed or self.commit_index)))

    def on_clean(
        self,
        rank,
        has=None,
        own=None,
        voted="",
        effect="1",
        digest="1",
        arrays="1",
        new="",
        loops=1,
        generation=None,
        parts="0",
        **_,
    ):
        """`parts` names the parts of the state that the rank needs, with that of its kin first."""
        held = [
            pb.PartSummary(name=name, digests={"model": int(digest)}, arrays={"model": int(arrays)})
            for name in numbers(parts)
        ]
        commit_indices = [self.commit_index] if has is None else numbers(has.strip("-"))
        copies = [
            pb.CopySummary(commit_index=commit_index, step=commit_index - 1, parts=held, effect=int(effect) or None)
            for commit_index in commit_indices
        ]
        own_commits = [self.commit_index] if own is None else numbers(own.strip("-"))
        ready = pb.Ready(copies=copies, own_commits=own_commits, voted_commits=numbers(voted), pristine=bool(new))
        ready.MergeFrom(
            pb.Ready(loops_begun=int(loops), needs={m: pb.NeededParts(parts=numbers(parts)) for m in own_commits})
        )
        self.report(rank, generation, ready=ready)

    def on_resume(self, rank, generation=None, **_):
        self.report(rank, generation, stage_done=pb.StageDone(stage=pb.RESUME))

    def on_return(self, rank, generation=None, **_):
        self.report(rank, generation, finished=pb.Finished())

    def on_pause(self, rank, saved="", **_):
        self.health(rank, phase=pb.PAUSED)
        self.report(rank, paused=pb.Paused(step=self.step, saved=bool(saved), commit_index=self.commit_index))

    def on_stick(self, rank, **_):
        self.report(rank, stuck=pb.Stuck())

    def on_show(self, rank, phase, vote_kind="NO_VOTE", collectives="0", declared_timeout=0, generation=None, **_):
        self.health(
            rank,
            generation=int(generation or self.core.job.generation),
            phase=phase,
            vote_kind=vote_kind,
            declared_timeout=int(declared_timeout),
            collectives=int(collectives),
            waiting_in=int(collectives),
        )


def describe(order):
    to = f"rank{'s' * (len(order.ranks) > 1)} {','.join(map(str, order.ranks))}" if order.ranks else "all"
    match order.WhichOneof("body"):
        case "notice" if order.notice.event in ("stage", "worker_started", "progress"):
            return []
        case "notice":
            return [f"log    {order.notice.sentence}"]
        case "refusal":
            return [f"order  {order.agents[0]}: leave with code {order.refusal.exit_code}: {order.refusal.reason}"]
        case "retire":
            return [f"order  {order.agents[0]}: retire"]
        case "start" if order.start.hold:
            return [f"order  {to}: end, and wait"]
        case "start":
            return [f"order  {to}: start anew, for generation {order.generation}"]
        case "stop":
            return [f"order  {to}: stop, and get ready for generation {order.generation}"]
        case "resolve_vote":
            return [f"order  {to}: voters go on up to commit {order.resolve_vote.passed}"]
        case "form":
            transfers = "".join(f", {transfer.donor} repairs {transfer.receiver}" for transfer in order.form.transfers)
            transfers += ", from saved state" * order.form.HasField("saved")
            transfers += "".join(f", skipping step {step}" for step in order.form.skipped_steps)
            return [f"order  {to}: form generation {order.generation} at commit {order.form.commit_index}{transfers}"]
        case "probe":
            return [f"order  {to}: look{' at every stack' * order.probe.all_stacks}"]
        case "list_saved" if order.list_saved.HasField("final_snapshot"):
            writers = ",".join(map(str, sorted(set(order.list_saved.final_snapshot.writers.values()))))
            return [f"order  gather commit {order.list_saved.final_snapshot.commit_index} of rank {writers}"]
        case "list_saved" | "membership" | "controller_state":
            return []
        case "report_from_memory":
            return [f"order  {to}: the agent stands in"]
        case "persist":
            where = {pb.LOG_FOLDER: " to the log folder", pb.TEMPORARY_FOLDER: " to a temporary folder"}
            return [
                f"order  write commit {order.persist.saved.snapshot.commit_index}{where.get(order.persist.destination, '')}"
            ]
        case "actions" | "proceed" as kind:
            bits = getattr(order, kind).bits
            actions = ", ".join(name.lower() for name, bit in pb.StepAction.items() if bits & bit) or "go on"
            return [f"order  {'at the next vote' if kind == 'actions' else 'paused ranks'}: {actions}"]
        case "answer":
            return [f"answer {'ok' if order.answer.ok else 'no'}: {order.answer.text}"]
        case "release":
            return [f"order  {to}: return from the function"]
    return [f"order  end with code {order.end.exit_code}", *(f"verdict{line}" for line in order.end.verdict)]


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    player, transcript = Player(), []
    for line in path.read_text().splitlines():
        if not line.startswith("  "):
            transcript.append(line)
        if line.startswith("> "):
            transcript += [f"  {answer}" for answer in player.play(line[2:])]
    if os.environ.get("REWRITE"):
        path.write_text("\n".join(transcript) + "\n")
    assert transcript == path.read_text().splitlines()
