"""`rankguard run`: checks the options, takes the checkpoint folder's lock, and starts the launcher."""

import contextlib
import os
import resource
import shlex
from pathlib import Path

from rankguard.errors import CheckpointError, UsageError
from rankguard.launcher import parent_process
from rankguard.launcher.config import help_page
from rankguard.launcher.config.options import Options, ScriptScan
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line
from rankguard.launcher.logs.job_log import JobLog
from rankguard.proto.security.token import load_token
from rankguard.state.disk.folder import enclosing_checkpoint
from rankguard.state.disk.lock import FolderLock

_DESCRIPTORS_PER_RANK = 32


def launch(line: command_line.CommandLine, scan: ScriptScan | None = None) -> int:
    """`scan` is given for a task whose source need not be read. Returns the job's exit code."""
    if line.wants_help:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, help_page.help_text().encode())
        return 0
    _fill_closed_streams()
    options = resolve(line, os.environ, scan)
    token = load_token()
    _raise_descriptor_limit(options)
    if options.protection.resume_from and (checkpoint := enclosing_checkpoint(options.output.log_dir)):
        raise UsageError(f"the log folder lies in the checkpoint {checkpoint}; give another --log_dir")
    folder = options.protection.named_folder
    lock = _lock(folder, shared=options.rendezvous.multi_host) if folder else None
    job_log = JobLog(options.output, options.rendezvous.run_id, options.rendezvous.multi_host)
    if not options.join:
        parent_process.detach(job_log)

    def run_agent(parent_pipe: int) -> int:
        from rankguard.launcher.agent.main import run_job  # gRPC must not be loaded before a fork, and is slow to load

        return run_job(options, token, job_log, parent_pipe, lock)

    return parent_process.run_and_wait(run_agent, options.shutdown.signals, job_log)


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
            its_folder = checkpoint.resolve().parent if checkpoint.is_symlink() else checkpoint.parent
            raise CheckpointError(
                f"{folder} {relation}, and this flag takes a job's folder of them. To start from that checkpoint, give "
                f"--resume_from={shlex.quote(str(checkpoint))} --checkpoint_dir={shlex.quote(str(its_folder))}"
            )
        lock.acquire()
    except OSError as error:
        raise UsageError(f"--checkpoint_dir: cannot write {error.filename or folder}: {error.strerror}") from None
    except CheckpointError as error:
        raise UsageError(f"--checkpoint_dir: {error}") from None
    return lock


def _raise_descriptor_limit(options: Options) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + _DESCRIPTORS_PER_RANK * len(options.layout.ranks)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
