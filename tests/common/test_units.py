"""Durations take units, counts take `k`, and signals any case: in every flag, variable and key."""

import re
import signal

import pytest

from rankguard.cli.drill.drill_command import DRILL_FLAGS
from rankguard.cli.status.status_command import parse_arguments as parse_status
from rankguard.common.modes import modes_from
from rankguard.common.quantities import parse_count, parse_duration, parse_size
from rankguard.errors import UsageError
from rankguard.launcher.config import values
from rankguard.launcher.config.flags import FLAGS
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.config.sources.config_file import read_config
from rankguard.launcher.config.sources.settings import Settings
from rankguard.proto.status_page import StatusPage
from rankguard.worker.callbacks import CallbackRunner
from rankguard.worker.monitor.base import Monitor

# For each form of value in --help, what must be taken, and the plain text that it stands for.
SPELLINGS = {
    "DURATION": {"30s": "30", "10m": "600", "2H": "7200", "1h30m": "5400", "500ms": "0.5"},
    "PERIOD": {"10k": "10000", "2.5K": "2500", "10m": "600s"},
    "N": {"10k": "10000", "1K": "1000"},
    "STEPS": {"10k": "10000"},
    "A:B": {"1k:1.5k": "1000:1500"},
    "KIND:RANK:STEP": {"exit:1:10k": "exit:1:10000"},
    "SIGNALS": {"sigusr1,SigTerm": "SIGUSR1,SIGTERM"},
    "KEY=VALUE,...": {"timeout=10m": "timeout=600", "join_timeout=30s": "join_timeout=30"},
}
NOT_QUANTITIES = {"PORT", "RANK", "RANKS", "LEVEL", "STREAMS", "FACTOR", "BOOL", "BOOL|JSON", "BOOL|JSON|FILE", ""}


def takes(flag, text):
    try:
        flag.parse(text)
    except ValueError:
        return False
    return True


def from_each_source(flag, text, folder):
    yield command_line.parse([f"--{flag.name}={text}", "t.py"], own=DRILL_FLAGS).typed[flag.name].value
    for variable in flag.variables:
        yield Settings({}, {variable: text}, {})[flag.name]
    for written in [text, f"['{text}']"][: 1 + flag.repeats] if flag.name in FLAGS else ():
        (folder / "job.yaml").write_text(f"{flag.name}: {written}")
        yield read_config(folder / "job.yaml")[flag.name].value


@pytest.mark.parametrize("flag", [*FLAGS.values(), *DRILL_FLAGS], ids=lambda flag: flag.name)
def test_every_flag_that_takes_a_quantity(flag, tmp_path):
    if takes(flag, "30") and not takes(flag, "anything"):
        assert flag.metavar in {*SPELLINGS, *NOT_QUANTITIES}, "say which kind of number it takes"
    if re.search("time_?out|interval|seconds", flag.name):
        assert flag.metavar in ("DURATION", "PERIOD")
    for text, plain in SPELLINGS.get(flag.metavar, {}).items():
        for value in from_each_source(flag, text, tmp_path):
            assert value == flag.parse(plain)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), (".1", 0.1), ("1e3", 1000), ("-1", -1), ("-1m", -60), (" 1h 30 min ", 5400), ("2 days", 172800)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "10k", "1h30", "nan", "inf", "1m-1s", "--1s", "1..5s", "1e3s", "5 m x"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)


@pytest.mark.parametrize("text", ["", "k", "10m", "10M", "1.5", "1.0005k", "1e3", "10kk", "1 0", "9" * 5000])
def test_what_is_no_count(text):
    with pytest.raises(ValueError, match="is not a whole number"):
        parse_count(text)


def test_a_size_has_decimal_or_binary_units():
    assert list(map(parse_size, ["7", "7B", "1.5kB", "500 MB", "2GiB", "1t"])) == [7, 7, 1500, 5e8, 2 << 30, 1e12]
    for text in ("", "0", "-1GB", "GB", "1iB", "1XB", "1e3"):
        with pytest.raises(ValueError, match="is not a size"):
            parse_size(text)


def test_a_period_tells_steps_from_time():
    periods = [values.period(text) for text in ("10", "10k", "10m", "1.001k")]
    assert [(period.steps, period.seconds) for period in periods] == [(10, 0), (10_000, 0), (0, 600), (1001, 0)]


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("--shutdown_timeout=-1s", "is negative"),
        ("--master_port=8k", "from 0 to 65535"),
        ("--checkpoint_keep=10m", "is not a whole number"),
        ("--checkpoint_every=1M", "minutes or millions"),
        ("--stop_signal=sigkill", "cannot be caught"),
        ("--stop_signal=sigcld", "ends no job"),
    ],
)
def test_the_limits_hold_in_any_spelling(flag, problem):
    with pytest.raises(UsageError, match=problem):
        command_line.parse([flag, "t.py"])


def test_signals_are_the_ones_named():
    assert values.signals("sigusr1, SigHup, USR2") == (signal.SIGUSR1, signal.SIGHUP, signal.SIGUSR2)


def test_the_flags_of_status():
    args = parse_status(["--timeout=2m", "--interval=500ms", "--ranks=1k"])
    assert (args.timeout, args.interval, args.ranks) == (120, 0.5, 1000)
    with pytest.raises(UsageError, match="--timeout: 'soon' is not a duration"):
        parse_status(["--timeout=soon"])


def test_variables_with_no_flag(monkeypatch):
    items = modes_from({"MS_ENABLE_TFT": "{TRE:2,TRE_SNAPSHOT_STEPS:10k,ATO_THRESHOLD:1K}"}).items
    assert (items["TRE_SNAPSHOT_STEPS"], items["ATO_THRESHOLD"]) == ("10000", "1000")
    monkeypatch.setenv("TTP_NORMAL_ACTION_TIME_LIMIT", "5m")
    assert CallbackRunner((), Monitor(0, StatusPage()))._seconds == 300
