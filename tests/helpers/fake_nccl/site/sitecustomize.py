"""Puts the test backend into each process that loads rankguard's code for NCCL."""

import importlib

from rankguard.common.after_import import AfterImport

AfterImport().add(
    "rankguard.worker.frameworks.torch.group", lambda _: importlib.import_module("fake_nccl.installation").install()
)
