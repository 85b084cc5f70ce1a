"""The node of a container that is long, or whose length changes. A step pays only for the elements that it adds.

The elements are stored in chunks. A mapping's are its keys and values in turn. Until the container first changes,
a step looks only at its length and at a few of its elements.
"""

import json
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, count, islice
from operator import is_, is_not
from typing import Any

from rankguard.state.format.local_state import FOUND
from rankguard.worker.discovery.values.encoding import LONG, LongShape
from rankguard.worker.discovery.values.kinds import SCALARS
from rankguard.worker.discovery.watch.elements import ElementWatch
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.frameworks.inspection import ArrayWatch, Kind

_LENGTH = struct.Struct("<I")
_CHUNK_BYTES = 1 << 16
_CHUNK_ELEMENTS = 1024
_ALWAYS_COMPARED = 256  # elements
_RECHECKED = 4096
_RECHECKED_IF_UNCHANGED = 1 << 16
_SAMPLES = 16
_LONGEST_SHIFT = 4096
_YOUNG_STEPS = 2  # for which a new element is read again, since the script may be yet to fill it in


def chunk_suffix(number: int) -> str:
    return f"#{number}"


def split_chunk(chunk: bytes) -> Iterator[bytes]:
    offset = 0
    while offset < len(chunk):
        (length,) = _LENGTH.unpack_from(chunk, offset)
        offset += _LENGTH.size + length
        yield chunk[offset - length : offset]


class LongContainer(Node):
    reads_in_poll = True

    def open(self, made_as: tuple[str, Any] | None, is_changed: bool) -> None:
        self._made_as = made_as
        self._seen: list[Any] | None = None  # the elements, if they are stored or are compared one by one
        self._encoded: list[bytes] | None = None
        self._known: set[Any] = set()  # of a set
        self._shape = LongShape(0, 0, 0, made_as)
        self._sample = _sample_of(self.value)
        self._young: deque[int] = deque(maxlen=_YOUNG_STEPS + 1)  # how many it ever had, at the last steps' starts
        self._elements_change = False  # in place
        self._elements_are_replaced = False  # here and there, as in a ring buffer
        self._array_watch: ArrayWatch | None = None
        self._some_elements = ElementWatch(self.table.kinds, _RECHECKED_IF_UNCHANGED)
        self._all_elements: ElementWatch | None = None  # once one of those has changed
        if (saved := self.table.saved.get(self.place.path, b"")).startswith(LONG):
            self._go_on_from(LongShape(*json.loads(saved[1:])))
        elif is_changed:
            self._store(self._elements())
        elif len(self.value) <= _RECHECKED_IF_UNCHANGED and not isinstance(self.value, set):
            self._seen = self._elements()
        self._pick_some_elements()

    def expect(self) -> None:
        value = self.value
        if self.is_changed and not isinstance(value, set):
            elements = value.values() if isinstance(value, dict) else value
            length = len(self._seen or ()) // (2 if isinstance(value, dict) else 1)
            self.table.inspector.expect(list(islice(reversed(elements), max(1, len(value) - length))))

    def poll(self) -> None:
        is_named = self.place.names[-1] in self.table.mutated
        is_compared = is_named or self._elements_are_replaced or len(self.value) <= _ALWAYS_COMPARED
        if self.table.at_step_start and (is_named or (is_compared and self.is_changed)):
            self._check_some_elements()
        if self._encoded is None:
            if self._has_first_change(is_compared):
                self._store(self._elements())
            return
        added = None if is_compared else self._added()
        if added is None:
            self._compare(self._elements())
        elif added:
            self._extend(added)
        if self._all_elements:
            self._encode_changed(self._all_elements)
        if self._elements_change or (self._array_watch and self._array_watch()[0]):
            self._encode_again(0)
        elif self.table.at_step_start:
            self._review_young()

    def recheck(self) -> None:
        if self._seen is not None and not _are_same(now := self._elements(), self._seen):
            self._elements_are_replaced = True
            self._store(now)
        self._check_some_elements()
        if self._seen is not None and self._encoded is not None:
            if len(self._seen) <= _RECHECKED:
                self._elements_change |= bool(self._encode_again(0))
            self._pick_some_elements()

    def drop(self) -> None:
        for number in self._shape.chunks():
            self.table.remove(self.place.path + chunk_suffix(number))
        super().drop()

    # What has changed

    def _elements(self) -> list[Any]:
        value = self.value
        if isinstance(value, dict):
            return list(chain.from_iterable(value.items()))
        if isinstance(value, set):
            return [element for element in self._seen or () if element in value] + self._new_in_set()
        return list(value)

    def _new_in_set(self) -> list[Any]:
        """In an order that is the same in each process."""
        return sorted(self.value - self._known, key=repr)

    def _has_first_change(self, is_compared: bool) -> bool:
        sample = _sample_of(self.value)
        if sample[0] != self._sample[0]:
            return True
        if not _are_same(sample[1], self._sample[1]):
            self._elements_are_replaced = _are_mostly_same(sample[1], self._sample[1])
            return True
        if not is_compared:
            return False
        if self._seen is None:
            self._seen = self._elements()
            self._known = set(self._seen) if isinstance(self.value, set) else set()
        return not _are_same(self._elements(), self._seen)

    def _added(self) -> list[Any] | None:
        """None unless it looks as if elements were only added."""
        value = self.value
        seen = self._seen
        assert seen is not None
        if isinstance(value, set):
            added = [] if len(value) == len(seen) else self._new_in_set()
            return added if len(value) == len(seen) + len(added) else None
        if isinstance(value, dict):
            items = list(islice(reversed(value.items()), max(0, len(value) - len(seen) // 2 + 1)))
            newest = list(chain.from_iterable(reversed(items)))
            return newest[2:] if seen and _are_same(newest[:2], seen[-2:]) else None
        if isinstance(value, deque):  # equal numbers at its end do not show that it has moved on
            is_same = len(value) == len(seen) and value[-1] is seen[-1] and type(value[-1]) not in SCALARS
            return [] if is_same else None
        length = len(seen)
        sampled = slice(length - 1, None, -max(1, length // _SAMPLES))
        if (
            seen
            and len(value) >= length
            and _are_same(value[:1], seen[:1])
            and _are_same(value[sampled], seen[sampled])
        ):
            return list(value[length:])
        return None

    def _compare(self, now: list[Any]) -> None:
        seen = self._seen
        assert seen is not None and self._encoded is not None
        if len(now) >= len(seen) and _are_same(now[: len(seen)], seen):
            if len(now) > len(seen):
                self._extend(now[len(seen) :])
            return
        self._some_elements.follow(())  # it would keep those alive that have left
        if shift := _shift_between(seen, now):
            self._known.difference_update(seen[:shift] if self._known else ())
            del seen[:shift]
            del self._encoded[:shift]
            self._write([0], start=self._shape.start + shift)
            self._extend(now[len(seen) :])
        else:
            self._elements_are_replaced |= _are_mostly_same(now, seen)
            self._store(now)

    def _pick_some_elements(self) -> None:
        """Not the newest, which the script may be yet to fill in, and not a dataset's samples."""
        value = self.value
        if not (self._all_elements or self.place.in_data_source):
            stop = max(0, len(value) - (self._young[-1] - self._young[0] if self._young else 0))
            elements = value.values() if isinstance(value, dict) else value
            self._some_elements.follow(islice(elements, 0, stop, len(value) // _RECHECKED + 1))

    def _check_some_elements(self) -> None:
        if not self._some_elements.changed():
            return
        self._some_elements.follow(())
        if self._encoded is None:
            self._store(self._elements())
        else:
            self._encode_again(0)
        self._all_elements = ElementWatch(self.table.kinds)
        self._encode_changed(self._all_elements)

    def _encode_changed(self, watch: ElementWatch) -> None:
        assert self._seen is not None
        watch.follow(self._seen)
        if ids := watch.changed():
            self._encode_at(index for index, element in enumerate(self._seen) if id(element) in ids)

    def _review_young(self) -> None:
        young = self._young
        young.append(self._shape.stop)
        if young[0] < young[-1]:
            self._array_watch = None
            first = max(0, young[0] - self._shape.start)
            self._elements_change |= self._has_array_among(self._encode_again(first))
        elif not self._array_watch and self._seen and len(self._seen) <= _CHUNK_ELEMENTS:
            arrays = [element for element in self._seen if self.table.kinds.of(element) is Kind.ARRAY]
            if len(set(map(type, arrays))) == 1:
                self._array_watch = self.table.inspector.watch(arrays, thorough=False)
            else:
                self._array_watch = lambda: ([], False)

    def _has_array_among(self, indices: list[int]) -> bool:
        assert self._seen is not None
        return any(self.table.kinds.of(self._seen[index]) is Kind.ARRAY for index in indices)

    def _encode_again(self, first: int) -> list[int]:
        return self._encode_at(range(first, len(self._seen or ())))

    def _encode_at(self, indices: Iterable[int]) -> list[int]:
        """Returns those whose elements have changed."""
        assert self._seen is not None and self._encoded is not None
        changed = []
        indices = list(indices)
        if self.table.inspector.batches_reads:
            self.table.inspector.expect([self._seen[index] for index in indices])
        for index in indices:
            element = self._seen[index]
            if type(element) not in SCALARS and (data := self._encode(element)) != self._encoded[index]:
                self._encoded[index] = data
                changed.append(index)
        if changed:
            self._write(changed)
        return changed

    # The entries

    def _go_on_from(self, shape: LongShape) -> None:
        self._made_as = shape.made_as
        self._sample = (0, [])
        self._shape = shape
        chunks = [self.take_saved(chunk_suffix(number)) for number in shape.chunks()]
        self.take_saved()
        self._encoded = [_framed(data) for chunk in chunks for data in split_chunk(chunk)]
        if isinstance(self.value, set):
            self._seen = [self.table.codec.decode(data[_LENGTH.size :]) for data in self._encoded]
            self._known = set(self._seen)
        else:
            self._seen = self._elements()
        if len(self._seen) != len(self._encoded):  # on_load has changed it
            self._encoded = None
            self._store(self._elements())
        self._young.append(self._shape.start)

    def _store(self, now: list[Any]) -> None:
        seen = self._seen or []
        if self._encoded is None:
            self.table.inspector.expect(now)
            self._encoded = list(map(self._encode, now))
            changed: Iterable[int] = range(len(now))
            self._young.append(self._shape.start)
            self._sample = (0, [])
            self._some_elements.follow(())
        else:
            changed = [*compress(count(), map(is_not, now, seen)), *range(len(seen), len(now))]
            moved = {id(seen[index]): self._encoded[index] for index in changed if index < len(seen)}
            self._encoded[len(now) :] = []
            self._encoded += [b""] * (len(now) - len(self._encoded))
            for index in changed:
                self._encoded[index] = moved.get(id(now[index])) or self._encode(now[index])
            changed = [*changed, max(0, len(now) - 1)]
        self._seen = now
        self._known = set(now) if isinstance(self.value, set) else set()
        self._array_watch = None
        self._write(changed)

    def _extend(self, added: list[Any]) -> None:
        assert self._seen is not None and self._encoded is not None
        first = len(self._seen)
        self._encoded += list(map(self._encode, added))
        self._seen += added
        if isinstance(self.value, set):
            self._known.update(added)
        shape = self._shape
        number, offset = divmod(shape.stop, shape.chunk_size or 1)
        if first and offset and offset + len(added) <= shape.chunk_size:  # the usual step: they fit in the last chunk
            suffix = chunk_suffix(number)
            self.store(b"".join([self.table.entries[FOUND + self.place.path + suffix], *self._encoded[first:]]), suffix)
            self._shape = shape._replace(stop=shape.stop + len(added))
            self.store(LONG + json.dumps(self._shape).encode())
        else:
            self._write(range(first, len(self._seen)))

    def _encode(self, element: object) -> bytes:
        return _framed(self.table.codec.encode_element(element, self.table.path_of))

    def _write(self, changed: Iterable[int], start: int | None = None) -> None:
        encoded = self._encoded
        assert encoded is not None
        before = self._shape
        start = before.start if start is None else start
        size = before.chunk_size
        if encoded and not size:
            size = max(1, min(_CHUNK_ELEMENTS, _CHUNK_BYTES // max(map(len, encoded[:2]))))
        shape = LongShape(start, start + len(encoded), size, self._made_as)
        self._shape = shape
        chunks = shape.chunks()
        old = before.chunks()
        for number in chain(
            range(old.start, min(old.stop, chunks.start)), range(max(old.start, chunks.stop), old.stop)
        ):
            self.table.remove(self.place.path + chunk_suffix(number))
        for number in sorted({(start + index) // size for index in changed} if encoded else ()):
            elements = encoded[max(0, number * size - start) : (number + 1) * size - start]
            self.store(b"".join(elements), chunk_suffix(number))
        self.store(LONG + json.dumps(shape).encode())


def _framed(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _are_same(first: Any, second: Any) -> bool:
    if len(first) != len(second):
        return False
    if all(map(is_, first, second)):
        return True
    # The numbers in an array or a set come out as new objects, or in another order.
    return SCALARS.issuperset(map(type, chain(first, second))) and repr(list(first)) == repr(list(second))


def _are_mostly_same(first: list[Any], second: list[Any]) -> bool:
    """They are not after a shuffle, which a sample would show."""
    return len(first) == len(second) and 2 * sum(map(is_, first, second)) > len(first)


def _sample_of(value: Any) -> tuple[int, list[Any]]:
    if isinstance(value, dict):
        return len(value), list(chain.from_iterable(islice(reversed(value.items()), 1)))
    if isinstance(value, set) or len(value) == 0:
        return len(value), []
    if isinstance(value, deque):
        return len(value), [value[0], value[-1]]
    return len(value), [value[0], *value[:: -max(1, len(value) // _SAMPLES)]]


def _shift_between(seen: list[Any], now: list[Any]) -> int:
    """How many elements have left at the start, if all others have stayed. Otherwise 0."""
    for shift, element in enumerate(islice(seen, _LONGEST_SHIFT if now else 0)):
        if element is now[0] and len(seen) - shift <= len(now) and all(map(is_, islice(seen, shift, None), now)):
            return shift
    return 0
