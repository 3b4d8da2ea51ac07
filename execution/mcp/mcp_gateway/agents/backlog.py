"""Bounds what the gateway holds for clients and servers that do not keep up: by session, by agent and in all."""

from collections.abc import Iterator, Sequence

# What any session may hold, so that small messages pass however much others have left unread.
FREE_BYTES = 256 << 10
_MOST_SESSION_BYTES = 16 << 20
_MOST_AGENT_BYTES = 64 << 20
_MOST_BYTES = 256 << 20


class Backlog:
    """One session's. Each count is written by one thread alone, so none needs a lock."""

    def __init__(self, subject: str, everyone: set["Backlog"]) -> None:
        self._subject, self._everyone = subject, everyone
        self.put = self.taken = 0
        """Bytes of whole messages for its clients."""
        self.partial = 0
        """Bytes of the message that its server is still writing."""
        self.unsent = 0
        """Bytes that its server has yet to read."""
        self.streams = 0

    @property
    def unread(self) -> int:
        return self.put - self.taken

    def _groups(self) -> Iterator[tuple[Sequence["Backlog"], int]]:
        yield [self], _MOST_SESSION_BYTES
        everyone = list(self._everyone)  # In one step, as the web server's thread changes it.
        yield [it for it in everyone if it._subject == self._subject], _MOST_AGENT_BYTES
        yield everyone, _MOST_BYTES

    def _has_room_among(self, group: Sequence["Backlog"], most: int) -> bool:
        unread = sum(it.unread for it in group)
        if unread + sum(it.partial for it in group) <= most:
            return True
        # No client can take half a message, so the longest is read to its end.
        return unread <= most and self.partial > 0 and self is max(group, key=lambda it: it.partial, default=self)

    @property
    def may_read(self) -> bool:
        """Whether more may be taken from its server."""
        return self.unread + self.partial <= FREE_BYTES or all(self._has_room_among(*it) for it in self._groups())

    @property
    def may_write(self) -> bool:
        """Whether more may be taken for its server."""
        if self.unsent <= FREE_BYTES:
            return True
        # One session may use all of its agent's share, as a client cannot be made to wait the way a server can.
        return all(sum(it.unsent for it in group) <= max(most, _MOST_AGENT_BYTES) for group, most in self._groups())
