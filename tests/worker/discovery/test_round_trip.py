"""Whatever steps do to a script's variables, their entries make the same of a fresh set-up."""

import copy
import enum
import os
import random
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest
from watching import Watched

from rankguard.worker.discovery.watch.factory import MOST_DEPTH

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


class History(list):
    def __init__(self):
        self.total = 0.0


class Options(dict):
    def __init__(self, **options):
        super().__init__(options)
        self.__dict__ = self


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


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
        "history": History(),
        "dotted": Options(rate=0.1, note=Config.note),
        "objects": np.zeros(5, object),
        "by_object": {},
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
        lambda: slice(rng.randrange(3), None),
        History,
        lambda: Options(rate=rng.random()),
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
        lambda: vars(v["holder"]).pop(rng.choice(["shared", "added"]), None),
        lambda: v["history"].append(rng.random()),
        lambda: setattr(v["history"], "total", rng.random()),
        lambda: setattr(v["dotted"], "rate", rng.random()),
        lambda: v.update(dotted=Options(**v["dotted"])),
        lambda: v["records"].append(rng.choice([History(), Options(rate=rng.random())])),
        lambda: v["objects"].put(rng.randrange(5), {"reward": rng.random()}),
        lambda: v["by_object"].update({rng.choice([v["slotted"], v["generator"], "text"]): rng.random()}),
        lambda: v["by_object"].clear(),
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
    if isinstance(value, int | float | str | slice | enum.Enum | None):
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
    if isinstance(value, History | Options):
        members = [*members, ("attributes", vars(value))]
    return type(value), options, [(described(key, seen), described(member, seen)) for key, member in members]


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


def test_nested_data_is_not_walked_until_a_recheck_shows_that_it_changes():
    def documents():
        return {"documents": [{"title": "", "tokens": [0] * 500} for _ in range(100)]}

    watched = Watched(documents())
    assert len(watched.tree.nodes()) == 2
    watched.values["documents"][3]["tokens"][7] = 1
    watched.tree.recheck()

    assert Watched(documents(), watched.capture()).values == watched.values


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


def test_a_dict_by_the_ids_of_arrays_gets_those_of_the_next_attempt():
    def by_ids():
        return {"weights": [np.zeros(2) for _ in range(40)], "steps": {}}

    watched = Watched(by_ids())
    watched.values["steps"] |= {id(array): index for index, array in enumerate(watched.values["weights"])}
    values = Watched(by_ids(), watched.capture()).values

    assert values["steps"] == {id(array): index for index, array in enumerate(values["weights"])}


def test_a_key_that_the_script_keeps_nowhere_is_a_problem_unless_it_is_a_handle():
    watched = Watched({"pending": {}, "lost": {}})
    watched.values["pending"] |= {Future(): 1, "last": 2}
    watched.values["lost"][Slotted()] = 1
    entries = watched.capture()

    assert [problem.place.path for problem in watched.context.problems] == ["lost"]
    assert Watched({"pending": {}}, entries).values["pending"] == {"last": 2}


def test_an_array_of_records_comes_back():
    def transitions():
        return {"buffer": np.zeros(3, [("state", "f4", (2,)), ("action", "i8")])}

    watched = Watched(transitions())
    watched.values["buffer"][1] = ([1, 2], 3)

    assert Watched(transitions(), watched.capture()).values["buffer"].tobytes() == watched.values["buffer"].tobytes()


def test_a_default_of_a_keyword_argument_comes_back():
    def with_default():
        def remember(*, seen=[]):  # noqa: B006
            return seen

        return {"remember": remember}

    watched = Watched(with_default())
    watched.values["remember"]().append(1)

    assert Watched(with_default(), watched.capture()).values["remember"]() == [1]


@pytest.mark.parametrize("first", [0, 7])
def test_a_ring_buffer_that_the_code_does_not_name_is_followed_from_its_start_or_from_a_recheck(first):
    watched = Watched({"ring": [None] * 5000})
    for index in range(first, first + 5):
        watched.values["ring"][index] = index
        entries = watched.capture()
        if index == 7:
            watched.tree.recheck()

    assert Watched({"ring": [None] * 5000}, entries).values == watched.values


def test_changes_inside_the_elements_of_a_long_container_are_followed_from_a_recheck():
    def statistics():
        return {"by_sample": {index: Meter() for index in range(5000)}}

    watched = Watched(statistics())
    for index in range(32):
        watched.values["by_sample"][index].total += 1
    watched.tree.recheck()
    watched.values["by_sample"][4321].recent.append(0.5)

    assert Watched(statistics(), watched.capture()).values == watched.values


def test_an_element_that_has_left_a_container_is_freed():
    watched = Watched({"recent": deque([Meter()], maxlen=1)})
    first = weakref.ref(watched.values["recent"][0])
    watched.values["recent"].append(Meter())
    watched.capture()

    assert first() is None


@pytest.mark.parametrize(
    ("name", "secret", "copied"),
    [
        ("HF_TOKEN", TOKEN, lambda secret: {"Authorization": f"Bearer {secret}"}),
        ("WANDB_KEY", "0f3a9c1d4e7ab52d", lambda secret: [f"key={secret}, again {secret}"]),
        ("DATABASE", "postgres://me:hunter2@localhost/runs", lambda secret: secret),
        ("ANY_NAME", "correct horse", lambda _: dict(os.environ)),
        ("ANY_NAME", "correct horse", lambda _: deque([{"environment": dict(os.environ)}])),
    ],
)
def test_a_copy_of_a_secret_is_stored_as_its_source(monkeypatch, name, secret, copied):
    monkeypatch.setenv(name, secret)
    watched = Watched({"copy": None})
    watched.values["copy"] = copied(secret)
    entries = watched.capture()

    assert not any(secret.encode() in data for data in entries.values())
    assert Watched({"copy": None}, entries).values == watched.values


def test_text_that_steps_put_under_the_name_of_a_secret_is_not_mistaken_for_the_set_ups():
    def decoder():
        return {"last_token": "<|start of text|>", "text": []}

    watched = Watched(decoder())
    watched.values["last_token"] = "extraordinary"
    watched = Watched(decoder(), watched.capture())
    watched.values["text"].append(watched.values["last_token"])

    assert Watched(decoder(), watched.capture()).values["text"] == ["extraordinary"]


def test_a_growing_list_comes_back_without_its_handles():
    watched = Watched({"pending": []})
    watched.values["pending"] += [1, threading.Lock(), 2]

    assert Watched({"pending": []}, watched.capture()).values["pending"] == [1, 2]
