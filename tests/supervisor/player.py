"""Plays the inputs of a scenario against the controller's core.

An input is a method of `Player` with its arguments: `wait 3s silent=1` calls `wait("3s", silent="1")`.
`ranks 0,1 halt` calls `rank_halt` for each rank, and `host b closes` calls `host_closes("b")`.
After `train to step N` the job is at commit index N+1.
"""

import re
import signal

from supervisor.fake_agents import FakeAgents
from supervisor.transcript import describe

from rankguard.common.modes import modes_from
from rankguard.faults.classify import from_exception
from rankguard.faults.exits import from_exit
from rankguard.faults.kinds import IN_ERROR_HANDLER
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL
from rankguard.supervisor.cluster.ranks import RankStatus
from rankguard.supervisor.core import Core


def numbers(text):
    """`-` stands for none."""
    return [int(number) for number in text.strip("-").split(",") if number]


class Player:
    def __init__(self):
        self.transitions = []  # each (state, trigger) that the last input has fired
        self.orders = []  # those that it has caused
        self._reset()

    def _reset(self):
        self.now = 0.0
        self.step = self.commit_index = self.heartbeat = 0
        self.agents = FakeAgents(self)
        self.hellos = {}  # by agent
        self._start_core()

    def _start_core(self):
        self.core = Core()
        job = self.core.job
        fire = job.fire

        def fire_and_record(trigger):
            self.transitions.append((job.state, trigger))
            fire(trigger)

        job.fire = fire_and_record

    def play(self, line):
        """Returns the lines of the core's answer."""
        self.orders = []
        self.transitions = []
        line, _, text = line.partition(": ")
        settings = dict(re.findall(r"(\w+)=(\S+)", line))
        match [word for word in line.split() if "=" not in word]:
            case ["rank" | "ranks", ranks, verb, *words]:
                if text:
                    words.append(text)
                for rank in numbers(ranks):
                    getattr(self, "rank_" + verb.removesuffix("s"))(rank, *words, **settings)
            case ["host", name, verb]:
                getattr(self, "host_" + verb)(name, **settings)
            case [verb, *words]:
                getattr(self, verb)(*words, **settings)
        if self.brief_ending and self.core.job.pending_end:
            self._each_rank(self.rank_halt, self.rank_clean)
            self.orders = [order for order in self.orders if order.WhichOneof("body") in ("notice", "end")]
        return [answer for order in self.orders for answer in describe(order)]

    def send(self, agent="host", **body):
        if agent not in self.agents.cut_off:
            self._deliver(self.core.handle(pb.AgentMessage(**body), self.now, agent))

    def report(self, rank, generation=None, **body):
        """One with a `generation` is a late message, which its agent does not record."""
        agent = self.agents.of_rank[rank]
        report = pb.Report(rank=rank, generation=int(generation or self.core.job.generation), **body)
        if generation is None:
            self.agents.recorders[agent].note_report(report)
        self.send(agent, report=report)

    def health(self, rank, **fields):
        self.heartbeat += 1
        usual = {
            "generation": self.core.job.generation,
            "commit_index": self.commit_index,
            "step": self.step,
            "phase": pb.STEP,
            "warm_steps": self.step,
            "before_update": True,
        }
        health = pb.Health(rank=rank, heartbeat=self.heartbeat, **(usual | fields))
        self.send(self.agents.of_rank[rank], health=pb.HealthBatch(ranks=[health]))

    def _deliver(self, orders):
        self.orders += orders
        for agent, body in self.agents.replies_to(orders):
            self.send(agent, **body)

    def _each_rank(self, *actions):
        for action in actions:
            for rank in self.ranks:
                action(rank)

    # Inputs about the whole job

    def launch(
        self,
        ranks,
        hosts="host",
        spares=0,
        modes="",
        max_restarts=None,
        api="yes",
        time_out="600",
        hang=None,
        audit=0,
        skips=0,
        every=0,
        folder="",
        resume_from="",
        ending="brief",
    ):
        """`hosts` come at once, and share the ranks equally.

        With a brief `ending`, the ranks do their part in the final save by themselves, and only its outcome is shown.
        """
        self._reset()
        self.ranks = range(int(ranks))
        self.brief_ending = ending == "brief"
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
                checkpoint_auto=every == "auto",
                final_checkpoint=True,
            ),
            max_skipped_batches=int(skips),
            spares=int(spares),
            named_folder=bool(folder),
            resume_from=bool(resume_from),
            host_seconds=2.5,
        )
        names = [] if hosts == "-" else hosts.split(",")
        for name in names:
            self.host_comes(name, size=int(ranks) // len(names))
        for rank in self.agents.of_rank:
            self.rank_start(rank)
        self.orders = []

    def job(self, **settings):
        """A launch, up to the first step."""
        self.launch(**settings)
        for rank in self.ranks:
            self.rank_clean(rank, has="-", own="-")
        self._each_rank(self.rank_resume)
        self.orders = []

    def train(self, _to, _step, step):
        done = [pb.StepReport(step=number) for number in range(self.step, int(step))]
        self.step = int(step)
        self.commit_index = self.step + 1
        for rank in self.ranks:
            self.health(rank, steps=done)

    def wait(self, seconds, silent="", agent="running"):
        """Agents repeat their ranks' health, with a new heartbeat unless the rank is `silent`."""
        self.now += float(seconds.removesuffix("s"))
        if agent == "running":
            for name in list(self.agents.recorders):
                self.send(name)
            for number, rank in self.core.job.ranks.items():
                health = pb.Health()
                health.CopyFrom(rank.health)
                health.rank = number
                del health.steps[:]
                if number not in numbers(silent):
                    health.heartbeat += 1
                self.send(self.agents.of_rank[number], health=pb.HealthBatch(ranks=[health]))
        self._deliver(self.core.tick(self.now))

    def idle(self, seconds, **settings):
        """Like `wait`, second by second."""
        for _ in range(int(seconds.removesuffix("s"))):
            self.wait("1s", **settings)

    def recover(self):
        """Every rank does its part, and holds the last commit index. Only faults and the job's end are shown."""
        for rank in self.ranks:
            if self.core.job.ranks[rank].status is RankStatus.ORDERED:
                self.rank_start(rank)
        self._each_rank(self.rank_halt, self.rank_clean, self.rank_resume)
        self.orders = [
            order for order in self.orders if order.notice.event in ("fault", "job_ended") or order.end.verdict
        ]

    def probed(self, **findings):
        """The answer to a probe. `r0_1=load+connected` finds ranks 0 and 1 in a function `load`, and connected."""
        results = []
        for ranks, text in findings.items():
            words = text.split("+")
            flags = dict.fromkeys({"connected", "joining", "in_collective", "stopped"}.intersection(words), True)
            place = f"in {words[0]}"
            stack = "" if "no_stack" in words else f"Stack\n  {place}"
            failing = from_exception(KeyError("label")) if "failing" in words else None
            for rank in map(int, ranks.removeprefix("r").split("_")):
                results.append(pb.ProbeResult(rank=rank, place=place, stack=stack, failing=failing, **flags))
        for agent in self.agents.with_ranks():
            own = [result for result in results if self.agents.of_rank[result.rank] == agent]
            self.send(agent, probe_results=pb.ProbeResults(ranks=own))

    def signal(self, name, grace=None, on="host"):
        self.send(on, signalled=pb.Signalled(signal=signal.Signals[name], save_seconds=grace and float(grace)))

    def command(self, verb):
        self.send(command=pb.Command(verb=verb, id=int(self.now * 1000) + len(verb)))

    def disk(self, condition):
        self.agents.disk = condition

    def snapshot(self, loop=0, on_disk=False, error="", unsent=""):
        """Each host keeps its own rank files, and its buddy has them too unless the host is named in `unsent`."""
        hosts = self.agents.with_ranks()
        for index, agent in enumerate(hosts):
            owners = {agent} | ({hosts[index - 1]} - {unsent})
            held = self.agents.snapshot_of([rank for owner in owners for rank in self.agents.ranks_of(owner)])
            held.loop = int(loop)
            self.agents.snapshots[agent].append(held)
        result = pb.SaveResult(
            commit_index=self.commit_index, step=self.step, on_disk=on_disk, path="ckpt", error=error
        )
        result.stall_seconds = result.work_seconds = 0.5
        self.send(hosts[0], save_result=result)

    def checkpoint(self, **settings):
        self.snapshot(on_disk=True, **settings)

    def bad_state(self):
        fault = pb.Fault(kind="result", step=self.step, message="w is NaN", bad_state=True, culprit_unknown=True)
        self.report(0, bad_state=fault)

    def outage(self):
        """The controller is gone: nothing reaches it."""
        self.agents.cut_off = set(self.agents.recorders)

    def controller(self, _restarts, missing=""):
        """A new one, which the hosts call in turn."""
        self.outage()
        self._start_core()
        for agent in self.agents.recorders:
            if agent not in missing.split(","):
                self.host_returns(agent)

    # Inputs about hosts

    def host_comes(self, name, size=2, node=None, total=None, protocol=PROTOCOL, modes=None):
        hello = pb.Hello(
            protocol=int(protocol),
            version="9.9",
            agent=name,
            host=name,
            address="127.0.0.1",
            node=node and int(node),
            size=int(size),
            log_dir="logs",
            job=self.spec,
        )
        if total:
            hello.job.world_size = int(total)
        if modes:
            hello.job.modes[:] = [modes]
        self.hellos[name] = hello
        self.agents.add(name)
        self.send(name, hello=hello)

    def host_closes(self, name):
        self.send(name, left=pb.Left(reason="has closed its connection"))
        self.agents.cut_off.add(name)

    def host_cannot_start(self, name):
        self.send(name, cannot_start=pb.CannotStart(reason="its folder is not the others'"))

    def host_writes(self, name):
        self.send(name, save_backlog=pb.SaveBacklog(disk=True))

    def host_vanishes(self, name):
        self.agents.cut_off.add(name)

    def host_hears(self, name, orders):
        """That many more, and then its stream is cut off."""
        self.agents.orders_left[name] = int(orders)

    def host_returns(self, name):
        self.agents.cut_off.discard(name)
        self.agents.orders_left.pop(name, None)
        recorder = self.agents.recorders[name]
        hello = self.hellos[name]
        hello.failover_record.CopyFrom(recorder.for_hello())
        hello.failover_record.controller_state_age_seconds = 0
        greeting = recorder.greeting()
        self.send(name, hello=hello)
        self.send(name, reports=greeting.reports)

    # Inputs about ranks

    def rank_start(self, rank):
        self.report(rank, started=pb.Started(pid=100 + rank, passed=self.commit_index))

    def rank_exit(self, rank, how, stderr="", passed=None):
        code = int(how) if how.isdecimal() else -signal.Signals[how]
        fault = from_exit(code, stderr.split(" | ") if stderr else [])
        fault.step = self.step
        self.report(rank, exited=pb.Exited(code=code, passed=int(passed or self.commit_index), fault=fault))

    def rank_raise(self, rank, name, text=""):
        fault = from_exception(type(name, (Exception,), {"__module__": "builtins"})(text))
        fault.step = self.step
        self.report(rank, fault=fault)

    def rank_halt(self, rank, passed=None):
        self.report(rank, halted=pb.Halted(passed=int(passed or self.commit_index)))

    def rank_clean(
        self,
        rank,
        has=None,
        own=None,
        voted="",
        effect=1,
        digest=1,
        arrays=1,
        new="",
        loops=1,
        parts="0",
        generation=None,
    ):
        """`has`, `own` and `voted` are commit indices, and `parts` are those of the state that the rank needs."""
        audited = {} if arrays == "-" else {"model": int(arrays)}
        summaries = [
            pb.PartSummary(name=name, digests={"model": int(digest)}, arrays=audited) for name in numbers(parts)
        ]
        copies = [
            pb.CopySummary(commit_index=index, step=index - 1, parts=summaries, effect=int(effect) or None)
            for index in (numbers(has) if has else [self.commit_index])
        ]
        own_commits = numbers(own) if own else [self.commit_index]
        ready = pb.Ready(
            copies=copies,
            own_commits=own_commits,
            voted_commits=numbers(voted),
            pristine=bool(new),
            loops_begun=int(loops),
            needs={index: pb.NeededParts(parts=numbers(parts)) for index in own_commits},
        )
        self.report(rank, generation, ready=ready)

    def rank_complete(self, rank, stage):
        self.report(rank, stage_done=pb.StageDone(stage=stage))

    def rank_resume(self, rank, generation=None, inexact=""):
        self.report(rank, generation, stage_done=pb.StageDone(stage=pb.RESUME, inexact=inexact.split()))

    def rank_cannot_restore(self, rank, name):
        self.report(rank, inexact=pb.Inexact(name=name))

    def rank_inform(self, rank, text):
        self.report(rank, info=pb.WorkerWarning(text=text))

    def rank_return(self, rank, generation=None):
        self.report(rank, generation, finished=pb.Finished())

    def rank_pause(self, rank, saved=""):
        self.health(rank, phase=pb.PAUSED)
        self.report(rank, paused=pb.Paused(step=self.step, saved=bool(saved), commit_index=self.commit_index))

    def rank_is_stuck(self, rank):
        self.report(rank, stuck=pb.Stuck())

    def rank_must_leave(self, rank):
        """Its process, under a trainer."""
        self.report(rank, leaving=pb.Leaving())

    def rank_hands_over(self, rank):
        self.report(rank, stuck=pb.Stuck(as_planned=True))

    def rank_leave(self, rank, phase, vote_kind="NO_VOTE", how="break", updated=""):
        """Its loop, before the step's update or after it."""
        waiting_in = IN_ERROR_HANDLER if how == "exception" else 0
        fields = {"warm_steps": -1, "before_update": not updated, "waiting_in": waiting_in}
        self.health(rank, phase=phase, vote_kind=vote_kind, **fields)

    def rank_show(
        self,
        rank,
        phase,
        vote_kind="NO_VOTE",
        collectives=0,
        declared_timeout=0,
        generation=None,
        since=0,
        in_debugger=0,
    ):
        self.health(
            rank,
            in_debugger=bool(int(in_debugger)),
            seconds_since_progress=float(since),
            generation=int(generation or self.core.job.generation),
            phase=phase,
            vote_kind=vote_kind,
            declared_timeout=int(declared_timeout),
            collectives=int(collectives),
            waiting_in=int(collectives),
        )
