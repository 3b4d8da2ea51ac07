"""Splits a byte stream into lines. Only a line feed ends one, and the result never depends on the chunking."""

from msgspec import Struct

MOST_BYTES = 64 << 20
# What is kept of each end of a longer line, to find whose request it was.
EDGE_BYTES = 1024


class Oversize(Struct, frozen=True):
    head: bytes
    tail: bytes


class LineSplitter:
    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._pieces: list[bytes] = []
        self._size = 0
        self._skipping: Oversize | None = None

    def feed(self, chunk: bytes) -> list[bytes | Oversize]:
        """The lines that `chunk` completes, each with its line feed."""
        end = chunk.find(b"\n") + 1
        if end == len(chunk) <= self._most_bytes and end and not self._size:
            return [chunk]
        lines: list[bytes | Oversize] = []
        start = 0
        while end:
            self._hold(chunk[start:end])
            lines.append(self._skipping or b"".join(self._pieces))
            self._pieces, self._size, self._skipping = [], 0, None
            start, end = end, chunk.find(b"\n", end) + 1
        if start < len(chunk):
            self._hold(chunk[start:])
        return lines

    def finish(self) -> list[bytes | Oversize]:
        """The last line of a stream that ended without a line feed."""
        return self.feed(b"\n") if self._size else []

    def _hold(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._skipping:
            self._skipping = Oversize(self._skipping.head, (self._skipping.tail + piece[-EDGE_BYTES:])[-EDGE_BYTES:])
            return
        if self._pieces and len(self._pieces[-1]) < EDGE_BYTES:
            # Or a peer that writes byte by byte would cost an object for each.
            piece = self._pieces.pop() + piece
        self._pieces.append(piece)
        if self._size > self._most_bytes:
            whole, edge = b"".join(self._pieces), min(EDGE_BYTES, self._most_bytes)
            self._pieces, self._skipping = [], Oversize(whole[:edge], whole[-EDGE_BYTES:])
