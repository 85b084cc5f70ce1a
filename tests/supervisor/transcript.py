"""The lines with which a scenario shows the core's orders."""

from rankguard.proto import control_pb2 as pb

_DESTINATIONS = {
    pb.CHECKPOINT_FOLDER: "",
    pb.LOG_FOLDER: " to the log folder",
    pb.TEMPORARY_FOLDER: " to a temporary folder",
}


def describe(order):
    """Routine orders get no line."""
    match order.WhichOneof("body"):
        case "notice" if order.notice.event in ("stage", "worker_started", "progress"):
            return []
        case "notice":
            return [f"log    {order.notice.sentence}"]
        case "answer":
            return [f"answer {'ok' if order.answer.ok else 'no'}: {order.answer.text}"]
        case "end":
            return [f"order  end with code {order.end.exit_code}", *(f"verdict{line}" for line in order.end.verdict)]
        case "membership" | "controller_state" | "hold_time_limits":
            return []
        case "list_saved" if not order.list_saved.HasField("final_snapshot"):
            return []
    return [f"order  {_order_text(order)}"]


def _order_text(order):
    to = _recipients(order)
    match order.WhichOneof("body"):
        case "refusal":
            return f"{order.agents[0]}: leave with code {order.refusal.exit_code}: {order.refusal.reason}"
        case "retire":
            return f"{order.agents[0]}: retire"
        case "start" if order.start.kill_only:
            return f"{to}: end, and wait"
        case "start":
            return f"{to}: start anew, for generation {order.generation}"
        case "stop":
            return f"{to}: stop, and get ready for generation {order.generation}"
        case "resolve_vote":
            return f"{to}: voters go on up to commit {order.resolve_vote.passed}"
        case "form":
            return f"{to}: form generation {order.generation} {_plan(order.form)}"
        case "probe":
            when = f", and answer in {order.probe.answer_after:g} s" if order.probe.answer_after else ""
            return f"{to}: probe every stack{when}" if order.probe.all_stacks else f"{to}: probe"
        case "list_saved":
            snapshot = order.list_saved.final_snapshot
            return f"gather commit {snapshot.commit_index} of rank {_joined(sorted(set(snapshot.writers.values())))}"
        case "report_from_memory":
            return f"{to}: the agent reports from memory"
        case "persist":
            return f"write commit {order.persist.saved.snapshot.commit_index}{_DESTINATIONS[order.persist.destination]}"
        case "actions":
            return f"at the next vote: {_actions(order.actions)}"
        case "proceed":
            return f"paused ranks: {_actions(order.proceed)}"
        case "release":
            return f"{to}: return from the function"
    raise ValueError(f"no words for {order}")


def _recipients(order):
    if not order.ranks:
        return "all"
    return f"{'ranks' if len(order.ranks) > 1 else 'rank'} {_joined(order.ranks)}"


def _plan(form):
    parts = [f"at commit {form.commit_index}"]
    parts += [f"{transfer.donor} repairs {transfer.receiver}" for transfer in form.transfers]
    if form.HasField("saved"):
        parts.append("from saved state")
    parts += [f"skipping step {step}" for step in form.skipped_steps]
    return ", ".join(parts)


def _actions(actions):
    return ", ".join(name.lower() for name, bit in pb.StepAction.items() if actions.bits & bit) or "go on"


def _joined(numbers):
    return ",".join(map(str, numbers))
