"""Cuts a stream into whole lines, so that ranks' output does not mix. A progress bar keeps only its last state."""

import re

MAX_LINE_BYTES = 1 << 20
_CUT = b" [the rest of this line is in the log]\n"
# tqdm draws an inner bar by going down with a newline, and up again with this. Such newlines end no line.
_CURSOR_UP = b"\x1b[A"
_BAR = re.compile(rb"\[[\d:]+[<,].*(/s|s/\w+)\b.*\]")


def as_last_drawn(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class LineSplitter:
    def __init__(self) -> None:
        self._open = bytearray()
        self._skipping = False  # the rest of a line that was too long
        self._has_return = False  # the open line holds a carriage return
        self._moved_up = False  # it has moved the cursor up
        self._outer_bar = b""  # shown once an ordinary line follows

    @property
    def redrawn(self) -> bool:
        """Whether what is unfinished is a progress bar."""
        return self._has_return or bool(self._outer_bar)

    @property
    def unfinished(self) -> bytes:
        return as_last_drawn(bytes(self._open)).replace(_CURSOR_UP, b"") or self._outer_bar

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that are now whole."""
        if self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        ended, newline, rest = data.rpartition(b"\n")
        whole = self._finish(bytes(self._open) + ended) if newline else b""
        follows_return = self._open.endswith(b"\r")
        self._open += rest
        if follows_return or b"\r" in rest:
            self._has_return = True
            self._moved_up = self._moved_up or _CURSOR_UP in self._open
            drawn = self._open.rstrip(b"\r")
            self._open = self._open[drawn.rfind(b"\r") + 1 : len(drawn) + 1]
        if len(self._open) > MAX_LINE_BYTES:
            whole += self._open[:MAX_LINE_BYTES] + _CUT
            self._open = bytearray()
            self._skipping = True
            self._has_return = False
        return whole

    def close(self) -> bytes:
        whole = self.feed(b"\n") if self._open else b""
        if self._outer_bar:
            whole += self._outer_bar + b"\n"
        return whole

    def _finish(self, text: bytes) -> bytes:
        moved_up = self._moved_up
        self._open = bytearray()
        self._has_return = False
        self._moved_up = False
        if not (moved_up or self._outer_bar or b"\r" in text or _CURSOR_UP in text):
            return text + b"\n"
        kept = []
        for line in text.split(b"\n"):
            drawn = as_last_drawn(line)
            if moved_up or _CURSOR_UP in line:
                moved_up = False
                drawn = drawn.rpartition(_CURSOR_UP)[2]
                if not drawn.strip() or _BAR.search(drawn[-200:]):
                    self._outer_bar = drawn if drawn.strip() else self._outer_bar
                    continue
            elif self._outer_bar:
                kept.append(self._outer_bar)
                self._outer_bar = b""
            kept.append(drawn)
        return b"".join(line + b"\n" for line in kept)
