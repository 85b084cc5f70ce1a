"""--health_check: the user's own test of a host."""

import asyncio
import os

from rankguard.faults.classify import signal_name
from rankguard.launcher.controller.stream import Parting
from rankguard.launcher.logs.job_log import Journal
from rankguard.launcher.system.processes import Family, spawn
from rankguard.proto.security.token import TOKEN_VARIABLE

_SHOWN_BYTES, _LOGGED_BYTES = 300, 1 << 16


async def check_health(command: str, limit: float, family: Family, journal: Journal) -> None:
    """Raises Parting. A negative limit is none."""
    environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    output, nothing = os.memfd_create("rankguard-health"), os.open(os.devnull, os.O_RDONLY)
    try:
        child = family.adopt(spawn(["/bin/sh", "-c", command], environment, {0: nothing, 1: output, 2: output}))
        await asyncio.wait([child.exit], timeout=limit if limit >= 0 else None)
        said = os.pread(output, _LOGGED_BYTES, max(os.fstat(output).st_size - _LOGGED_BYTES, 0))
    finally:
        os.close(output)
        os.close(nothing)
    journal.scheduler_log.write(said)
    if not child.exit.done():
        how = f"did not end in {limit:g} s (--cluster_time_out)"
    elif code := child.exit.result():
        how = f"exited with code {code}" if code > 0 else f"was killed by {signal_name(-code)}"
    else:
        return
    last_words = said.strip().rpartition(b"\n")[2][-_SHOWN_BYTES:].decode(errors="replace")
    raise Parting(1, f"this host failed its --health_check, which {how}" + f": {last_words}" * bool(last_words))
