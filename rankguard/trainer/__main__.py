"""What `rankguard train` starts: once to check the job, and then as each worker.

    start FILE OPTIONS FD               checks a new job, and answers on that descriptor
    resume FILE OPTIONS FD              does so for a job that goes on from --checkpoint_dir or --resume_from
    work FILE OPTIONS BACKEND COLUMNS   trains

OPTIONS is JSON.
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
        backend, columns = rest
        entry.run(Path(file), Request(**json.loads(options)), int(columns), backend)
    else:
        (descriptor,) = rest
        _check(Path(file), options, int(descriptor), resumes=action == "resume")


def _check(file: Path, options: str, descriptor: int, resumes: bool) -> None:
    try:
        inputs = entry.check(file, Request(**json.loads(options)), resumes)
        answer = {"backend": inputs.backend_name, "framework": inputs.backend.framework}
    except UsageError as error:
        answer = {"error": str(error)}
    with os.fdopen(descriptor, "w") as channel:
        json.dump(answer, channel)
    sys.stdout.flush()
    os._exit(0)  # a framework takes up to a second to shut down


if __name__ == "__main__":
    main(*sys.argv[1:])
