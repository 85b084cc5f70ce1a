"""What the user is told of found state: its names, what it costs, and what cannot come back. Never a value."""

import re

from rankguard.errors import UsageError
from rankguard.worker.discovery.edits import names_of
from rankguard.worker.discovery.search import Search
from rankguard.worker.discovery.values.paths import prefixes_of, root_of, shown
from rankguard.worker.monitor.base import Monitor

FIRST_STEPS = 16  # in which a script is refused; later, ending the job would cost more than it saves
_COSTLY_BYTES = 16 << 20  # a step


def report_problems(search: Search, monitor: Monitor, steps: int) -> None:
    """`steps` have run since the job began, or resumed from a checkpoint."""
    problems = search.context.problems
    search.context.problems = []
    for place, why, cure in problems:
        name = shown(place.path)
        where = search.reach.line_of(place.names[-1]) or search.reach.line_of(place.names[0])
        advice = f"{cure[:1].upper()}{cure[1:]}, or call {_ignoring(search, name)} if it need not come back"
        if steps < FIRST_STEPS:
            raise UsageError(f"{name!r}{where} cannot come back after a fault: {why}. {advice}.")
        monitor.note_inexact(name, f"{why}{where}. {advice}")


def take_new_names(search: Search) -> list[str]:
    """What is under a variable goes by that, and what is under an object that the job was given by its attributes."""
    given = (search.roots.protected.prefix, search.roots.given.prefix)
    paths = [*search.entries, *search.item_paths]
    if search.runtime.is_of_trainer:  # the trainer's own state is no news
        owns_class = search.runtime.script.owns_class
        own = {given[1] + name for name, value in search.watched.items() if owns_class(type(value))}
        paths = [path for path in paths if not path.startswith(given[1]) or root_of(path) in own]
    names = {shown(path if path.startswith(given) else root_of(path)) for path in paths}
    if search.runtime.is_of_trainer:  # a module's metric goes by its name, and not by each of its sums
        names = {".".join(name.replace("model.module.", "model.").split(".")[:2]) for name in names}
    names = {name for name in names if not name.endswith("sampler.epoch")}  # job.batches() sets that itself
    new = names - search.runtime.announced
    search.runtime.announced |= new
    return sorted(name for name in new if search.runtime.announced.isdisjoint(prefixes_of([name])))


def announce(search: Search, monitor: Monitor) -> None:
    if names := take_new_names(search):
        monitor.inform(f"found state that the script has not named: {names_of(names)}")


def warn_of_cost(search: Search, monitor: Monitor, steps: int) -> None:
    """`steps` have run since the tree's count of written bytes was cleared."""
    shared = set(map(root_of, search.item_paths))
    for root, size in search.tree.written.items():
        if size > _COSTLY_BYTES * steps and root not in shared:
            monitor.advise(
                f"{shown(root)!r} is large, changes often and differs between ranks, so steps copy it; "
                f"{_ignoring(search, shown(root))} avoids that if it need not come back after a fault"
            )


def _ignoring(search: Search, name: str) -> str:
    return f"rankguard.protect(trainer, ignore=[{name!r}])" if search.runtime.is_of_trainer else f"job.ignore({name!r})"


def check_ignored(search: Search, monitor: Monitor) -> None:
    for name in search.runtime.ignored.names - {"loader", *search.protected.items}:
        if not search.reach.mentions(re.split(r"[.\[]", name)[0]):
            monitor.advise(f"job.ignore() was given {name!r}, but the script has no such variable")
