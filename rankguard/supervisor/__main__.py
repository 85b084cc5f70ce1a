"""The controller's process, as an agent starts it. Its arguments: HOST:PORT CERT KEY [SIGNALS TO IGNORE].

It prints its port. It ends with the job, or when its standard input closes, so it never outlives its launcher.
"""

import asyncio
import signal
import sys
from pathlib import Path

from rankguard.proto.tls import Tls
from rankguard.proto.token import load_token
from rankguard.supervisor.server import Controller


async def serve(endpoint: str, tls: Tls) -> None:
    controller = Controller(load_token())
    try:
        print(await controller.listen(endpoint, tls), flush=True)
    except RuntimeError:  # another host's agent was quicker
        return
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
