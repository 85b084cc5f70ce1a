"""Keeps the entries of large buffers from one save to the next, so that only a buffer that changes is copied.

A buffer is compared with its entry when its version counter, address or form, or a sample of its bytes, has changed.
A write through `.data` or numpy, by a collective such as DDP's broadcast, or by a kernel such as batch norm's, moves no
counter, and may miss the sample. So every buffer is also compared in its first steps, every few seconds, on request and
before it is loaded. One that is found to be written in that way is compared at each save from then on.
A buffer on a device is compared there, by a digest.
"""

import io
import time
from collections.abc import Callable

import torch

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.device_reads import Watch, device_reads
from rankguard.worker.frameworks.torch.state.fingerprint import spread_bytes, watch_digest, watch_spread
from rankguard.worker.frameworks.torch.state.host_memory import host_view
from rankguard.worker.frameworks.torch.state.readback import is_on_device
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec

_SAVES_IN_A_STEP = 3
_FIRST_SAVES = 3 * _SAVES_IN_A_STEP  # the start of a loop, and two steps
_ALWAYS_COMPARED_BYTES = 1 << 20  # of the smallest buffers together
_CHECKED_BYTES_A_SECOND = 25 << 20  # about 0.5% of the time


class LargeBuffers:
    def __init__(self, tensors: TensorCodec, found_late: Callable[[str], None]) -> None:
        """`found_late` gets the name of an entry that earlier saves may have given stale bytes."""
        self._tensors = tensors
        self._found_late = found_late
        self._kept: dict[str, _KeptEntry] = {}
        self._period = 0

    def save(self, buffers: list[tuple[str, torch.Tensor]], local_state: LocalState) -> None:
        """They must be plain strided tensors."""
        if not (buffers or self._kept):
            return
        is_check_due = self._is_check_due(sum(buffer.nbytes for _, buffer in buffers))
        self._kept = {entry: self._kept.get(entry) or _KeptEntry(self._tensors) for entry, _ in buffers}
        compared_bytes = 0
        saved: dict[int, bytes] = {}  # by id, since layers may share a table
        for entry, buffer in sorted(buffers, key=lambda pair: pair[1].nbytes):
            kept = self._kept[entry]
            if id(buffer) not in saved:
                compared_bytes += buffer.nbytes
                is_cheap = compared_bytes <= _ALWAYS_COMPARED_BYTES
                if kept.update(buffer, is_cheap, is_check_due):
                    self._found_late(entry)
                saved[id(buffer)] = kept.data
            local_state[entry] = saved[id(buffer)]

    def check(self, buffers: list[tuple[str, torch.Tensor]], local_state: LocalState) -> None:
        """Corrects the entries, as last saved, of the buffers that have had a write which no sign shows."""
        for entry, buffer in buffers:
            if (kept := self._kept.get(entry)) and kept.has_missed_a_write(buffer):
                self._found_late(entry)
                stale = kept.data
                kept.expect(self._tensors.to_entry(buffer))
                local_state |= {name: kept.data for name, data in local_state.items() if data is stale}

    def holds(self, entry: str, buffer: torch.Tensor, data: bytes) -> bool:
        """Whether the buffer has these bytes. The next saves then give `data` itself, while it still has."""
        kept = self._kept.setdefault(entry, _KeptEntry(self._tensors))
        holds = self._tensors.equals_entry(buffer, data)
        if not holds and kept.has_missed_a_write(buffer):
            self._found_late(entry)
        kept.expect(data)
        return holds

    def _is_check_due(self, size: int) -> bool:
        """By the wall clock, so that the ranks lose their time in the same step."""
        before = self._period
        self._period = int(time.time() / max(1.0, size / _CHECKED_BYTES_A_SECOND))
        return self._period != before


class _KeptEntry:
    def __init__(self, tensors: TensorCodec) -> None:
        self.data = b""
        self._spare: list[bytes] = []  # the entry before, whose memory the next one takes
        self._tensors = tensors
        self._first_saves = _FIRST_SAVES
        self._checks_left = 0
        self._has_changed = False  # since the last check
        self._is_cheap = False
        self._changes_unseen = False
        self._form: tuple[object, ...] = ()
        self._read_sample: Callable[[int], object] = int  # it takes the version
        self._version: int | None = None  # None while `data` is not known to have been the buffer's
        self._sample: object = None
        self._digest_watch: Watch | None = None  # on a device
        self._awaits_digest = False  # a check is due
        self._digest: object = None  # that of `data`, with its form

    def update(self, buffer: torch.Tensor, is_cheap: bool, is_check_due: bool) -> bool:
        """Returns whether it has found a change that earlier saves may have missed."""
        self._is_cheap = is_cheap
        is_trusted = self._is_trusted
        self._first_saves = max(0, self._first_saves - 1)
        self._checks_left = max(0, self._checks_left - 1)
        if self._digest_watch:
            is_check_due = self._put_off_check(self._digest_watch, is_check_due)
        if is_check_due:
            # The copy that follows a counted write would hide an uncounted one elsewhere in the step.
            self._checks_left = _SAVES_IN_A_STEP if self._has_changed else 1
            self._spare = self._spare if self._has_changed else []
            self._has_changed = False
        has_signs = self._note_signs(buffer)
        if is_trusted and not (has_signs or self._checks_left):
            return False
        if self._equals(buffer):
            return False
        self._copy(buffer)
        self._changes_unseen |= not has_signs
        return is_trusted and not has_signs

    def has_missed_a_write(self, buffer: torch.Tensor) -> bool:
        """A buffer that shows a sign has been written since the last save, and so tells nothing of earlier writes."""
        if not self._is_trusted or _counted_signs(buffer) != (self._form, self._version):
            return False
        if self._read_sample(self._version or 0) != self._sample:
            return False
        self._changes_unseen = not self._equals(buffer)
        return self._changes_unseen

    def expect(self, data: bytes) -> None:
        """The next save compares the buffer with these bytes."""
        self.data = data
        self._version = None
        self._digest = None

    @property
    def _is_trusted(self) -> bool:
        return not (self._first_saves or self._is_cheap or self._changes_unseen)

    def _put_off_check(self, watch: Watch, is_due: bool) -> bool:
        """Returns whether to check now: once its digest has come with a copy that was made in any case."""
        self._awaits_digest |= is_due
        if not self._awaits_digest:
            return False
        device_reads.expect([watch])
        self._awaits_digest = not device_reads.has_at_hand(watch)
        return not self._awaits_digest

    def _equals(self, buffer: torch.Tensor) -> bool:
        if not self._digest_watch:
            return self._tensors.equals_entry(buffer, self.data)
        if self._digest is not None:
            return self._read_digest() == self._digest
        is_equal = self._tensors.equals_entry(buffer, self.data)
        self._digest = self._read_digest() if is_equal else None
        return is_equal

    def _read_digest(self) -> object:
        watch = self._digest_watch
        return watch and (self._form[2:], device_reads.read([watch], [self._version or 0]))

    def _copy(self, buffer: torch.Tensor) -> None:
        before = self.data
        if self._spare:
            self.data = self._tensors.to_entry_in(buffer, io.BytesIO(self._spare.pop()))
        else:
            self.data = self._tensors.to_entry(buffer)
        self._digest = self._read_digest()
        if before:
            self._has_changed = True
            self._spare = [before]

    def _note_signs(self, buffer: torch.Tensor) -> bool:
        """Whether anything cheap shows a write since the last call."""
        form, version = _counted_signs(buffer)
        is_counted = (form, version) != (self._form, self._version)
        if form != self._form:
            self._form = form
            self._read_sample = _sample_reader(buffer)
            self._digest_watch = watch_digest(buffer) if is_on_device(buffer) else None
        sample = self._read_sample(version)
        has_signs = is_counted or sample != self._sample
        self._changes_unseen |= has_signs and not is_counted
        self._version = version
        self._sample = sample
        return has_signs


def _counted_signs(buffer: torch.Tensor) -> tuple[tuple[object, ...], int]:
    form = (id(buffer), buffer.data_ptr(), buffer.shape, buffer.stride(), buffer.dtype, buffer.is_conj())
    return form, private.version_counters([buffer])[0]


def _sample_reader(buffer: torch.Tensor) -> Callable[[int], object]:
    """It keeps the buffer's memory alive, so that no other tensor gets its address."""
    if is_on_device(buffer) or not buffer.is_cpu:
        kept = (watch_spread(buffer), buffer.untyped_storage())
        return lambda version: device_reads.sample(kept[:1], [version])
    view = host_view(spread_bytes(buffer))
    return lambda _: view.tobytes()
