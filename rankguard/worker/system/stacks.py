"""Where the main thread is, as another thread sees it."""

import gc
import sys
import threading
from types import FrameType


def main_frame() -> FrameType:
    # Before Python 3.11.9, a collection inside _current_frames() can deadlock the process (CPython issue 106883).
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()[threading.main_thread().ident or 0]
    finally:
        if collecting:
            gc.enable()
