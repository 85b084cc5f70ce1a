"""Runs one seed alone, and prints what happened: PYTHONPATH=tests python -m simulation.replay SEED"""

import re
import sys
import traceback

from google.protobuf.text_format import MessageToString
from simulation.job import Job
from simulation.referee import Violation
from simulation.worker import Worker

from rankguard.proto import control_pb2 as pb


def story_of(seed):
    lines = []

    def trace(now, who, what):
        if isinstance(who, Worker):
            who, what = who.agent.name, f"  rank {who.rank} at mark {who.memory.commit_index}: {what}"
        if text := _describe(what):
            lines.append(f"{now:8.3f} {who:5} {text}")

    try:
        Job(seed, trace).run()
    except Violation as violation:
        lines.append(str(violation))
    except Exception:
        lines.append(traceback.format_exc())
    return "\n".join([*lines, f"To run it alone: PYTHONPATH=tests python -m simulation.replay {seed}"])


def _describe(what):
    """Leaves out the chatter."""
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
            return f"says: hello, with memo {known.controller_state.serial}, generation {known.generation} and ranks {ranks}"
        case "membership":
            return f"orders: roster {[slot.agent + ' (vacant)' * slot.vacant for slot in what.membership.slots]}"
        case "saved_list":
            held = [f"mark {held.commit_index} of {sorted(held.sizes)}" for held in what.saved_list.snapshots]
            return f"says: recalled {what.saved_list.serial}: {', '.join(held) or 'nothing'}"
    brief = type(what).FromString(what.SerializeToString())
    if isinstance(brief, pb.Order):
        for name in ("peers", "incident") if brief.HasField("form") else ():
            brief.form.ClearField(name)
        return f"orders: {_one_line(brief)}"
    if not brief.HasField("report"):
        return f"says: {_one_line(brief)}"
    report, body = brief.report, brief.report.WhichOneof("body")
    for copy in report.ready.copies:
        copy.ClearField("parts")
    return f"says: rank {report.rank}, generation {report.generation}: {body} {_one_line(getattr(report, body))}"


def _one_line(message):
    text = MessageToString(message, as_one_line=True, use_short_repeated_primitives=True)
    return re.sub(r' (hint|details|error_type): "[^"]*"', "", text)


if __name__ == "__main__":
    print(story_of(int(sys.argv[1])))
