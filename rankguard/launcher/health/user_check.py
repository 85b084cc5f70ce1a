"""--health_check: the user's own test of a host."""

import asyncio
import os

from rankguard.common.syscalls import memfd_create, spawn
from rankguard.faults.classify import signal_name
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system.processes import ProcessTree
from rankguard.proto.security.token import TOKEN_VARIABLE

_SHOWN_BYTES = 300
_LOGGED_BYTES = 1 << 16


async def check_health(command: str, limit: float, process_tree: ProcessTree, job_log: JobLog) -> None:
    """Raises HostLeaving. A negative limit is none."""
    environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    output = memfd_create("rankguard-health")
    devnull = os.open(os.devnull, os.O_RDONLY)
    try:
        child = process_tree.adopt(spawn(["/bin/sh", "-c", command], environment, {0: devnull, 1: output, 2: output}))
        await asyncio.wait([child.exit], timeout=limit if limit >= 0 else None)
        printed = os.pread(output, _LOGGED_BYTES, max(os.fstat(output).st_size - _LOGGED_BYTES, 0))
    finally:
        os.close(output)
        os.close(devnull)
    job_log.scheduler_log.write(printed)
    if not child.exit.done():
        how = f"did not end in {limit:g} s (--cluster_time_out)"
    elif code := child.exit.result():
        how = f"exited with code {code}" if code > 0 else f"was killed by {signal_name(-code)}"
    else:
        return
    reason = f"this host failed its --health_check, which {how}"
    if last_line := printed.strip().rpartition(b"\n")[2][-_SHOWN_BYTES:].decode(errors="replace"):
        reason += f": {last_line}"
    raise HostLeaving(1, reason)
