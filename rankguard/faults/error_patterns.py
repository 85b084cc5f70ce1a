"""Known error texts. The first row that matches wins, so specific rows stand above general ones."""

import re
from dataclasses import dataclass
from functools import cached_property

from rankguard.faults.kinds import FaultKind


@dataclass(frozen=True)
class ErrorPattern:
    """Any one fragment must match. It matches whole words, with their case, and `...` in it stands for any text."""

    kind: FaultKind
    fragments: tuple[str, ...]
    hint: str = ""
    sticky: bool = False  # the process cannot go on
    final: bool = False  # trying again cannot help
    secondary: bool = False  # the usual consequence of a fault somewhere else
    timed_out: bool = False  # a wait for a peer ran out
    mistake_at_start: bool = False  # before the first step it is the user's, and final
    generic: bool = False  # counts only if nothing else in the exception chain matches
    unless: tuple[str, ...] = ()  # fragments that rule it out

    def matches(self, text: str) -> bool:
        return bool(self._regex.search(text)) and not self.rules_out(text)

    def rules_out(self, text: str) -> bool:
        return bool(self.unless and _compile(self.unless).search(without_frames(text)))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return _compile(self.fragments)


def _compile(fragments: tuple[str, ...]) -> re.Pattern[str]:
    choices = (".{0,200}?".join(map(re.escape, text.split("..."))) for text in fragments)
    return re.compile(rf"(?<!\w)(?:{'|'.join(choices)})(?!\w)")


def without_frames(text: str) -> str:
    """Frames are indented. They quote paths and source lines, which must not be matched."""
    return "\n".join(line for line in text.splitlines() if not line.startswith(" "))


UNKNOWN = ErrorPattern(FaultKind.USER, ())

# fmt: off
DIFFERENT_COLLECTIVES = "the ranks ran different collectives"

# An error about a collective's arguments has one of these types, or names what is wrong with them.
_MISTAKES = (
    "ValueError", "TypeError", "AssertionError", "AttributeError", "KeyError", "IndexError", "NameError",
    "ImportError", "ModuleNotFoundError", "NotImplementedError", "ZeroDivisionError", "PicklingError",
    "KeyboardInterrupt", "Expected", "Incorrect", "requires", "Check failed", "enforce fail",
    "tensor", "tensors", "Tensor", "Tensors", "shape", "shapes", "outputShape", "sizes", "dim", "dimension",
    "dtype", "scalar type", "data type", "contiguous", "sparse", "ReduceOp", "root rank", "params",
    "No backend type associated", "is bound to device", "no GPUs found", "at least one CUDA device", "built in",
    "not support", "not supported", "only supported", "unsupported", "Unsupported", "not implemented",
)
# It is known by the library that it names. error_places.py also gives it to an error from inside a collective.
UNKNOWN_LINK_ERROR = ErrorPattern(FaultKind.COMMUNICATION,
    (*(f"RuntimeError: ...{name}" for name in ("NCCL", "RCCL", "nccl2", "Gloo", "gloo", "c10d", "TCPStore")),
     "when running the callback: RuntimeError"),  # of a future, as in DDP's communication hooks
    "communication failed with an error that rankguard does not know; check the network, then the call's arguments",
    secondary=True, generic=True, unless=_MISTAKES)
AFTER_LOST_LINK = ErrorPattern(FaultKind.COMMUNICATION, (), "the link to a peer broke before this", secondary=True)

PATTERNS = (
    # Devices. These outrank the communication errors that they cause.
    ErrorPattern(FaultKind.DEVICE, ("uncorrectable ECC error encountered", "CUDA_ERROR_ECC_UNCORRECTABLE"),
        "the GPU's memory failed; check the kernel log for Xid errors", sticky=True),
    ErrorPattern(FaultKind.USER, ("device-side assert triggered",),
        "usually an index or label out of range; CUDA_LAUNCH_BLOCKING=1 shows the line", sticky=True),
    ErrorPattern(FaultKind.DEVICE,
        ("an illegal memory access was encountered", "unspecified launch failure",
         "misaligned address", "an illegal instruction was encountered"),
        "again at the same step means a bug; again on the same device means hardware", sticky=True),
    ErrorPattern(FaultKind.DEVICE, ("uncorrectable NVLink error detected",), "check the host's NVLink", sticky=True),
    ErrorPattern(FaultKind.DEVICE, ("Invalid access of peer GPU memory over nvlink or a hardware error",),
        "a link failed, or a peer died during a collective", sticky=True, secondary=True),
    ErrorPattern(FaultKind.DEVICE,
        ("no CUDA-capable device is detected", "No CUDA GPUs are available", "busy or unavailable"),
        "the device is missing, or another process holds it", sticky=True, mistake_at_start=True),
    ErrorPattern(FaultKind.USER, ("aclrtSetDevice failed, ret[107001]",),
        "there is no device with that id", final=True),
    ErrorPattern(FaultKind.DEVICE, ("aclrtSetDevice failed, ret[507033]",), "the device cannot be opened", sticky=True),
    ErrorPattern(FaultKind.DEVICE, ("UCEError", "error_code=507053", "error_code=507054"),
        "the device's memory failed"),

    # Memory.
    ErrorPattern(FaultKind.MEMORY,
        ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED",
         "OutOfMemoryError", "RESOURCE_EXHAUSTED...Out of memory"),
        "the device is out of memory; try a smaller batch"),
    ErrorPattern(FaultKind.MEMORY,
        ("is killed by signal: Bus error", "insufficient shared memory (shm)",
         "unable to allocate shared memory(shm)"),
        "shared memory is full; enlarge /dev/shm or use fewer loader workers"),
    ErrorPattern(FaultKind.MEMORY, ("DefaultCPUAllocator: can't allocate memory", "MemoryError"),
        "the host is out of memory"),
    ErrorPattern(FaultKind.MEMORY,
        ("DataLoader worker (pid...) is killed by signal: Killed",
         "DataLoader worker (pid(s)...) exited unexpectedly"),
        "a loader worker died, most often for lack of host memory"),

    # Results.
    ErrorPattern(FaultKind.RESULT,
        ("ResultError", "TREError", "FloatingPointError", "returned nan values in its",
         "is non-finite, so it cannot be clipped")),

    # Mistakes in the job.
    ErrorPattern(FaultKind.USER,
        ("ncclInvalidUsage", "ncclInvalidArgument", "invalid usage (run with", "invalid argument (run with"),
        "NCCL_DEBUG=WARN gives the reason", final=True),
    ErrorPattern(FaultKind.USER,
        ("op.preamble.length <= op.nbytes", "Received data size doesn't match expected size",
         "Detected mismatch between collectives on ranks"),
        DIFFERENT_COLLECTIVES),
    ErrorPattern(FaultKind.USER, ("Expected to have finished reduction in the prior iteration",),
        "some parameters got no gradient; DDP needs find_unused_parameters=True for that",
        final=True),  # a new wrapper would hide it, and the replicas have drifted apart already
    ErrorPattern(FaultKind.USER, ("The server socket has failed to listen on any local network address", "EADDRINUSE"),
        "the port is taken"),
    ErrorPattern(FaultKind.USER, ("trying to initialize the default process group twice",),
        "the group is up already, as it is after a resilient function", final=True),
    ErrorPattern(FaultKind.USER, ("No space left on device",), "a disk is full"),
    ErrorPattern(FaultKind.USER, ("PytorchStreamWriter failed writing file", "unexpected pos"),
        "a file could not be written; the disk may be full"),
    ErrorPattern(FaultKind.USER, ("failed finding central directory",),
        "the file is damaged or was not written to its end"),

    # Communication.
    ErrorPattern(FaultKind.HANG, ("watchdog got stuck for",), "a CUDA or NCCL call is blocked", sticky=True),
    ErrorPattern(FaultKind.COMMUNICATION, ("HCCEError", "ncclSystemError", "unhandled system error"),
        "a collective failed; check the network of this rank's host"),
    ErrorPattern(FaultKind.COMMUNICATION,
        ("Watchdog caught collective operation timeout", "NCCL operation timed out", "NCCL ...: timeout",
         "Timed out waiting ...ms for recv operation to complete",
         "Timed out waiting ...ms for send operation to complete",
         "Timed out after ...ms: Rank ... waiting for"),
        "this rank waited too long for another, which is slow or stuck", timed_out=True),
    ErrorPattern(FaultKind.COMMUNICATION,
        ("Gloo connectFullMesh failed", "Connect timeout",
         "Gloo context initialization failed"),
        "a group could not be formed: a peer died, or GLOO_SOCKET_IFNAME names the wrong interface"),
    ErrorPattern(FaultKind.COMMUNICATION,
        ("ncclRemoteError", "remote process exiting prematurely", "remote process exited or there was a network error",
         "NCCL communicator was aborted", "NCCL operation failed", "Connection closed by peer",
         "Read error...Connection reset by peer", "Application timeout caused pair closure",
         "gloo/transport/tcp/pair.cc...Socket closed", "ForceStopError", "SuspectRemoteError",
         "ARF FINISH", "PeerConnectionError"),
        "the link to a peer broke", secondary=True),
    ErrorPattern(FaultKind.COMMUNICATION,
        ("The client socket has timed out after", "seconds waiting for clients",
         "wait timeout after", "Socket Timeout"),
        "the store's host is gone, or a rank never arrived", secondary=True, timed_out=True),
    ErrorPattern(FaultKind.COMMUNICATION, ("Failed to recv, got 0 bytes",), "the store's host is gone", secondary=True),
    ErrorPattern(FaultKind.COMMUNICATION,
        ("heartbeat timeout", "stopped sending heartbeats", "Barrier timed out",
         "Shutdown barrier has failed", "Failed to send RPC to coordination service",
         "Terminating process because the JAX distributed service detected fatal errors",
         "Gloo ... failed"),
        "another process of the job is gone", secondary=True),

    # Exceptions that wrap others.
    ErrorPattern(FaultKind.USER, ("Caught ... in DataLoader worker",), "the error is in the dataset or its transforms",
        generic=True),
    ErrorPattern(FaultKind.COMMUNICATION,
        ("DistBackendError", "DistNetworkError", "DistStoreError", "gloo/transport/tcp", "NCCL Last Error",
         "ncclUnhandledCudaError", "Process group watchdog thread terminated with exception"),
        generic=True),
    ErrorPattern(FaultKind.DEVICE, ("AcceleratorError",), sticky=True, generic=True),
    UNKNOWN_LINK_ERROR,
)
# fmt: on
