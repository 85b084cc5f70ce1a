"""The `rankguard` command."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from rankguard.errors import UsageError
from rankguard.launcher import options
from rankguard.launcher.script import names_the_api
from rankguard.proto.token import load_token


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="rankguard", description="A fault-tolerant supervisor for distributed training.")
    parser.add_argument("--version", action="version", version=f"rankguard {version('rankguard')}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run a script on several ranks, and mend their faults",
        usage="rankguard run [options] SCRIPT [its arguments]",
        epilog="RANKGUARD_MODES or MS_ENABLE_TFT names the fault modes, as in '{ARF:1,UCE:1}'. Unset, all are on.",
    )
    options.add_arguments(run)
    try:
        args, unknown = parser.parse_known_args(argv)
        if unknown:
            run.error(f"unknown option {unknown[0]}")
        return _run(options.resolve(args))
    except UsageError as error:
        print(f"rankguard: error: {error}", file=sys.stderr)
        return 2


def _run(chosen: options.Options) -> int:
    try:
        uses_api = names_the_api(chosen.script)
    except SyntaxError as error:
        where = "".join(traceback.format_exception_only(error))
        print(f"rankguard: error: the script does not compile\n{where}", end="", file=sys.stderr)
        return 1
    from rankguard.launcher.agent import run_job  # gRPC is slow to load, and --help has no use for it

    return run_job(chosen, uses_api, load_token())
