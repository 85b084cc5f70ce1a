"""What `rankguard train` starts: once to check the job, and then as each worker.

`check FILE OPTIONS FD` answers on that descriptor. `work FILE OPTIONS BACKEND COLUMNS` trains. OPTIONS is JSON.
"""

import json
import os
import sys
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.trainer import entry
from rankguard.trainer.plan import Request


def main(action: str, file: str, options: str, *rest: str) -> None:
    if action == "work":
        entry.run(Path(file), Request(**json.loads(options)), int(rest[1]), backend=rest[0])
        return
    try:
        order = entry.check(Path(file), Request(**json.loads(options)))
        answer = {"backend": order.backend_name, "framework": order.backend.framework}
    except UsageError as error:
        answer = {"error": str(error)}
    with open(int(rest[0]), "w") as channel:  # noqa: PTH123
        json.dump(answer, channel)
    sys.stdout.flush()
    os._exit(0)  # a framework takes up to a second to shut down


if __name__ == "__main__":
    main(*sys.argv[1:])
