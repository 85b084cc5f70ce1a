"""What `rankguard train` starts: once to check the job, and then as each worker.

`start FILE OPTIONS FD` checks a new job, and `resume` in its place one that goes on from --checkpoint_dir or
--resume_from; both answer on that descriptor. `work FILE OPTIONS BACKEND COLUMNS` trains. OPTIONS is JSON.
"""

import json
import os
import sys
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.trainer import entry
from rankguard.trainer.config.plan import Request


def main(action: str, file: str, options: str, *rest: str) -> None:
    if action == "work":
        entry.run(Path(file), Request(**json.loads(options)), int(rest[1]), backend=rest[0])
        return
    try:
        inputs = entry.check(Path(file), Request(**json.loads(options)), resumes=action == "resume")
        answer = {"backend": inputs.backend_name, "framework": inputs.backend.framework}
    except UsageError as error:
        answer = {"error": str(error)}
    with open(int(rest[0]), "w") as channel:  # noqa: PTH123
        json.dump(answer, channel)
    sys.stdout.flush()
    os._exit(0)  # a framework takes up to a second to shut down


if __name__ == "__main__":
    main(*sys.argv[1:])
