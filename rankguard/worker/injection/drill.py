"""A worker's part in `rankguard drill`: it records its state after each commit, and suffers the planned faults."""

import ctypes
import json
import os
import resource
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace

import xxhash

from rankguard.faults.drill_faults import REPORTED_AS, DrillFault
from rankguard.proto import control_pb2 as pb
from rankguard.proto.drill_folder import DrillFolder, InjectedFault, PlannedFault, StateDigests
from rankguard.proto.enum_names import PHASE_NAMES, STAGE_NAMES
from rankguard.proto.status_page import StatusPage
from rankguard.state.format.local_state import BUFFER
from rankguard.state.format.tree import Packed
from rankguard.worker.injection.injector import strike_with
from rankguard.worker.local_state.rng import GLOBAL
from rankguard.worker.protected.items import Protected
from rankguard.worker.step.commit import Committer

_STALLS = (DrillFault.FREEZE, DrillFault.HANG, DrillFault.GIL)
_AT_ANY_MOMENT = (DrillFault.KILL, DrillFault.SEGFAULT, DrillFault.FREEZE, DrillFault.GIL)
_SMALLEST_TARGET = 16  # in bytes; what is smaller is a counter, not a weight
_SHORTEST_DELAY = 0.001
_WARM_STEPS = 1  # a stall in a first step would be left to that step's long limit


class Drill:
    def __init__(self, folder: DrillFolder, rank: int, page: StatusPage) -> None:
        self._folder, self._rank, self._page = folder, rank, page
        ours = ((index, fault) for index, fault in enumerate(folder.plan()) if fault.rank == rank)
        self._left = deque((index, fault) for index, fault in ours if not folder.injection(index))
        self._timer: threading.Timer | None = None

    def record(self, committer: Committer, protected: Protected) -> None:
        # A resumed state may hold what the broken step had set, such as its learning rate. The next shows any loss.
        if committer.commit_index == committer.resumed_commit:
            return
        items, hashes = protected.shared(), defaultdict[str, xxhash.xxh3_64](xxhash.xxh3_64)
        for key, packed in items.items():
            hashes[key].update(json.dumps(json.loads(packed.skeleton, object_hook=_without_placement)).encode())
            for buffer in packed.buffers:
                hashes[key].update(buffer.data)
        generators = {}
        for entry, data in committer.local_state.items():
            if entry.startswith(GLOBAL):
                generators[entry.removeprefix(GLOBAL)] = xxhash.xxh32_intdigest(data)
            elif entry.startswith((BUFFER, "item/")):
                hashes[entry.split("/")[1]].update(data)
        digests = {key: digest.intdigest() for key, digest in hashes.items()}
        replicas = self._target(items, protected)[0]
        reading = StateDigests(
            committer.commit_index, committer.cursor.step, time.time(), digests, generators, replicas
        )
        self._folder.record_state(self._rank, reading)

    def step_begins(self) -> None:
        if self._timer:
            self._timer.join()  # or a job with quick steps might end first
            self._timer = None
        if (fault := self._due()) and fault.kind in _AT_ANY_MOMENT and fault.delay > _SHORTEST_DELAY:
            self._timer = threading.Timer(fault.delay, self._strike_if_timely)
            self._timer.start()
        elif fault and fault.kind in (*_AT_ANY_MOMENT, DrillFault.HANG):
            self._strike()

    def before_update(self) -> bool:
        """Whether the step's first value is to count as NaN."""
        if (fault := self._due()) and fault.kind in (DrillFault.DEVICE, DrillFault.LINK, DrillFault.NAN):
            self._strike()
            return True
        return False

    def after_update(self, protected: Protected) -> None:
        if (fault := self._due()) and fault.kind == DrillFault.FLIP:
            items = protected.shared()
            _, _, key, index = self._target(items, protected)
            self._strike()
            (packed := items[key]).detach()
            packed.buffers[index][1] ^= 1  # in the mantissa of a float32, and harmless to the range of any float
            protected.overwrite(key, packed)

    def stage_ends(self, stage: pb.Stage) -> None:
        name = STAGE_NAMES[stage]
        if self._left and self._left[0][1].stage == name and self._folder.injection(self._left[0][0] - 1):
            self._strike(f"recovery ({name.replace('_', ' ')})")

    def _due(self) -> PlannedFault | None:
        if not self._left or self._timer:
            return None
        (index, fault), page = self._left[0], self._page
        if fault.stage or page.step < fault.step or (fault.kind in _STALLS and page.warm_steps < _WARM_STEPS):
            return None
        before = self._folder.injection(index - 1)
        is_recoverable = before and page.generation > before.generation and page.step > before.step
        return fault if is_recoverable or not index else None

    def _strike_if_timely(self) -> None:
        """A stall outside a step would be left to a long limit, so it tries again sooner in the next."""
        index, fault = self._left[0]
        if fault.kind not in _STALLS or (self._page.phase == pb.STEP and not self._page.declared_timeout):
            self._strike()
        else:
            self._left[0] = index, replace(fault, delay=fault.delay / 4)

    def _strike(self, moment: str = "") -> None:
        (index, fault), page = self._left.popleft(), self._page
        generation = page.generation - bool(moment)  # a recovery has the number of the one that it forms
        moment = moment or PHASE_NAMES[page.phase]
        self._folder.record_injection(index, InjectedFault(time.time(), page.step, generation, moment))
        if fault.kind == DrillFault.FREEZE:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault.kind == DrillFault.SEGFAULT:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        elif fault.kind == DrillFault.GIL:
            while True:
                ctypes.PyDLL(None).pause()  # a PyDLL's calls keep the GIL
        elif fault.kind not in (DrillFault.NAN, DrillFault.FLIP):
            strike_with(REPORTED_AS[fault.kind])

    def _target(self, items: Mapping[str, Packed], protected: Protected) -> tuple[int, int, str, int]:
        """Of the arrays that audits cover, the largest with the most replicas: those, its size, item and index."""
        everyone = range(int(os.environ["WORLD_SIZE"]))
        arrays = (
            (len(items[key].replicas(index) or everyone), len(buffer), key, index)
            for key in protected.audited_among(items)
            for index, buffer in enumerate(items[key].buffers)
            if len(buffer) > _SMALLEST_TARGET
        )
        return max(arrays, key=lambda array: array[:2], default=(0, 0, "", 0))


def _without_placement(description: dict[str, object]) -> list[object]:
    """JAX has several ways to say one sharding, and the step after a recovery may give another."""
    return [description.get("dtype"), description.get("shape")]
