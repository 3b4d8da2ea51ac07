"""Follows the trail as it grows: each call when it is decided, and again when it has ended."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from daemon_runtime.base.timestamps import format_time
from daemon_runtime.store.protocol import Record, RecordQuery, position

TrailReader = Callable[[RecordQuery], Iterator[Record]]

# Other hosts ship late, so a follower looks this far back for records that it has not shown.
_LATE_SECONDS = 120
_LOCALLY_LATE_SECONDS = 5
# A call whose process died never ends, so the calls that are awaited are bounded, and asked after in turn.
_MOST_AWAITED = 2000
_ASKED_AT_ONCE = 10


def is_running(record: Record) -> bool:
    """As far as the record knows."""
    return record.get("outcome") == "unknown" and "latency_ms" not in record


class Follower:
    def __init__(self, query: RecordQuery, *, is_remote: bool) -> None:
        self._query = replace(query, newest_first=False, limit=None)
        self._late = _LATE_SECONDS if is_remote else _LOCALLY_LATE_SECONDS
        self._since = self._horizon = format_time(time.time() - self._late)
        self._shown: dict[str, str] = {}
        """When each recent call was decided."""
        self._awaited: dict[str, str] = {}

    def start(self, past: Iterable[Record]) -> Iterator[Record]:
        """Passes on what was read since the follower was made, oldest first. Nothing before its first is followed."""
        for number, record in enumerate(past):
            if number == 0:
                self._since = max(self._since, position(record)[0])
            yield from self._news([record])

    def poll(self, read: TrailReader) -> Iterator[Record]:
        since = max(self._since, self._query.since or "")
        # From when the reading began: however long that takes, the next one leaves no gap.
        horizon = format_time(time.time() - self._late)
        yield from self._news(read(replace(self._query, since=since)))
        for call_id, at in list(islice((it for it in self._awaited.items() if it[1] < since), _ASKED_AT_ONCE)):
            self._awaited[call_id] = self._awaited.pop(call_id)
            yield from self._news(read(RecordQuery(call_id=call_id, since=at, limit=1)))
        self._since, self._horizon = max(horizon, since), horizon
        self._shown = {call_id: at for call_id, at in self._shown.items() if at >= horizon}

    def _news(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            at, call_id = position(record)
            if call_id in self._awaited:
                if not is_running(record):
                    del self._awaited[call_id]
                    yield record
            elif call_id not in self._shown:
                if at >= self._horizon:
                    self._shown[call_id] = at
                if is_running(record):
                    self._awaited[call_id] = at
                    if len(self._awaited) > _MOST_AWAITED:
                        del self._awaited[min(self._awaited, key=self._awaited.__getitem__)]
                yield record
