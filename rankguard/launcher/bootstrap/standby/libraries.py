"""The library calls at which a standby waits, or which it may make, where the tracer alone would judge wrongly."""

import functools
import os
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankguard.common.after_import import AfterImport
from rankguard.common.redirection import Redirection
from rankguard.launcher.bootstrap.standby.process import StandbyProcess

Handler = Callable[..., object]  # as for a Redirection

# The tracer would hold these too, but after they have copied an environment that has no rank in it.
_START_A_PROCESS = {
    "os": ("fork", "forkpty", "system", "execv", "execve", "posix_spawn", "posix_spawnp"),
    "_posixsubprocess": ("fork_exec",),
}
_OPEN_A_DEVICE = {"torch.cuda": "_lazy_init", "torch.xpu": "_lazy_init", "jax._src.xla_bridge": "backends"}
# Libraries run these as they are imported, to learn about the host.
_PROBES = (["ldconfig", "-p"], ["uname", "-p"], ["lscpu"])


def guard_libraries(standby: StandbyProcess) -> None:
    imports = AfterImport()
    standby.guards.callback(imports.cancel)

    def redirect(module_name: str, path: str, handler: Handler) -> None:
        def act(module: ModuleType) -> None:
            function: Any = module
            for name in path.split("."):
                function = getattr(function, name, None)
            if function:  # if a version lacks it, the tracer decides alone
                standby.guards.enter_context(Redirection(function, functools.partial(handler, standby)))

        imports.add(module_name, act)

    for module_name, names in _START_A_PROCESS.items():
        for name in names:
            _wait_before_builtin(standby, __import__(module_name), name)
    for module_name, name in _OPEN_A_DEVICE.items():
        redirect(module_name, name, _open_device)
    redirect("subprocess", "Popen._execute_child", _start_subprocess)
    redirect("ctypes.util", "find_library", _call_unguarded)
    redirect("huggingface_hub.file_download", "hf_hub_download", _fetch_from_hub)
    redirect("huggingface_hub._snapshot_download", "snapshot_download", _fetch_from_hub)
    redirect("huggingface_hub.utils._http", "get_session", _get_hub_session)


def mark_temporary_files(standby: StandbyProcess, mark: str) -> None:
    """The tracer tells the standby's own temporary files by this mark in their names."""
    module: Any = tempfile
    plain = module._RandomNameSequence

    class Marked(plain):  # type: ignore[misc,valid-type]
        def __next__(self) -> str:
            return f"{mark}{super().__next__()}"

    def restore() -> None:
        module._RandomNameSequence = plain
        module._name_sequence = None

    module._RandomNameSequence = Marked
    module._name_sequence = None
    standby.guards.callback(restore)


def temporary_folder() -> str:
    """`tempfile` keeps no note of it, since the script may yet set TMPDIR."""
    try:
        return os.path.realpath(tempfile._get_default_tempdir())  # type: ignore[attr-defined,no-any-return]
    except FileNotFoundError:  # no folder can be written to
        return "/tmp"


def _wait_before_builtin(standby: StandbyProcess, module: ModuleType, name: str) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        standby.stop_if_guarded("starts a process")
        return original(*args, **kwargs)

    def restore() -> None:
        if getattr(module, name) is call:
            setattr(module, name, original)

    setattr(module, name, call)
    standby.guards.callback(restore)


def _open_device(standby: StandbyProcess, original: Handler, *args: object, **kwargs: object) -> object:
    standby.stop_if_guarded("needs a device")
    return original(*args, **kwargs)


def _call_unguarded(standby: StandbyProcess, original: Handler, *args: object, **kwargs: object) -> object:
    with standby.unguarded():
        return original(*args, **kwargs)


def _start_subprocess(standby: StandbyProcess, original: Handler, popen: object, words: Any, *rest: object) -> object:
    if isinstance(words, list | tuple) and words and [str(words[0]).rpartition("/")[2], *words[1:]] in _PROBES:
        return _call_unguarded(standby, original, popen, words, *rest)
    standby.stop_if_guarded("starts a process")
    return original(popen, words, *rest)


def _fetch_from_hub(standby: StandbyProcess, original: Handler, *args: object, **kwargs: object) -> object:
    """It is harmless if it only fills the cache, which has locks, and where nothing is overwritten."""
    if kwargs.get("local_dir") is not None or kwargs.get("force_download"):
        standby.stop_if_guarded("downloads over files")
    return _call_unguarded(standby, original, *args, **kwargs)


def _get_hub_session(standby: StandbyProcess, original: Callable[[], Any]) -> object:
    """A connection that a look-up has left open must not carry an upload."""
    session = original()
    if "send" in vars(session) or standby.has_rank:
        return session
    send = session.send

    def send_if_harmless(request: Any, **options: object) -> object:
        if request.method not in ("GET", "HEAD"):
            standby.stop_if_guarded("writes to the model hub")
        return _call_unguarded(standby, send, request, **options)

    session.send = send_if_harmless
    standby.guards.callback(vars(session).pop, "send", None)
    return session
