import queue
import signal

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from rankguard import ResultError, UsageError
from rankguard.faults.classify import damages_process, from_exception
from rankguard.faults.exits import from_exit


def raised(error, cause=None):
    try:
        raise error from cause
    except BaseException as caught:
        fault = from_exception(caught)
        assert damages_process(caught) == (fault.sticky or fault.kind == "device")
        return fault


@pytest.mark.parametrize(
    ("text", "kind", "sticky"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "device", True),
        ("CUDA error: misaligned address\nCompile with DSA to enable device-side assertions.", "device", True),
        ("CUDA error: device-side assert triggered", "user", True),
        ("UCEError error_code=507053", "device", False),
        ("aclrtSetDevice failed, ret[507033]", "device", True),
        ("aclrtSetDevice failed, ret[107001]", "user", False),
        ("ncclUnhandledCudaError: ncclSystemError: unspecified launch failure", "device", True),
        ("CUDA out of memory. Tried to allocate 2 GiB", "memory", False),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate", "memory", False),
        ("DataLoader worker (pid 12) is killed by signal: Killed. ", "memory", False),
        ("DataLoader worker (pid(s) 12, 13) exited unexpectedly", "memory", False),
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1", "communication", False),
        ("Read error [127.0.0.1]:1: Connection reset by peer", "communication", False),
        ("Timed out waiting 5000ms for recv operation to complete", "communication", False),
        ("Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)", "communication", False),
        ("INTERNAL: Gloo all-reduce failed: x", "communication", False),
        ("[enforce fail at gloo/transport/tcp/pair.cc:446] op.preamble.length <= op.nbytes. 8 vs 4", "user", False),
        ("NCCL communicator was aborted after a previous error", "communication", False),
        (
            "NCCL AllReduce failed: internal error\nNCCL Last Error: a tensor",
            "communication",
            False,
        ),
        ("The NCCL fabric has sprung a leak", "communication", False),
        ("[/pytorch/third_party/gloo/gloo/transport/quic/stream.cc:12] gone", "communication", False),
        ("Got the following error when running the callback: RuntimeError: gone", "communication", False),
        ("Got the following error when running the callback: NameError: name 'x' is not defined", "user", False),
        ("NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead.", "user", False),
        ("Distributed package doesn't have NCCL built in", "user", False),
        ("TREError: spike", "result", False),
        # Lookalikes.
        ("allreduce of OpType=ALLREDUCE has the wrong shape in REDUCEError", "user", False),
        ("error_code=5070531 in a banana, BLOOM and DECCA", "user", False),
        ("RESOURCE_EXHAUSTED: received message larger than max", "user", False),
    ],
)
def test_texts(text, kind, sticky):
    fault = raised(RuntimeError(text))
    assert (fault.kind, fault.sticky) == (kind, sticky)


@pytest.mark.parametrize(
    ("reason", "kind", "trait"),
    [
        ("remote process exited or there was a network error", "communication", "secondary"),
        ("timeout", "communication", "timed_out"),
        ("invalid usage (run with NCCL_DEBUG=WARN for details)", "user", "final"),
        ("invalid argument (run with NCCL_DEBUG=WARN for details)", "user", "final"),
    ],
)
def test_the_reasons_that_nccl2_gives(reason, kind, trait):
    fault = raised(RuntimeError(f"NCCL Async Error: {reason} \nNCCL Last Error: "))
    assert (fault.kind, getattr(fault, trait)) == (kind, True)


def test_with_a_broken_group_only_an_unknown_error_is_put_down_to_the_link():
    kinds = [from_exception(error, lambda: True).kind for error in (KeyError(1), MemoryError(), UsageError())]
    assert kinds == ["communication", "memory", "user"]


def test_types():
    class Spike(ResultError):
        pass

    errors = [MemoryError(), torch.OutOfMemoryError("x"), Spike(), torch.distributed.DistStoreError("x"), KeyError()]
    assert [raised(error).kind for error in errors] == ["memory", "memory", "result", "communication", "user"]


def test_the_innermost_exception_that_matches_wins():
    middle = OSError(28, "No space left on device")
    middle.__context__ = queue.Empty()
    fault = raised(RuntimeError("unexpected pos 64 vs 0"), middle)
    assert (fault.message, fault.hint) == ("OSError: [Errno 28] No space left on device", "a disk is full")


def test_a_wrapper_counts_only_if_nothing_more_specific_does():
    assert raised(RuntimeError("UCEError"), torch.distributed.DistBackendError("x")).kind == "device"
    assert raised(CheckpointException("save", {1: (MemoryError(), [])})).kind == "memory"


def test_quoted_source_lines_are_not_evidence():
    text = (
        "Caught KeyError in DataLoader worker process 0.\nOriginal Traceback (most recent call last):\n"
        '  File "data.py", line 3, in __getitem__\n    return table["UCEError"]\nKeyError: 7\n'
    )
    fault = raised(RuntimeError(text))
    assert fault.kind == "user"
    assert fault.message.endswith("KeyError: 7")


def test_odd_messages_stay_short_text():
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    assert "Unprintable" in raised(Unprintable()).message
    fault = raised(ValueError("\udc80\nline " * 10**6))
    assert len(fault.SerializeToString()) < 100_000
    assert "\n" not in fault.message


@pytest.mark.parametrize(
    ("code", "stderr", "kind", "message"),
    [
        (-signal.SIGKILL, ["an old warning: UCEError"], "exit", "was killed by SIGKILL"),
        (3, ["no such data set"], "exit", "exited with code 3, after printing: no such data set"),
        (
            -6,
            ["  what():  Connection closed by peer"],
            "communication",
            "was killed by SIGABRT: Connection closed by peer",
        ),
        (
            1,
            ['[rank1]:   File "t.py", line 1', "[rank1]:     MemoryError", "[rank1]: KeyError: 1"],
            "user",
            "KeyError: 1",
        ),
    ],
)
def test_exits(code, stderr, kind, message):
    fault = from_exit(code, stderr)
    assert (fault.kind, fault.message) == (kind, message)
