"""The types of the events are the stored format that docs/operating.md describes."""

import json
import re
from dataclasses import fields
from pathlib import Path

import rankguard
from rankguard.proto.events import Event, FaultEvent, WarningEvent

PACKAGE = Path(rankguard.__file__).parent
FIELDS = {event.NAME: {field.name for field in fields(event)} for event in Event.__subclasses__()}


def documented():
    """Each row of the manual's tables: the events that it is about, and their fields."""
    manual = (Path(__file__).parents[2] / "docs" / "operating.md").read_text()
    section = manual.partition("\n## Events\n")[2].partition("\n## ")[0]
    for names, text in re.findall(r"^\| (`(?!event`).*?) \| (.*?) \|", section, re.M):
        without_values = re.sub(r"\(.*?\)", lambda aside: " ".join(re.findall(r"with (`\w+`)", aside[0])), text)
        yield re.findall(r"`(\w+)`", names), set(re.findall(r"`(\w+)`", without_values))


def test_the_manual_and_the_types_agree():
    rows = list(documented())
    assert sorted(name for names, _ in rows for name in names) == sorted(FIELDS)
    for names, keys in rows:
        assert keys == set().union(*(FIELDS[name] for name in names)), names


def test_a_field_without_a_value_is_null_unless_it_is_optional():
    fault = FaultEvent(kind="result", rank=None, host=None, step=3, message="bad")
    notice = fault.notice("a sentence")
    assert (notice.event, notice.sentence) == ("fault", "a sentence")
    assert notice.fields_json == '{"kind": "result", "rank": null, "host": null, "step": 3, "message": "bad"}'
    assert FaultEvent.from_notice(notice) == fault
    assert json.loads(WarningEvent(message="mind").notice("").fields_json) == {"message": "mind"}
    assert json.loads(WarningEvent(message="mind", rank=0).notice("").fields_json) == {"message": "mind", "rank": 0}


def test_no_other_source_file_spells_the_name_of_an_event():
    """Names of one word, like "paused", have other meanings too, so they count only where an event's name goes."""
    compound = "|".join(name for name in FIELDS if "_" in name)
    spelling = re.compile(rf'"({compound})"|(\.event|event\.name|"event"\]) ([=!]=|in|not in) \(?"|Notice\(event=')
    sources = set(PACKAGE.rglob("*.py")) - {PACKAGE / "proto" / "events.py"}
    assert not [path for path in sources if spelling.search(path.read_text())]
