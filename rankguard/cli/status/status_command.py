"""The `status` subcommand: its options, where it gets the status from, and how --watch repeats that."""

import argparse
import contextlib
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rankguard.cli import client
from rankguard.cli.eventlog.launches import launches_in
from rankguard.cli.eventlog.reader import read_log
from rankguard.cli.parser import Parser
from rankguard.cli.status.from_controller import from_overview
from rankguard.cli.status.from_log import STATES_WITH_A_LAUNCHER, from_launch
from rankguard.cli.status.job_status import JobStatus
from rankguard.cli.status.screen import lines_of
from rankguard.launcher.config import values
from rankguard.launcher.controller.address_file import has_launcher, running_jobs
from rankguard.launcher.logs.job_log import printable
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MAX_RANKS

_DEFAULT_ROWS = 12
_STACK_SECONDS = 20.0  # that the controller may wait for the hosts
_SHORTEST_INTERVAL_SECONDS = 0.2


def run(words: Sequence[str]) -> int:
    args = parse_arguments(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _display(args) as show:
            status = _query(args)
            show(status)
            while args.watch and (status.live or status.state in STATES_WITH_A_LAUNCHER):
                time.sleep(args.interval)
                status = _query_until_answered(args)
                show(status)
    except client.NoAnswerError as problem:
        print(f"rankguard: error: {printable(str(problem))}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`; Python would try to flush once more at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    if args.stacks and not (status.live or args.watch):
        print("rankguard: error: --stacks needs a job whose controller answers", file=sys.stderr)
        return 1
    return 1 if status.state == "unreachable" else 0


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="rankguard status", description="Show what a job is doing, or how it ended.")
    client.add_job_arguments(parser, timeout="10s")
    parser.add_argument("--watch", action="store_true", help="follow the job until it ends")
    parser.add_argument("--interval", type=values.duration, default="1s", help="between two updates (default: 1s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object on one line, for each update")
    parser.add_argument("--stacks", action="store_true", help="read the ranks' stacks, and group the ranks by them")
    parser.add_argument(
        "--ranks", metavar="N", help=f"how many to list, or all (default: {_DEFAULT_ROWS}; with --json all)"
    )
    args = parser.parse_args(words)
    if args.interval < _SHORTEST_INTERVAL_SECONDS:
        parser.error(f"--interval is below {_SHORTEST_INTERVAL_SECONDS:g} s")
    rows = args.ranks
    if rows is None:
        rows = "all" if args.json else str(_DEFAULT_ROWS)
    try:
        args.ranks = MAX_RANKS if rows == "all" else values.whole_number(0)(rows)
    except ValueError as problem:
        parser.error(f"--ranks={rows} {problem}, nor all")
    return args


def _query(args: argparse.Namespace) -> JobStatus:
    folder = client.log_folder(args)
    why_no_answer = "the launcher is not in touch with a controller"
    if not folder or running_jobs(folder):
        question = pb.Question(most_ranks=args.ranks, stacks=args.stacks)
        seconds = args.timeout + _STACK_SECONDS if args.stacks else args.timeout
        try:
            return from_overview(client.call(args, "Describe", question, seconds), args.stacks)
        except client.NoAnswerError as problem:
            if not folder:
                raise
            why_no_answer = str(problem)
    # In this order: a launcher writes its last line before it releases its lock.
    alive = has_launcher(folder)
    launches = launches_in(read_log([folder]).events)
    if alive and not launches:
        return JobStatus(state="joining", detail="", live=False, time=time.time(), task="", world_size=0, generation=0)
    if not launches:
        raise client.NoAnswerError(f"{folder / 'events.jsonl'} has no events")
    return from_launch(launches[-1], args.ranks, why_no_answer if alive else None)


def _query_until_answered(args: argparse.Namespace) -> JobStatus:
    """Without a log, only time shows whether the job has ended or its controller is being replaced."""
    deadline = time.monotonic() + args.timeout
    while True:
        try:
            return _query(args)
        except client.NoAnswerError:
            if time.monotonic() > deadline:
                raise
        time.sleep(args.interval)


@contextlib.contextmanager
def _display(args: argparse.Namespace) -> Iterator[Callable[[JobStatus], None]]:
    console = Console()

    def text_of(status: JobStatus) -> Text:
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines_of(status, time.time()))

    def write(status: JobStatus) -> None:
        with console.capture() as captured:
            console.print(text_of(status), soft_wrap=True, overflow="ignore")
        print(captured.get(), end="\n" if args.watch else "", flush=True)

    if args.json:
        yield lambda status: print(json.dumps(status, default=vars), flush=True)
    elif args.watch and console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda status: live.update(text_of(status), refresh=True)
    else:
        yield write
