"""What `status` and `report` say of recoveries that were not exact."""

import json
from pathlib import Path

from cli.status.test_overview import played, status_of
from event_logs import EventLogBuilder

from rankguard.cli.main import main

NAME = "seen['<img src=x>[red]\x1b']"


def said(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


def test_status_and_the_page_give_the_names_as_text(tmp_path, capsys):
    log = EventLogBuilder().launch().add("resumed_inexact", step=0, inexact=["buffer"]).train(5).fault().recover()
    log.events[-1] |= {"exact": False, "inexact": [NAME, 7]}
    log.add("info", message="found state: tokens").train(5).end().write(tmp_path)

    screen = said(capsys, "status", tmp_path)
    assert "0 steps lost, but NOT EXACT\n" in screen
    assert f"NOT EXACT   'buffer', {NAME!r} did not come back\n" in screen
    assert "replica, NOT EXACT" in screen
    status = json.loads(said(capsys, "status", tmp_path, "--json"))
    assert (status["inexact"], status["incidents"][0]["exact"]) == (["buffer", NAME], False)

    said(capsys, "report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count(r"<samp>seen[&#39;&lt;img src=x&gt;[red]\x1b&#39;]</samp>") == 2
    assert all(text in page for text in (">not exact<", "found state: tokens", "did not come back from the checkpoint"))
    assert "<img" not in page


def test_a_recovery_of_the_first_release_is_called_neither_exact_nor_inexact(capsys):
    status = json.loads(said(capsys, "status", Path(__file__).parents[1] / "fixtures/log_v1", "--json"))
    assert (status["inexact"], status["incidents"][0]["exact"]) == ([], None)


def test_a_new_controller_tells_which_recoveries_were_exact():
    recovery = ["rank 0 raises RuntimeError: HCCEError", "ranks 0,1 halt", "ranks 0,1 clean", "ranks 0,1 resume"]
    lines = [*recovery, "rank 1 cannot_restore: stream", *recovery, "controller restarts"]
    status = status_of(played("job ranks=2", "train to step 9", *lines))
    assert [(incident.exact, incident.inexact) for incident in status.incidents] == [(True, []), (False, ["stream"])]
    assert status.inexact == ["stream"]
