"""Reads server-sent events, within the size limit of a message. The result never depends on the chunking."""

from codecs import BOM_UTF8

from mcp_tool_grant_proxy.framing import MOST_BYTES, LineSplitter, Oversize


class TooLarge(Exception):
    pass


class EventReader:
    """One stream. `last_id` and `retry_seconds` say how to take it up again after it breaks."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.last_id = b""
        self.retry_seconds = 1.0
        self._most_bytes = most_bytes
        self.restart()

    def restart(self) -> None:
        """A new connection begins. An event that the old one left unfinished does not count."""
        self._lines = LineSplitter(self._most_bytes + len(b"data: \n"))
        self._data = bytearray()
        self._id = self.last_id
        self._kind = b""
        self._unended = 0
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each message event that `chunk` completes, with spaces for its line breaks."""
        if not chunk:
            return []
        rest = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r")
        rest = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # A line that never ends must be refused too, and the splitter would wait for its end.
        self._unended = len(rest) - rest.rfind(b"\n") - 1 if b"\n" in rest else self._unended + len(rest)
        if self._unended > self._most_bytes + len(b"data: "):
            raise TooLarge
        return [data for line in self._lines.feed(rest) if (data := self._read(line))]

    def _read(self, line: bytes | Oversize) -> bytes:
        if isinstance(line, Oversize):
            raise TooLarge
        if line == b"\n":
            data = bytes(self._data).strip() if self._kind in (b"", b"message") else b""
            self._data, self._kind, self.last_id = bytearray(), b"", self._id
            return data
        field, _, value = line[:-1].removeprefix(BOM_UTF8).partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            if len(self._data) + len(value) > self._most_bytes:
                raise TooLarge
            self._data += value
            self._data += b" "
        elif field == b"event":
            self._kind = value
        elif field == b"id" and b"\0" not in value:
            self._id = value
        elif field == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_seconds = int(value) / 1000
        return b""
