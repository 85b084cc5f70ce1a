"""Cuts a stream into whole lines, so that ranks do not write into each other's, and tames progress bars."""

import re

MAX_LINE_BYTES = 1 << 20
_CUT = b" [the rest of this line is in the log]\n"
# tqdm draws an inner bar by going down with a newline, and up again with this. Such newlines end no line.
_CURSOR_UP = b"\x1b[A"
_BAR = re.compile(rb"\[[\d:]+[<,].*(/s|s/\w+)\b.*\]")


def as_last_drawn(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class Lines:
    def __init__(self) -> None:
        self._open = bytearray()
        self._skipping = False  # the rest of a line that was too long
        self._returned = self._climbed = False  # what the open line has done with the cursor
        self._outer_bar = b""  # shown once an ordinary line follows

    @property
    def redrawn(self) -> bool:
        """Whether what is unfinished is a progress bar."""
        return self._returned or bool(self._outer_bar)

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
            self._returned, self._climbed = True, self._climbed or _CURSOR_UP in self._open
            drawn = self._open.rstrip(b"\r")
            self._open = self._open[drawn.rfind(b"\r") + 1 : len(drawn) + 1]
        if len(self._open) > MAX_LINE_BYTES:
            whole += self._open[:MAX_LINE_BYTES] + _CUT
            self._open, self._skipping, self._returned = bytearray(), True, False
        return whole

    def close(self) -> bytes:
        whole = self.feed(b"\n") if self._open else b""
        return whole + (self._outer_bar and self._outer_bar + b"\n")

    def _finish(self, text: bytes) -> bytes:
        climbed, self._open, self._returned, self._climbed = self._climbed, bytearray(), False, False
        if not (climbed or self._outer_bar or b"\r" in text or _CURSOR_UP in text):
            return text + b"\n"
        kept = []
        for line in text.split(b"\n"):
            drawn = as_last_drawn(line)
            if climbed or _CURSOR_UP in line:
                climbed, drawn = False, drawn.rpartition(_CURSOR_UP)[2]
                if not drawn.strip() or _BAR.search(drawn[-200:]):
                    self._outer_bar = drawn if drawn.strip() else self._outer_bar
                    continue
            elif self._outer_bar:
                kept.append(self._outer_bar)
                self._outer_bar = b""
            kept.append(drawn)
        return b"".join(line + b"\n" for line in kept)
