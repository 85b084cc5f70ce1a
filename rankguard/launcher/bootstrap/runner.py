"""Runs a script or module as `python` would, with one addition: a crash prints its stack.

It imports little, because a fresh interpreter should have nothing loaded that a script could still configure.
"""

import builtins
import faulthandler
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import TracebackType

from rankguard.common import rejoining

PYTHON = (sys.executable, "-u")  # unbuffered, as under torchrun
_OUR_FOLDER = str(Path(__file__).parent)
# Not -m or -P: the script inherits `__main__` and the interpreter's flags. The working folder must not hide us.
_ENTRY = "import sys; sys.flags.safe_path or sys.path.pop(0); from rankguard.launcher.bootstrap.{} import main; main()"


def bootstrap_command(module: str, command: Sequence[str]) -> list[str]:
    """Starts `main` of a module in this package, with the task's command as its arguments."""
    return [*PYTHON, "-c", _ENTRY.format(module), *command]


def main() -> None:
    command = sys.argv[1:]
    set_argv_and_path(command)
    run_as_main(command)


def set_argv_and_path(command: Sequence[str]) -> None:
    """Gives `sys.argv` and `sys.path` what `python SCRIPT` or `python -m MODULE` would."""
    python_arguments = command[len(PYTHON) :]
    is_module = python_arguments[0] == "-m"
    sys.argv[:] = ["-m", *python_arguments[2:]] if is_module else python_arguments
    if not sys.flags.safe_path:
        sys.path.insert(0, str(Path.cwd() if is_module else Path(python_arguments[0]).resolve().parent))


def run_as_main(command: Sequence[str]) -> None:
    """In the interpreter's own `__main__`: multiprocessing took note of that module when torch imported it."""
    python_arguments = command[len(PYTHON) :]
    sys.orig_argv[:] = command
    sys.argv[1:] = command[len(command) + 1 - len(sys.argv) :]
    faulthandler.enable(all_threads=False)
    namespace = vars(sys.modules["__main__"])
    for name in [name for name in namespace if not name.startswith("__")]:
        del namespace[name]
    try:
        with rejoining.until_script_ends:
            _run(python_arguments, namespace)
    except SystemExit:
        raise
    except BaseException:
        _hide_our_frames()
        raise


def _run(python_arguments: Sequence[str], namespace: dict[str, object]) -> None:
    if python_arguments[0] == "-m":
        # What `python -m` calls. The public run_module takes the module away before atexit handlers run.
        runpy._run_module_as_main(python_arguments[1])  # type: ignore[attr-defined]
    else:
        path = os.path.join(Path.cwd(), python_arguments[0])  # noqa: PTH118 (Python keeps a "./")
        loader = SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)


def _hide_our_frames() -> None:
    """The interpreter deals with an uncaught exception as ever, but shows only the script's part of the stack."""
    hook = sys.excepthook

    def trimming(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        kept = []
        stack = stack and stack.tb_next  # the command line's own frame
        while stack:
            if not stack.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
                kept.append(stack)
            stack = stack.tb_next
        for link in reversed(kept):
            stack = TracebackType(stack, link.tb_frame, link.tb_lasti, link.tb_lineno)
        sys.excepthook = hook
        sys.last_traceback = stack
        hook(kind, error.with_traceback(stack), stack)

    sys.excepthook = trimming
