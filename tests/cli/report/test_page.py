"""The page, in headless Chromium."""

import random
import shutil
import subprocess

import launching
import pytest
from event_logs import EventLogBuilder
from playwright.sync_api import expect, sync_playwright

from rankguard.cli.main import main

pytestmark = pytest.mark.tools
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens the report of some folders. A page may ask for nothing but itself, and may raise or log nothing."""
    complaints = []
    pages = []

    def open_page(*folders, **options):
        assert main(["report", *map(str, folders)]) == 0
        address = (folders[0] / "report.html").as_uri()
        pages.append(page := browser.new_page(offline=True, **{"viewport": {"width": 1280, "height": 1000}} | options))
        page.on("request", lambda request: request.url == address or complaints.append(request.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


def width_of(page, selector):
    return page.locator(selector).first.evaluate("element => element.getBBox().width")


def test_a_real_job_s_page_agrees_with_its_events(tmp_path, visit):
    faults = ["--inject=exit:1:100", "--inject=device:0:200", "--inject=result:2:300"]
    run = launching.start(tmp_path, "--worker_num=3", *faults, launching.JOBS / "drilled.py", 400).wait()
    run.assert_finished()
    done = subprocess.run([*launching.RANKGUARD, "report", "logs"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "logs/report.html\n", "")
    page = visit(tmp_path / "logs")
    expect(page.locator("h1 .state")).to_have_text("Finished")
    expect(page.locator("summary .kind")).to_have_text(["exit", "device", "result"])
    expect(page.locator("summary .culprit")).to_contain_text(["rank 1", "rank 0", "rank 2"])
    took = page.locator("details").evaluate_all("rows => rows.map(row => +row.dataset.took)")
    assert took == pytest.approx([event["seconds"] for event in run.events("recovered")], abs=1e-3)
    expect(page.locator("summary .bar i")).to_have_count(3 * 5)
    expect(page.locator("svg .mark")).to_have_count(3)
    expect(page.locator("svg .curve")).to_have_count(2)
    expect(page.locator(".figures dd").nth(8)).to_have_text("400")


def test_a_fifth_of_a_second_shows_in_three_days_and_opens_into_its_stages(tmp_path, visit):
    builder = EventLogBuilder().launch().train(130_000, every=60).fault().recover().train(130_000, every=60).end()
    page = visit(builder.write(tmp_path))
    assert 2 <= width_of(page, "svg .recovery") < 4
    page.locator("svg .mark.exit").hover()
    expect(page.locator("#tip")).to_contain_text("Incident 1 cost 200 ms")
    page.locator("svg .mark.exit").click()
    expect(page.locator("svg .stage")).to_have_text(["stop", "clean", "rebuild", "repair", "resume"])
    assert width_of(page, "svg .phase.repair") / width_of(page, "svg .phase.stop") == pytest.approx(7 / 4, rel=0.05)
    page.get_by_text("Show all").click()
    assert width_of(page, "svg .recovery") < 4


def test_dragging_zooms_in(tmp_path, visit):
    page = visit(
        EventLogBuilder().launch().train(100).fault().recover().train(800).fault("user").recover().write(tmp_path)
    )
    marker = page.locator("svg .mark.exit").bounding_box()
    page.mouse.move(marker["x"] - 40, marker["y"])
    page.mouse.down()
    page.mouse.move(marker["x"] + 200, marker["y"])
    page.mouse.up()
    expect(page.locator("svg .mark")).to_have_class(["mark exit"])


def test_workers_text_stays_text(tmp_path, visit):
    text = """</script><img src=x onerror=alert(1)>"'><!-- {{ 7 * 7 }} &amp;"""
    builder = EventLogBuilder().launch(8, script=text)
    builder.hosts[4] = text
    builder.start(4).train(3).fault(text, 4, f"{text}\x1b[2J\u202e\ud800").recover(
        text, stages={text: 0.1, "stop": 0.1}
    )
    builder.add("straggler", rank=4, host=text, slowdown=text).add("warning", message=text).train(3).end(1, text)
    page = visit(builder.write(tmp_path))
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)
    assert page.title() == f"{text}: rankguard report"
    for place in (
        "h1",
        ".notice",
        "summary .kind",
        ".culprit",
        "#hosts tbody",
        "#other-events",
        "#launches",
        ".stages",
    ):
        expect(page.locator(place)).to_contain_text(text)
    expect(page.locator(".fault samp")).to_have_text(text + r"\x1b[2J\u202e\ud800")
    page.locator("svg .mark").hover()
    expect(page.locator("#tip")).to_contain_text(text)
    expect(page.locator("img")).to_have_count(0)


def test_a_log_that_is_cut_off_anywhere_gives_a_page(tmp_path, visit):
    path = EventLogBuilder().launch(2).train(2).fault().recover().train(1).end().write(tmp_path) / "events.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    for whole, incident in [(1, None), (4, None), (9, "the log ends here")]:
        path.write_text("".join(lines[:whole]) + lines[whole][:40])
        page = visit(tmp_path)
        expect(page.locator("h1 .state")).to_have_text("Running, or cut off")
        expect(page.locator("header")).to_contain_text("1 line of the log could not be read")
        expect(page.locator("summary .fatal")).to_have_text([incident] if incident else [])
        assert "NaN" not in page.locator("#timeline").inner_html()
    path.write_text("".join(lines[9:]))
    expect(visit(tmp_path).locator("summary .took")).to_have_text("200 ms")


def test_ten_times_a_usual_log_stays_small_and_leads_to_the_bad_rank(tmp_path, visit):
    """A usual one is of a week: 10,000 progress events and 50 incidents."""
    builder = EventLogBuilder().launch(8192, per_host=8)
    pick = random.Random(0)
    for number in range(500):
        rank = pick.randrange(4096) if number % 10 else 5000
        builder.train(200 * 60, every=60).fault("device", rank).recover(lost=600 * (number == 321))
    page = visit(builder.end().write(tmp_path))
    assert (tmp_path / "report.html").stat().st_size < 5e6
    assert page.locator("svg *").count() < 700
    expect(page.locator("#incident-count")).to_have_text("500")
    expect(page.locator("#hosts tbody tr").first).to_contain_text("node625")
    for band in ("4608–5119", "4992–5023", "5000–5001"):  # noqa: RUF001
        page.locator("svg .band", has_text=band).click()
    expect(page.locator("svg .mark")).to_have_count(50)
    page.get_by_role("button", name="Cost").click()
    expect(page.locator("details").first).to_have_id("incident-322")
    page.get_by_role("searchbox").fill("Node625")
    expect(page.locator("details:visible")).to_have_count(50)
    page.locator("#incident-11 summary").click()
    page.locator("#incident-11 button").click()
    expect(page.locator("svg .mark")).to_have_count(1)


def test_it_follows_the_colour_scheme_and_fits_a_phone(tmp_path, visit):
    folder = (
        EventLogBuilder().launch(script="x" * 300).train(9).fault(message="y" * 10**6).recover().end().write(tmp_path)
    )
    for scheme in ("light", "dark"):
        page = visit(folder, color_scheme=scheme, viewport={"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        red = page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]")
        assert (int(red) > 128) == (scheme == "light")


def test_the_tables_need_no_script(tmp_path, visit):
    page = visit(EventLogBuilder().launch().train(9).fault().recover().end().write(tmp_path), java_script_enabled=False)
    expect(page.locator("#lost")).to_have_text("200 ms")
    expect(page.locator("summary .culprit")).to_have_text("rank 1 node0")
