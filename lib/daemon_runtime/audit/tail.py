"""Finds the recent part of a journal from its end, so that reading it costs nothing for all that came before.

A writer appends in the order of time, but for calls that are decided side by side. So only a whole block of older
decisions shows that nothing newer lies before it.
"""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from daemon_runtime.audit.chain import Line, open_journal, read_lines
from daemon_runtime.home import Home

_BLOCK_BYTES = 1 << 16
_COUNTED_BYTES = 1 << 20
# Within a string, these quotation marks would be escaped.
_TIME = rb'"observed_at":"([^"]*)"'


def _blocks(file: BinaryIO) -> Iterator[tuple[int, list[bytes]]]:
    """From the last to the first: the offset at which each begins, which is a line's, and its decisions' times."""
    end, size = os.fstat(file.fileno()).st_size, _BLOCK_BYTES
    while end:
        start = max(end - size, 0)
        block = os.pread(file.fileno(), end - start, start)
        skipped = block.find(b"\n", 0, -1) + 1 if start else 0
        if start and not skipped:
            size *= 2
            continue
        end, size = start + skipped, _BLOCK_BYTES
        yield end, re.compile(_TIME).findall(block, skipped)


def times_since(home: Home, chain_id: str, since: str, most: int) -> list[str]:
    """When the journal's last decisions were made: at least `most` of them, if so many are that recent."""
    found: list[str] = []
    if file := open_journal(home, chain_id):
        with file:
            for _, times in _blocks(file):
                recent = [time for it in times if (time := it.decode(errors="replace")) >= since]
                found += recent
                if len(found) >= most or (times and not recent):
                    break
    return found


def lines_since(home: Home, chain_id: str, since: str, *, mentions: bytes = b"") -> Iterator[Line]:
    """Every decision from that time on with what amends it, and perhaps some earlier ones."""
    if (file := open_journal(home, chain_id)) is None:
        return
    with file:
        next(read_lines(file, chain_id), None)  # The header, which refuses a later format.
        offset, first = None, since.encode()
        for start, times in _blocks(file):
            if times and max(times) < first:
                break
            offset = start
        if offset is not None:
            yield from read_lines(file, chain_id, offset, _lines_before(file, offset), mentions=mentions)


def _lines_before(file: BinaryIO, offset: int) -> int:
    starts = range(0, offset, _COUNTED_BYTES)
    return sum(os.pread(file.fileno(), min(_COUNTED_BYTES, offset - at), at).count(b"\n") for at in starts)
