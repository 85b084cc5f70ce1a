"""Classifies an error whose text is not known by where it was raised. Texts change with each version of torch."""

import re
from collections.abc import Sequence
from traceback import FrameSummary

from rankguard.common import torch_versions
from rankguard.faults.error_patterns import UNKNOWN_LINK_ERROR, ErrorPattern
from rankguard.faults.kinds import FaultKind

_COLLECTIVES = re.compile(r"/torch/distributed/(distributed_c10d|_functional_collectives\w*|rendezvous)\.py$")
# Native calls that communicate have no frame, so they show only in their caller's line.
_COMMUNICATING_CALL = re.compile(
    r"\.wait\(|\bwait_tensor\b|fut\w*\.value\(|\b_?c10d_functional\.|\bTCPStore\("
    r"|store\.(get|set|add|check|compare_set|delete_key|append|multi_\w+)\("
    r"|(group|pg|backend)\.(all_?(reduce|gather|to_?all)\w*|reduce_scatter\w*|broadcast|barrier|send|recv)\("
    r"|\._(broadcast_coalesced|verify_params_across_processes|rebuild_buckets)\("
)
_ABOUT_A_LINK = re.compile(
    r"RuntimeError: .*\b(?i:connection|socket|network|transport|link|remote|unreachable|lost|aborted|timed out)\b"
)
_ADAPTER = re.compile(r"/rankguard/worker/frameworks/torch/(state/)?\w+\.py$")
_LOOK_UPS = ("__getattr__", "__getitem__")
_MISSING_NAME = re.compile(r"(Attribute|Import|ModuleNotFound)Error\b")
_CHANGED_CALL = re.compile(r"(Attribute|Type|Key|Value)Error\b")


def by_place(text: str, frames: Sequence[FrameSummary]) -> ErrorPattern | None:
    """`text` begins with the exception's type, and `frames` end with the innermost."""
    if not frames:
        return None
    if _shows_changed_torch(text, frames):
        return ErrorPattern(FaultKind.VERSION, (), torch_versions.missing_api(), final=True)
    if _is_in_communication(frames) and (_ABOUT_A_LINK.match(text) or not UNKNOWN_LINK_ERROR.rules_out(text)):
        return UNKNOWN_LINK_ERROR
    return None


def _is_in_communication(frames: Sequence[FrameSummary]) -> bool:
    innermost = frames[-1]
    line = innermost.line or ""
    if line.startswith("raise "):  # in torch's own Python, that is a check of the arguments
        return not _COLLECTIVES.search(innermost.filename) and _is_under_collective(frames)
    return bool(_COMMUNICATING_CALL.search(line)) or _is_under_collective(frames)


def _is_under_collective(frames: Sequence[FrameSummary]) -> bool:
    of_torch = (frame for frame in frames if "/torch/" in frame.filename)
    return any(_COLLECTIVES.search(own.filename) or _COMMUNICATING_CALL.search(own.line or "") for own in of_torch)


def _shows_changed_torch(text: str, frames: Sequence[FrameSummary]) -> bool:
    """Whether our own use of torch has failed, with none of the script's code below it."""
    caller = next((frame for frame in reversed(frames) if frame.name not in _LOOK_UPS), frames[-1])
    if not _ADAPTER.search(caller.filename) or "No module named 'torch'" in text:
        return False
    if _MISSING_NAME.match(text) and (caller.filename.endswith("/private.py") or "torch" in text):
        return True
    return bool(_CHANGED_CALL.match(text) and torch_versions.warning(torch_versions.installed()))
