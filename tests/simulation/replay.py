"""Runs one seed alone, and prints what happened: PYTHONPATH=tests python -m simulation.replay SEED"""

import re
import sys
import traceback

from google.protobuf.text_format import MessageToString
from simulation.invariants import Violation
from simulation.job import SimJob
from simulation.model.worker import SimWorker

from rankguard.proto import control_pb2 as pb


def trace_of(seed):
    lines = []

    def trace(now, who, what):
        if isinstance(who, SimWorker):
            what = f"  rank {who.rank} at commit {who.memory.commit_index}: {what}"
            who = who.agent.name
        if text := _describe(what):
            lines.append(f"{now:8.3f} {who:5} {text}")

    try:
        SimJob(seed, trace).run()
    except Violation as violation:
        lines.append(str(violation))
    except Exception:
        lines.append(traceback.format_exc())
    return "\n".join([*lines, f"To run it alone: PYTHONPATH=tests python -m simulation.replay {seed}"])


def _describe(what):
    """Messages that come all the time are left out."""
    if not isinstance(what, pb.Order | pb.AgentMessage):
        return str(what)
    match what.WhichOneof("body"):
        case None | "health" | "controller_state" | "probe_results" | "probe":
            return ""
        case "notice":
            return "" if what.notice.event in ("stage", "worker_started") else f"logs: {what.notice.sentence}"
        case "hello":
            known = what.hello.failover_record
            ranks = {rank: pb.ProcessState.Name(process_state) for rank, process_state in sorted(known.ranks.items())}
            serial = known.controller_state.serial
            return f"says: hello, with controller state {serial}, generation {known.generation} and ranks {ranks}"
        case "membership":
            slots = [f"{slot.agent} (vacant)" if slot.vacant else slot.agent for slot in what.membership.slots]
            return f"orders: membership {slots}"
        case "reports":
            return "; ".join(_describe(pb.AgentMessage(report=report)) for report in what.reports.reports)
        case "saved_list":
            held = [f"commit {held.commit_index} of {sorted(held.sizes)}" for held in what.saved_list.snapshots]
            return f"says: saved list {what.saved_list.serial}: {', '.join(held) or 'nothing'}"
    brief = type(what).FromString(what.SerializeToString())
    if isinstance(brief, pb.Order):
        if brief.HasField("form"):
            brief.form.ClearField("peers")
            brief.form.ClearField("incident")
        return f"orders: {_one_line(brief)}"
    if not brief.HasField("report"):
        return f"says: {_one_line(brief)}"
    report = brief.report
    body = report.WhichOneof("body")
    for copy in report.ready.copies:
        copy.ClearField("parts")
    return f"says: rank {report.rank}, generation {report.generation}: {body} {_one_line(getattr(report, body))}"


def _one_line(message):
    text = MessageToString(message, as_one_line=True, use_short_repeated_primitives=True)
    return re.sub(r' (hint|details|error_type): "[^"]*"', "", text)


if __name__ == "__main__":
    print(trace_of(int(sys.argv[1])))
