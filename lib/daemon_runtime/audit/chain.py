"""The journal's format: one file for each writer, one JSON object on each line.

    {"hash":"<hex>","record":{...}}

`hash` is the SHA-256 of the previous line's hash in hex, followed by this line's record as written. Line 0 is a
header with the format version. A record with a `result` is a decision; any other amends the call of its `call_id`.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from daemon_runtime.base.errors import StoreError
from daemon_runtime.home import Home
from daemon_runtime.store.protocol import Record

FORMAT_VERSION = 1
JOURNALS = "journal"
# Journals whose writer is gone and whose every record is in the store.
SHIPPED = "shipped"
SUFFIX = ".jsonl"

LINE = b'{"hash":"%b","record":%b}\n'
_HASH = slice(9, 73)
_RECORD = slice(84, -2)
_decode = msgspec.json.Decoder(dict[str, Any]).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_BATCH_BYTES = 1 << 16
# Earlier versions wrote an outcome unescaped, so that one with a quotation mark or a line break is not JSON.
_RAW_OUTCOME_START = rb'\{"hash":"\w{64}","record":\{"call_id":"([\w-]+)","outcome":"'
_RAW_OUTCOME_END = rb'","latency_ms":(\d+\.\d+)\}\}\n\Z'


def link(previous: bytes, record: bytes) -> bytes:
    return sha256(previous + record).hexdigest().encode()


class Line(msgspec.Struct, gc=False):
    number: int
    end: int
    """The offset just past the line."""
    text: bytes
    record: dict[str, Any] | None
    """None for the header, and for a line that cannot be read."""

    @property
    def hash(self) -> bytes:
        return self.text[_HASH]

    def follows(self, previous: bytes) -> bool:
        record = self.text[_RECORD]
        return self.text == LINE % (link(previous, record), record)


def time_prefix(moment: str) -> str:
    """The digits of a time from `format_time`, with which the id of a chain begun then starts."""
    return "".join(filter(str.isdigit, moment))


def journal_ids(home: Home, *, shipped: bool = False) -> list[str]:
    """Oldest first."""
    try:
        names = os.listdir(home.path.joinpath(JOURNALS, SHIPPED if shipped else ""))
    except FileNotFoundError:
        return []
    return sorted(name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX))


def all_journal_ids(home: Home) -> list[str]:
    """Shipped or not, oldest first."""
    return sorted({*journal_ids(home), *journal_ids(home, shipped=True)})


def journal_path(home: Home, chain_id: str, *, shipped: bool = False) -> Path:
    return home.path.joinpath(JOURNALS, SHIPPED if shipped else "", chain_id + SUFFIX)


def open_journal(home: Home, chain_id: str) -> BinaryIO | None:
    """Wherever it is: the shipper may move it at any moment."""
    for shipped in (False, True):
        try:
            return journal_path(home, chain_id, shipped=shipped).open("rb", _BATCH_BYTES)
        except FileNotFoundError:
            continue
    return None


def is_finished(journal: BinaryIO) -> bool:
    """Whether its writer is gone. Ask before reading, so that no line can follow."""
    try:
        # An empty file's writer may be about to lock it. The lock is shared, so that no reader passes for a writer.
        if has_header := os.fstat(journal.fileno()).st_size > 0:
            fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return has_header


def read_journal(
    home: Home, chain_id: str, offset: int = 0, number: int = 0, *, mentions: bytes = b""
) -> Iterator[Line]:
    """Nothing, if it was pruned meanwhile."""
    if file := open_journal(home, chain_id):
        with file:
            yield from read_lines(file, chain_id, offset, number, mentions=mentions)


def read_lines(
    file: BinaryIO, chain_id: str, offset: int = 0, number: int = 0, *, mentions: bytes = b""
) -> Iterator[Line]:
    """Whole lines only. A torn last line belongs to a call that was never forwarded.

    A decision whose text lacks `mentions` is passed over without being decoded.
    """
    file.seek(offset)
    for text in file:
        if not text.endswith(b"\n"):
            return
        offset += len(text)
        if mentions and mentions not in text and b'"observed_at":"' in text:
            number += 1
            continue
        try:
            record = _decode(text[_RECORD])
        except _UNREADABLE:
            record = {}
            if mended := _read_raw_outcome(file, text):
                whole, record = mended
                offset, number, text = offset + len(whole) - len(text), number + whole.count(b"\n") - 1, whole
            file.seek(offset)
        if number == 0 and type(version := record.get("format")) is int and version > FORMAT_VERSION:
            raise StoreError(f"journal {chain_id} has format {version} and this grantgate reads 1; upgrade grantgate")
        if "result" in record:
            record.update(chain_id=chain_id, chain_seq=number, chain_hash=text[_HASH].decode(errors="replace"))
        yield Line(number, offset, text, record if isinstance(record.get("call_id"), str) else None)
        number += 1


def intact_records(file: BinaryIO, chain_id: str, count: int, last_hash: bytes) -> Iterator[list[Record] | None]:
    """The records of `read_lines` in batches, of a journal that should have `count` lines. None at any flaw."""
    header = next(read_lines(file, chain_id), None)
    if header is None or header.record or not header.follows(b"") or chain_id.encode() not in header.text:
        yield None
        return
    number, previous = 1, header.hash
    while lines := file.readlines(_BATCH_BYTES):
        records = []
        for text in lines:
            body = text[_RECORD]
            previous = link(previous, body)
            try:
                record = _decode(body) if text == LINE % (previous, body) else {}
            except _UNREADABLE:
                record = {}
            if type(record.get("call_id")) is not str:
                yield None
                return
            if "result" in record:
                record["chain_id"], record["chain_seq"], record["chain_hash"] = chain_id, number, previous.decode()
            records.append(record)
            number += 1
        yield records
    if (number, previous) != (count, last_hash):
        yield None


def _read_raw_outcome(file: BinaryIO, first: bytes) -> tuple[bytes, dict[str, Any]] | None:
    """The whole text of an unescaped outcome that begins with the line `first`, and its reading as an error."""
    start, lines = re.match(_RAW_OUTCOME_START, first), [first]
    if start is None:
        return None
    while not (end := re.search(_RAW_OUTCOME_END, lines[-1])):
        lines.append(file.readline())
        if not lines[-1] or lines[-1].startswith(b'{"hash":"'):
            return None
    return b"".join(lines), {"call_id": start[1].decode(), "outcome": "error", "latency_ms": float(end[1])}
