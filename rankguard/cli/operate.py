"""The operator's commands: `rankguard pause`, `resume`, `save` and `stop`."""

import argparse
import sys
from collections.abc import Callable

from rankguard.cli.client import CallTimeoutError, NoAnswerError, add_job_arguments, call
from rankguard.launcher.logs.job_log import printable
from rankguard.proto import control_pb2 as pb

_COMMANDS = {
    "pause": "hold a job at the end of its current step",
    "resume": "let a paused job go on",
    "save": "write a checkpoint of a job's current step",
    "stop": "save a job's current step, and end it with exit code 75",
}


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    for verb, text in _COMMANDS.items():
        parser = add_parser(verb, help=text, description=f"{text.capitalize()}. Returns once that is done.")
        add_job_arguments(parser, timeout="1h")


def run(args: argparse.Namespace) -> int:
    try:
        answer = call(args, "Operate", pb.Command(verb=args.command), args.timeout)
    except CallTimeoutError:
        answer = pb.Answer(text=f"not done after {args.timeout:g} s; the request still stands")
    except NoAnswerError as problem:
        answer = pb.Answer(text=printable(str(problem)))
    if not answer.ok:
        print(f"rankguard: error: {printable(answer.text)}", file=sys.stderr)
        return 1
    print(printable(answer.text))
    return 0
