"""A kind of fault is defined in one place, and all that depends on kinds handles each of them."""

import ast
import re
from pathlib import Path

import pytest

import rankguard
from rankguard.cli.eventlog.launches import launches_in
from rankguard.cli.eventlog.reader import LoggedEvent
from rankguard.cli.report.page import render
from rankguard.common.modes import MODES
from rankguard.faults.classify import from_exception
from rankguard.faults.kinds import TRAITS, FaultKind

PACKAGE = Path(rankguard.__file__).parent


def test_every_kind_has_a_row_and_a_look_of_its_own():
    assert list(TRAITS) == list(FaultKind)
    assert {traits.mode for traits in TRAITS.values()} <= {*MODES, None}
    for trait in ("phrase", "colour", "shape"):
        assert len({getattr(traits, trait) for traits in TRAITS.values()}) == len(FaultKind)


@pytest.mark.parametrize("kind", [kind for kind in TRAITS if TRAITS[kind].injected_error])
def test_an_injected_error_is_classified_as_its_kind(kind):
    error, text = TRAITS[kind].injected_error
    assert from_exception(error(text)).kind == kind


def test_the_report_draws_every_kind():
    events = [
        LoggedEvent(1.0 + rank, "fault", 0, {"kind": str(kind), "rank": rank}) for rank, kind in enumerate(TRAITS)
    ]
    page = render(launches_in(events), 0, 0)
    for kind, traits in TRAITS.items():
        assert f'<span class="kind {kind}">{kind}</span>' in page
        assert f".{kind} {{ --tint: {traits.colour}; --shape: {traits.shape}; }}" in page


def test_no_other_source_file_spells_a_kind():
    """Words like "host" have other meanings too, so this looks for them beside `kind`, and beside one another."""
    spelt = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "faults" / "kinds.py"}:
        source = path.read_text()
        if not re.search(f'"({"|".join(FaultKind)})"', source):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Compare | ast.keyword | ast.Tuple | ast.List | ast.Set | ast.Dict):
                kinds = {getattr(child, "value", None) for child in ast.iter_child_nodes(node)} & set(FaultKind)
                about_kinds = isinstance(node, ast.Compare | ast.keyword) and re.match(r"\S*kind\b", ast.unparse(node))
                if len(kinds) > 1 or (kinds and about_kinds):
                    spelt.append(f"{path}:{node.lineno}")
    assert not spelt
    assert not re.findall(rf"^\.({'|'.join(FaultKind)}) ", (PACKAGE / "cli/report/page.css").read_text(), re.M)
