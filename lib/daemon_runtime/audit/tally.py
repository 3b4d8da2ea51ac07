"""Clears whole journals at once, by one sum over a journal's calls and one over the store's copies of them.

It never finds fault. A journal that it cannot clear, for whatever reason, is left to verify.py, line by line.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from multiprocessing import get_context
from typing import TypeVar

import msgspec
from msgspec import Struct

from daemon_runtime.audit.chain import intact_records, open_journal
from daemon_runtime.audit.progress import Cursor
from daemon_runtime.audit.trail import read_trail
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.progress import report_progress, tracked
from daemon_runtime.home import Home
from daemon_runtime.store.embedded import EmbeddedStore
from daemon_runtime.store.protocol import RECORD, EntityStore, Record, RecordQuery, position
from daemon_runtime.store.schemas import our_schemas

# Starting processes is not worth it for less.
_BYTES_FOR_A_PROCESS = 16 << 20
# Secret, so that nobody can make changes whose hashes cancel out. Forked processes share it.
_SALT = os.urandom(16)

_Spelling = Callable[[Record], bytes]
_Result = TypeVar("_Result")


class _JournalSum(Struct):
    total: int = 0
    calls: int = 0
    running: dict[str, Record] = {}
    """Not in the total yet, since a later journal may end them."""
    amendments: list[Record] = []
    """Of calls that are not running here."""


class _JournalPlace(Struct, gc=False):
    chain_id: object = None


class Cleared(Struct, frozen=True):
    calls: dict[str, int]
    """How many each cleared journal holds."""
    rest_since: str | None
    """The time of the store's oldest record that may be this home's, and is of no cleared journal."""
    amended: set[str] = set()
    """The calls for which it took in an amendment from another journal."""


def comparable(record: Record) -> bytes:
    """The same for a record and its copy in any store."""
    known = our_schemas()[RECORD].fields
    # Some stores write 2.0 as 2.
    return canonical({name: float(it) if type(it) is int else it for name, it in record.items() if name in known})


def awaits_outcome(record: Record) -> bool:
    return "latency_ms" not in record and (record.get("outcome") == "unknown" or record.get("consent") == "withdrawn")


def clear_journals(store: EntityStore, cursors: Mapping[str, Cursor], since: str, processes: int) -> Cleared:
    """Records from before `since` were pruned, and do not count. More than one of `processes` forks this one."""
    home, spell = store.location.home, msgspec.json.encode if isinstance(store, EmbeddedStore) else comparable
    with _each_journal(partial(_tally, home, store.location.url, since, spell), cursors, processes) as results:
        stored, oldest = _tally_store(store, since)
        tallies = {chain_id: tally for chain_id, tally in results if tally}
    doubtful = cursors.keys() - tallies.keys()
    ended_in = _end_running_calls(store, tallies, doubtful)
    amended = {amendment["call_id"] for tally in tallies.values() for amendment in tally.amendments}
    for chain_id, tally in tallies.items():
        tally.total += _sum(tally.running.values(), since, spell)
        if chain_id in doubtful or tally.total != stored[chain_id]:
            # Its calls can only be checked together with their ends.
            doubtful |= {chain_id, *ended_in[chain_id]}
    calls = {chain_id: tally.calls for chain_id, tally in tallies.items() if chain_id not in doubtful}
    ours = (it for it in oldest if it not in calls and (it in cursors or f"-{home.id}-" in it))
    return Cleared(calls, min((oldest[it] for it in ours), default=None), amended)


def clear_intact(home: Home, cursors: Mapping[str, Cursor], processes: int) -> Cleared:
    """Without a store: the journals whose chain holds, and that end where their shipping did."""
    with _each_journal(partial(_count_calls, home), cursors, processes) as results:
        return Cleared({chain_id: calls for chain_id, calls in results if calls is not None}, None)


@contextmanager
def _each_journal(
    work: Callable[[Cursor], _Result], cursors: Mapping[str, Cursor], processes: int
) -> Iterator[Iterator[tuple[str, _Result]]]:
    """The results, oldest journal first. With several processes, the work goes on before they are asked for."""
    chain_ids = sorted(cursors)
    processes = min(processes, len(cursors), sum(it.offset for it in cursors.values()) // _BYTES_FOR_A_PROCESS)
    with ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(processes, get_context("fork"))) if processes > 1 else None
        results = (pool.map if pool else map)(work, [cursors[it] for it in chain_ids])
        yield zip(tracked(chain_ids, "Checking journals"), results, strict=True)


def _intact_records(home: Home, cursor: Cursor) -> Iterator[list[Record] | None]:
    """In batches. None unless the journal is intact, and was shipped to its end."""
    with open_journal(home, cursor.chain_id) or nullcontext() as file:
        if file is None or os.fstat(file.fileno()).st_size != cursor.offset:
            yield None
        else:
            yield from intact_records(file, cursor.chain_id, cursor.lines, cursor.hash)


def _count_calls(home: Home, cursor: Cursor) -> int | None:
    calls = 0
    for records in _intact_records(home, cursor):
        if records is None:
            return None
        calls += sum("result" in record for record in records)
    return calls


def _sum(records: Iterable[Record], since: str, spell: _Spelling) -> int:
    kept = (it for it in records if position(it)[0] >= since) if since else records
    return sum(map(hash, map(_SALT.__add__, map(spell, kept))))


def _tally(home: Home, store_url: str, since: str, spell: _Spelling, cursor: Cursor) -> _JournalSum | None:
    if cursor.store != store_url:
        return None
    tally = _JournalSum()
    running = tally.running
    for records in _intact_records(home, cursor):
        if records is None:
            return None
        ended = []
        for record in records:
            if known := running.pop(record["call_id"], None):
                known.update(record)
            elif "result" in record:
                known = record
                tally.calls += 1
            else:
                tally.amendments.append(record)
                continue
            if awaits_outcome(known):
                running[known["call_id"]] = known
            else:
                ended.append(known)
        tally.total += _sum(ended, since, spell)
    return tally


def _end_running_calls(store: EntityStore, tallies: dict[str, _JournalSum], doubtful: set[str]) -> dict[str, set[str]]:
    """Returns, for each journal, the later ones that end its calls."""
    running = {call_id: record for tally in tallies.values() for call_id, record in tally.running.items()}
    ended_in = defaultdict(set)
    for chain_id, tally in tallies.items():
        for amendment in tally.amendments:
            if record := running.get(amendment["call_id"]):
                record.update(amendment)
                ended_in[record["chain_id"]].add(chain_id)
            else:  # A second outcome, or the end of a call whose own journal is doubtful or was pruned.
                doubtful |= {chain_id, journal_of(store, amendment["call_id"])}
    return ended_in


def journal_of(store: EntityStore, call_id: str) -> str:
    """The one that holds the call's decision, by the store's word."""
    return str(next(read_trail(store, RecordQuery(call_id=call_id, limit=1)), {}).get("chain_id"))


def _tally_store(store: EntityStore, since: str) -> tuple[dict[str, int], dict[str, str]]:
    """By journal: the sum, and the time of its oldest record."""
    totals: dict[str, int] = defaultdict(int)
    oldest: dict[str, str] = {}
    for count, (chain_id, observed_at, text) in enumerate(_stored_texts(store, since)):
        if not count % 10_000:
            report_progress(f"Reading the store: {count:,} records")
        totals[chain_id] += hash(_SALT + text)
        if observed_at < oldest.setdefault(chain_id, observed_at):
            oldest[chain_id] = observed_at
    return totals, oldest


def _stored_texts(store: EntityStore, since: str) -> Iterator[tuple[str, str, bytes]]:
    if isinstance(store, EmbeddedStore):
        # It keeps a record as the encoder wrote it.
        place = msgspec.json.Decoder(_JournalPlace).decode
        return ((str(place(text).chain_id), at, text) for at, text in store.record_texts() if at >= since)
    records = store.records(RecordQuery(since=since or None))
    return ((str(it.get("chain_id")), position(it)[0], comparable(it)) for it in records)
