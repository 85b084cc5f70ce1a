"""A job's last lines."""

import os
from pathlib import Path

from rankguard.launcher.logs.console import STDERR
from rankguard.launcher.logs.error_file import write_record
from rankguard.launcher.logs.job_log import JobLog
from rankguard.proto import control_pb2 as pb


def give_verdict(job_log: JobLog, ended: pb.Order, end: pb.End, saved: str) -> None:
    """`ended` has the job_ended notice, and `saved` says how to resume."""
    job_log.show_workers = False
    if end.verdict:
        job_log.console.streams[STDERR].shorten_backlog()
    if end.HasField("cause") and (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        try:
            write_record(Path(path), end.cause, end.cause_exit_code or end.exit_code)
        except OSError as error:
            job_log.warn(f"cannot write TORCHELASTIC_ERROR_FILE={path}: {error.strerror}")
    job_log.record(ended.notice, ended.generation)
    lines = list(end.verdict)
    if saved:
        lines.append(f"  saved:   {saved}")
    for line in lines:
        job_log.say(line, logged=job_log.is_log_writer)
