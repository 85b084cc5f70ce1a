"""The controller's process, as an agent starts it. Its arguments: HOST:PORT CERT KEY [SIGNALS TO IGNORE].

Its keys are in its environment, so that it need not derive them again. It prints its port. If it cannot serve metrics,
the reason follows on the same line. It ends with the job, or when its standard input closes, so it never outlives its
launcher.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.proto.addresses import METRICS_ADDR, METRICS_PORT
from rankguard.proto.security.keys import KEYS_VARIABLE, Keys
from rankguard.proto.security.tls import Tls
from rankguard.proto.security.token import load_token
from rankguard.supervisor.service.server import Controller


async def serve(endpoint: str, tls: Tls) -> None:
    keys = Keys.from_json(os.environ[KEYS_VARIABLE])
    controller = Controller(tls.accepted_keys(keys, load_token()))
    try:
        port = await controller.listen(endpoint, tls.server_credentials(keys))
    except RuntimeError:  # another host's agent was quicker
        return
    try:
        if metrics_port := os.environ.get(METRICS_PORT):
            controller.serve_metrics(os.environ[METRICS_ADDR], int(metrics_port))
        print(port, flush=True)
    except UsageError as problem:
        print(port, problem, flush=True)
    deciding = asyncio.create_task(controller.run())
    asyncio.get_running_loop().add_reader(sys.stdin, deciding.cancel)
    await asyncio.wait([deciding])
    asyncio.get_running_loop().remove_reader(sys.stdin)
    if not deciding.cancelled():
        deciding.result()
    await controller.close()


if __name__ == "__main__":
    address, certificate, key, *ignored = sys.argv[1:]
    for number in map(int, ignored):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process, and the job's end needs this one
    asyncio.run(serve(address, Tls(Path(certificate), Path(key)) if key else Tls()))
