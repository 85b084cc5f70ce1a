"""The `rankguard` command."""

import contextlib
import os
import resource
import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from rankguard.cli import controller as controller_command
from rankguard.cli import credentials, operate, train
from rankguard.cli.drill import command as drill
from rankguard.cli.parser import Parser
from rankguard.errors import CheckpointError, UsageError
from rankguard.launcher import parent_process
from rankguard.launcher.config import help_page
from rankguard.launcher.config.options import Options, ScriptScan
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.logs.job_log import JobLog, printable
from rankguard.proto.security.token import load_token
from rankguard.state.disk.folder import enclosing_checkpoint
from rankguard.state.disk.lock import FolderLock

_DESCRIPTORS_PER_RANK = 32


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="rankguard", description="A fault-tolerant supervisor for distributed training.")
    parser.add_argument("--version", action="version", version=f"rankguard {version('rankguard')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run a task on several ranks, and mend their faults")
    commands.add_parser("train", help="train the model that a config file describes, in the same way")
    commands.add_parser("drill", help="show that a job of yours ends in the same bits through many faults")
    commands.add_parser("status", help="show what a job is doing, or how it ended")
    commands.add_parser("report", help="write a page on a job's faults and what they cost")
    controller_command.add_command(commands.add_parser)
    commands.add_parser("credentials", help=credentials.HELP, description=credentials.HELP)
    operate.add_commands(commands.add_parser)
    try:
        if words[:1] == ["run"]:
            return _run(command_line.parse(words[1:]))
        if words[:1] == ["train"]:
            return _run(*train.prepare(words[1:]))
        if words[:1] == ["drill"]:
            return drill.run(words[1:])
        if words[:1] in (["status"], ["report"]):  # a launch should not wait for their libraries to load
            return int(import_module(f"rankguard.cli.{words[0]}.command").run(words[1:]))
        args = parser.parse_args(words)
        if args.command == "credentials":
            return credentials.run()
        return controller_command.run(args) if args.command == "controller" else operate.run(args)
    except (UsageError, train.CheckFailed) as error:
        print(f"rankguard: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except SyntaxError as error:
        where = "".join(traceback.format_exception_only(error))
        print(f"rankguard: error: the script does not compile\n{where}", end="", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(line: command_line.CommandLine, scan: ScriptScan | None = None) -> int:
    if line.wants_help:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, help_page.help_text().encode())
        return 0
    _fill_closed_streams()
    options = resolve(line, os.environ, scan)
    token = load_token()
    _allow_descriptors(options)
    folder = options.protection.named_folder
    lock = _lock(folder, shared=options.rendezvous.spread) if folder else None
    job_log = JobLog(options.output, options.rendezvous.run_id, options.rendezvous.spread)
    if not options.join:
        parent_process.detach(job_log)

    def run_agent(parent_pipe: int) -> int:
        from rankguard.launcher.agent.main import run_job  # gRPC must not be loaded before a fork, and is slow to load

        return run_job(options, token, job_log, parent_pipe, lock)

    return parent_process.run_and_wait(run_agent, options.signals, job_log)


def _fill_closed_streams() -> None:
    """After `>&-`, the next file to be opened would become the console."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _lock(folder: Path, shared: bool) -> FolderLock:
    lock = FolderLock(folder, shared)
    try:
        if checkpoint := enclosing_checkpoint(folder):
            relation = "is one checkpoint" if checkpoint in (folder, folder.resolve()) else "lies in a checkpoint"
            raise CheckpointError(
                f"{folder} {relation}, and this flag takes a job's folder of them. To start from that checkpoint, give "
                f"--resume_from={shlex.quote(str(checkpoint))} --checkpoint_dir={shlex.quote(str(checkpoint.parent))}"
            )
        lock.acquire()
    except OSError as error:
        raise UsageError(f"--checkpoint_dir: cannot write {error.filename or folder}: {error.strerror}") from None
    except CheckpointError as error:
        raise UsageError(f"--checkpoint_dir: {error}") from None
    return lock


def _allow_descriptors(options: Options) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + _DESCRIPTORS_PER_RANK * len(options.layout.ranks)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
