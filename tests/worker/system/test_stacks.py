"""Another thread can look at the main thread's stack."""

import subprocess
import sys

# Freeing a threading.local takes the lock that sys._current_frames() holds, and making a frame starts a collection.
SCRIPT = """
import gc, threading
from rankguard.worker.system.stacks import main_frame

class Cycle:
    def __init__(self):
        self.me, self.local = self, threading.local()

def look():
    return main_frame().f_code.co_name

for threshold in range(1, 12):
    gc.set_threshold(threshold)
    for _ in range(200):
        Cycle()
        assert look() == "main_frame"
print(gc.isenabled())
"""


def test_a_garbage_collection_cannot_deadlock_a_look_at_the_main_thread():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=60) == "True\n"
