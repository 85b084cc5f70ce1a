"""The entry point of `rankguard`: picks the subcommand, and turns errors into messages and exit codes."""

import signal
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version

from rankguard.cli import controller, credentials, operate, run, train
from rankguard.cli.drill import drill_command
from rankguard.cli.parser import Parser
from rankguard.errors import UsageError
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.logs.job_log import printable
from rankguard.proto.constants import SIGNALLED


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (UsageError, train.ConfigCheckError) as error:
        print(f"rankguard: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except SyntaxError as error:
        where = "".join(traceback.format_exception_only(error))
        print(f"rankguard: error: the script does not compile\n{where}", end="", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT


def _dispatch(words: list[str]) -> int:
    match words:
        case ["run", *rest]:
            return run.launch(command_line.parse(rest))
        case ["train", *rest]:
            return run.launch(*train.prepare(rest))
        case ["drill", *rest]:
            return drill_command.run(rest)
        case ["status", *rest]:
            from rankguard.cli.status import status_command  # a launch should not wait for rich to load

            return status_command.run(rest)
        case ["report", *rest]:
            from rankguard.cli.report import report_command  # nor for jinja2

            return report_command.run(rest)
        case ["export", *rest]:
            from rankguard.cli.export import export_command

            return export_command.run(rest)
    args = _parser().parse_args(words)
    if args.command == "credentials":
        return credentials.run()
    if args.command == "controller":
        return controller.run(args)
    return operate.run(args)


def _parser() -> Parser:
    """The first six subcommands parse their own arguments, and are here for --help."""
    parser = Parser(prog="rankguard", description="A fault-tolerant supervisor for distributed training.")
    parser.add_argument("--version", action="version", version=f"rankguard {version('rankguard')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run a task on several ranks, and recover from their faults")
    commands.add_parser("train", help="train the model that a config file describes, in the same way")
    commands.add_parser("drill", help="show that a job of yours ends in the same bits through many faults")
    commands.add_parser("status", help="show what a job is doing, or how it ended")
    commands.add_parser("report", help="write a page on a job's faults and what they cost")
    commands.add_parser("export", help="write a checkpoint's model in a format that other libraries load")
    controller.add_command(commands.add_parser)
    commands.add_parser("credentials", help=credentials.HELP, description=credentials.HELP)
    operate.add_commands(commands.add_parser)
    return parser
