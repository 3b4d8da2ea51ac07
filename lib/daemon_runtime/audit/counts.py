"""Counts allowed and denied calls over time, in the store where it can count."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import islice, pairwise

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.audit.shipper import unshipped_lines
from daemon_runtime.audit.trail import read_trail
from daemon_runtime.base.timestamps import format_time, parse_time
from daemon_runtime.store.protocol import EntityStore, Record, RecordQuery, position
from daemon_runtime.store.sql_store import SqlStore

_BUCKETS = 48
_MOST_READ = 20_000
# Before every time, and after the empty one of an amendment whose decision was pruned.
_EVER = "0"


class Bucket(Struct):
    start: str
    allowed: int = 0
    denied: int = 0


class CallCounts(Struct, frozen=True):
    since: str
    until: str
    complete: bool
    """False if too many records had to be read one by one. `since` is then later than was asked."""
    buckets: list[Bucket]


def count_calls(
    store: EntityStore, query: RecordQuery, now: float, passes: Callable[[Record], bool] | None = None
) -> CallCounts:
    """`passes` is a further test, for which each record has to be read."""
    since, until = query.since, query.until or format_time(now)
    query = replace(query, since=since or _EVER, until=until, newest_first=True)
    counted_until = _EVER if passes or not isinstance(store, SqlStore) else min(_first_unshipped(store), until)
    rest = replace(query, since=max(since or _EVER, counted_until), limit=_MOST_READ + 1)
    read = [
        (position(record)[0], record.get("result") if not passes or passes(record) else None)
        for record in read_trail(store, rest)
    ]
    if not (complete := len(read) <= _MOST_READ):
        since = read.pop()[0]
    elif since is None:
        oldest = islice(read_trail(store, replace(query, newest_first=False, limit=1)), 1)
        since = min([until, *(position(record)[0] for record in oldest)])
    end = parse_time(until)
    start = min(parse_time(since), end - 1)
    starts = [format_time(start + index * (end - start) / _BUCKETS) for index in range(_BUCKETS)]
    starts[0] = min(starts[0], since)
    buckets = [Bucket(it) for it in starts]
    for at, result in read:
        bucket = buckets[max(bisect_right(starts, at) - 1, 0)]
        bucket.allowed += result == "allowed"
        bucket.denied += result == "denied"
    if complete and isinstance(store, SqlStore):
        for bucket, (first, last) in zip(buckets, pairwise([*starts, until]), strict=True):
            if first < counted_until:
                _count(store, replace(query, since=max(first, since), until=min(last, counted_until)), bucket)
    return CallCounts(starts[0], until, complete, buckets)


def _first_unshipped(store: EntityStore) -> str:
    """The store has all of this home's calls from before then."""
    records = (line.record for line in unshipped_lines(store.location.home) if line.record)
    return min((position(record)[0] for record in records if "result" in record), default="9")


def _count(store: SqlStore, query: RecordQuery, bucket: Bucket) -> None:
    """Indexes hold all calls and the denied ones, so the allowed are found by subtraction."""
    denied = store.count(replace(query, result="denied"))
    if query.result != "allowed":
        bucket.denied += denied
    if query.result != "denied":
        bucket.allowed += store.count(replace(query, result=None)) - denied
