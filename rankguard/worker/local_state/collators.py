"""The random generator of transformers' masking collator, which is made only with the first batch of each process."""

import contextlib
import os
import sys

from rankguard.worker.local_state.reach import held_by

_OWNER = "_generator_pid"  # private; the process that the generator was seeded for


def create_late_generators(root: object) -> None:
    """Has each such collator under `root` make its generator now, so that a search finds it."""
    module = sys.modules.get("transformers.data.data_collator")
    if not (kind := getattr(module, "DataCollatorForLanguageModeling", None)):
        return
    for held in held_by(root):
        fields = vars(held) if issubclass(type(held), kind) else {}
        if fields.get("seed") is not None and fields.get(_OWNER, os.getpid()) != os.getpid():
            with contextlib.suppress(ValueError):  # it refuses a child process that is no loader's worker
                held.create_rng()  # type: ignore[attr-defined]
