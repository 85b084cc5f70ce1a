"""Whatever steps do to a script's variables, their entries make the same of a fresh set-up."""

import copy
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

from rankguard.state.format.local_state import FOUND
from rankguard.worker.discovery.iterators.following import Iterators
from rankguard.worker.discovery.restorer import Restorer
from rankguard.worker.discovery.script.reach import Reach
from rankguard.worker.discovery.values.construction import Builder
from rankguard.worker.discovery.values.coverage import Coverage
from rankguard.worker.discovery.values.encoding import Codec
from rankguard.worker.discovery.values.kinds import Kinds
from rankguard.worker.discovery.values.secrets import Secrets
from rankguard.worker.discovery.values.variables import Variables
from rankguard.worker.discovery.watch.context import Context
from rankguard.worker.discovery.watch.factory import MOST_DEPTH
from rankguard.worker.discovery.watch.tree import Tree
from rankguard.worker.frameworks.no_framework import NoFramework
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.protected.items import Protected

TOKEN = "hf_NeverToBeStored"
Pair = namedtuple("Pair", "first second")


class Stage(enum.Enum):
    WARM_UP = 0
    DECAY = 1


@dataclass(frozen=True)
class Config:
    rate: float = 0.1
    api_key: str = TOKEN
    note: str = "an unchanged remark"


@dataclass
class Meter:
    total: float = 0.0
    recent: deque = field(default_factory=lambda: deque(maxlen=5))


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Watched:
    """Variables, and the tree over them."""

    def __init__(self, values, saved=None, mutated=()):
        framework = NoFramework(None)
        objects = framework.enter()
        script = ScriptCode(set_up)
        kinds = Kinds(script, framework.inspector(objects), framework.generator)
        codec = Codec(kinds, Builder(kinds), objects, framework.generator, Secrets(), lambda name: True)
        coverage = Coverage(Protected(objects, framework, print), kinds)
        iterators = Iterators(framework, RngSet({}), objects, print)
        self.values = values
        self.context = Context(codec, coverage, Reach(script), iterators)
        self.context.reach.take_globals = lambda: None
        variables = Variables("", values)
        variables.names = list(values)
        self.tree = Tree(self.context, [variables], {}, {})
        if saved:
            self.restorer = Restorer(codec, coverage, iterators, {"": variables}, saved)
            self.restorer.run()
            self.tree = Tree(self.context, [variables], saved, self.restorer.homes)
        self.tree.expect_writes(frozenset(), frozenset(mutated))
        self.tree.at_step_start = True
        self.capture()

    def capture(self):
        self.tree.capture(thorough=True)
        return {name.removeprefix(FOUND): data for name, data in self.tree.entries.items()}


def set_up():
    shared = [1, 2]
    return {
        "count": 0,
        "best": None,
        "stage": Stage.WARM_UP,
        "losses": [],
        "second_name": shared,
        "holder": SimpleNamespace(shared=shared, inner={"a": [0, 0], "b": 1.5}),
        "config": Config(),
        "options": {"token": TOKEN, "seen": 0},
        "meter": Meter(),
        "slotted": Slotted(),
        "pair": Pair(np.zeros(2), 0),
        "array": np.zeros((3, 2), np.float32),
        "generator": np.random.default_rng(0),
        "by_name": defaultdict(list),
        "counts": Counter(),
        "ordered": OrderedDict(a=1, b=2),
        "seen": set(),
        "order": list(range(1500)),
        "window": deque(maxlen=7),
        "records": [],
    }


def any_value(rng, values):
    makers = [
        rng.random,
        lambda: rng.randrange(5),
        lambda: None,
        lambda: f"text {rng.randrange(3)}",
        lambda: np.full(rng.randrange(1, 3), rng.random()),
        lambda: [rng.random(), {"x": rng.random()}],
        lambda: {"x": rng.random(), rng.randrange(3): (1, [2])},
        lambda: Meter(rng.random()),
        lambda: Pair(rng.random(), np.ones(2)),
        lambda: random.Random(rng.random()),
        lambda: values["meter"],
        lambda: values["array"],
        lambda: values["second_name"],
        lambda: copy.deepcopy(values["holder"]),
    ]
    return rng.choice(makers)()


def change(rng, v):
    changes = [
        lambda: v.update(count=v["count"] + 1),
        lambda: v.update(best=any_value(rng, v)),
        lambda: v.update(stage=rng.choice(list(Stage))),
        lambda: v["losses"].extend(rng.random() for _ in range(rng.choice([1, 1, 700]))),
        lambda: v["losses"].clear(),
        lambda: v.update(losses=v["losses"][-2:]),
        lambda: v["second_name"].append(rng.random()),
        lambda: v.update(second_name=[rng.random()]),
        lambda: setattr(v["holder"], rng.choice(["shared", "added"]), any_value(rng, v)),
        lambda: v["holder"].inner.update({rng.choice("abc"): any_value(rng, v)}),
        lambda: v["holder"].inner.pop("b", None),
        lambda: v.update(config=replace(v["config"], rate=rng.random())),
        lambda: v["options"].update(seen=rng.random()),
        lambda: v.update(options={**v["options"], "extra": rng.random()}),
        lambda: setattr(v["meter"], "total", rng.random()),
        lambda: v["meter"].recent.append(rng.randrange(2)),
        lambda: v.update(meter=Meter()),
        lambda: setattr(v["slotted"], "count", rng.random()),
        lambda: v.update(pair=v["pair"]._replace(second=rng.random())),
        lambda: v["pair"].first.fill(rng.random()),
        lambda: v["array"].fill(rng.random()),
        lambda: v.update(array=v["array"] + 1),
        lambda: v["generator"].random(),
        lambda: v["by_name"][rng.choice("xyz")].append(rng.random()),
        lambda: v["counts"].update(rng.randrange(99) for _ in range(20)),
        lambda: v["ordered"].move_to_end(rng.choice("ab")),
        lambda: v["seen"].add(f"id {rng.randrange(50)}"),
        lambda: v["seen"].discard(f"id {rng.randrange(50)}"),
        lambda: rng.shuffle(v["order"]),
        lambda: v["window"].extend(np.full(2, rng.random()) for _ in range(3)),
        lambda: v["records"].append({**v["options"], "pair": Pair(1, rng.random())}),
    ]
    rng.choice(changes)()


def described(value, seen):
    """With the places at which one object stands twice."""
    if isinstance(value, np.random.Generator | random.Random):
        return value.getstate() if isinstance(value, random.Random) else value.bit_generator.state
    if isinstance(value, int | float | str | enum.Enum | None):
        return repr(value)
    if not isinstance(value, tuple):
        if id(value) in seen:
            return ("again", seen[id(value)])
        seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list | tuple | deque):
        members = enumerate(value)
    else:
        members = [("count", value.count)] if isinstance(value, Slotted) else sorted(vars(value).items())
    options = getattr(value, "maxlen", None), getattr(value, "default_factory", None)
    return type(value), options, [(key, described(member, seen)) for key, member in members]


@pytest.mark.parametrize("seed", [*range(30), 102, 201, 452, 663])
def test_any_changes_come_back_through_several_restores(seed):
    rng = random.Random(seed)
    watched = Watched(set_up())
    for _ in range(5):
        for _ in range(12):
            for _ in range(rng.randrange(4)):
                change(rng, watched.values)
            entries = watched.capture()
        restored = Watched(set_up(), entries)

        assert not watched.context.problems
        assert not (restored.restorer.failures or restored.restorer.unused)
        assert described(restored.values, {})[2] == described(watched.values, {})[2]
        assert restored.capture() == entries
        assert not any(text.encode() in data for text in (TOKEN, Config.note) for data in entries.values())
        watched = restored


def test_what_has_not_changed_has_no_entry():
    watched = Watched(set_up())
    watched.values["options"]["seen"] += 1

    assert list(watched.capture()) == ["options['seen']"]


def test_a_list_that_grows_writes_only_its_last_chunk():
    watched = Watched({"losses": []})
    watched.values["losses"] += [step / 7 for step in range(10_000)]
    before = watched.capture()
    watched.values["losses"].append(0.5)
    after = watched.capture()

    assert {path for path, data in after.items() if data is not before[path]} == {"losses", "losses#9"}


def test_a_long_constant_is_not_walked():
    class Sample:
        def __getattribute__(self, name):
            raise AssertionError("it was looked into")

    vocabulary = {f"word {index}": index for index in range(5000)}
    watched = Watched({"samples": [Sample() for _ in range(5000)], "vocabulary": vocabulary})

    assert watched.capture() == {}
    assert len(list(watched.tree.nodes())) == 3


@pytest.mark.parametrize("mutated", [[], ["priorities"]])
def test_one_write_to_a_large_array_is_seen_at_once_if_the_code_shows_it_and_else_by_a_recheck(mutated):
    watched = Watched({"priorities": np.zeros(100_000)}, mutated=mutated)
    watched.values["priorities"][7] = 1
    if not mutated:
        watched.tree.recheck()
    first = watched.capture()
    watched.values["priorities"][9] = 1

    assert list(first) == ["priorities"]
    assert watched.capture() != first


def test_arrays_in_a_list_that_was_built_late_are_watched():
    watched = Watched({"shadow": []})
    watched.values["shadow"] += [np.zeros(3), np.zeros(3)]
    for _ in range(6):
        watched.capture()
    watched.values["shadow"][0] += 1

    assert Watched({"shadow": []}, watched.capture()).values["shadow"][0].tolist() == [1, 1, 1]


def test_a_value_that_is_too_deep_is_a_problem_of_its_variable():
    chain = None
    for _ in range(MOST_DEPTH + 1):
        chain = SimpleNamespace(rest=chain)
    (problem,) = Watched({"chain": chain}).context.problems

    assert problem.place.path == "chain"
    assert "64 levels" in problem.why


def test_an_entry_cannot_name_a_class_of_the_standard_library():
    watched = Watched({"meter": None})
    watched.values["meter"] = Meter()
    entries = watched.capture()
    entries["meter"] = b"S" + watched.context.codec.encode(([], ("subprocess:Popen", None)))
    restored = Watched({"meter": None}, entries)

    assert restored.values["meter"] is None
    assert "Popen" in restored.restorer.failures["meter"]
