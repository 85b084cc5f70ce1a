"""The `report` subcommand: its options, which launches the page covers, and where it is written."""

from collections.abc import Sequence
from pathlib import Path

from rankguard.cli.eventlog.launches import Launch, launches_in
from rankguard.cli.eventlog.reader import read_log
from rankguard.cli.parser import Parser
from rankguard.cli.report.page import render
from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.launcher.logs.job_log import printable


def run(words: Sequence[str]) -> int:
    args = _parser().parse_args(words)
    for name in args.folders:
        refuse_url(name, f"the log folder {name}")
    refuse_url(args.output or "", f"--output={args.output}")
    folders = [Path(name).expanduser() for name in args.folders]
    output = Path(args.output or (folders[0] if folders[0].is_dir() else folders[0].parent) / "report.html")
    if output.suffix.lower() not in (".html", ".htm") and output.expanduser().is_file():
        raise UsageError(f"--output: the page would replace {output}, which is not named as a page is")
    log = read_log(folders)
    if not (launches := launches_in(log.events)):
        raise UsageError(f"no event can be read from {', '.join(args.folders)}")
    shown = launches if args.all else _last_job(launches)
    page = render(shown, len(launches) - len(shown), log.unreadable_lines)
    try:
        output.expanduser().write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}; name another file with --output") from None
    print(printable(str(output)))
    return 0


def _parser() -> Parser:
    parser = Parser(
        "rankguard report",
        description="Writes one HTML page on a job's faults and what they cost, and prints its path.",
    )
    parser.add_argument(
        "folders",
        metavar="LOG_DIR",
        nargs="*",
        default=["rankguard_logs"],
        help="the job's log folder, or those of its hosts or launches (default: rankguard_logs)",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="the page (default: report.html in the first LOG_DIR)")
    parser.add_argument("--all", action="store_true", help="take every launch in the log, not only the last job's")
    return parser


def _last_job(launches: list[Launch]) -> list[Launch]:
    """Launch after launch appends to a folder, and not all of them carry on the same work."""
    first = len(launches) - 1
    while first and _continues(launches[first], launches[first - 1]):
        first -= 1
    return launches[first:]


def _continues(launch: Launch, earlier: Launch) -> bool:
    finished = earlier.ending is not None and earlier.ending.exit_code == 0
    return launch.resumed_at is not None or (launch.script == earlier.script and not finished)
