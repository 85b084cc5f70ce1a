"""The controller's process: `python -m rankguard.supervisor HOST:PORT [SIGNALS TO IGNORE]`.

It prints its port, and lives until its standard input closes, so it never outlives its launcher.
"""

import asyncio
import signal
import sys

from rankguard.proto.token import load_token
from rankguard.supervisor.server import Controller


async def serve(endpoint: str) -> None:
    controller = Controller(load_token())
    print(await controller.listen(endpoint), flush=True)
    deciding = asyncio.create_task(controller.run())
    asyncio.get_running_loop().add_reader(sys.stdin, deciding.cancel)
    await asyncio.wait([deciding])
    if not deciding.cancelled():
        deciding.result()


if __name__ == "__main__":
    for number in map(int, sys.argv[2:]):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process, and the job's end needs this one
    asyncio.run(serve(sys.argv[1]))
