"""Recorded calls: streamed with their progress, and what their summaries do and do not show."""

import time
from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from typing import Any

from daemon_runtime.audit.trail import read_trail
from daemon_runtime.base import exact_json
from daemon_runtime.base.progress import report_progress
from daemon_runtime.base.redaction import CUT, MASK
from daemon_runtime.base.timestamps import format_time, parse_time
from daemon_runtime.store.protocol import EntityStore, Record, RecordQuery

_BATCH = 2000


def has_calls(store: EntityStore, agent: str) -> bool:
    return any(read_trail(store, RecordQuery(agent=agent, limit=1)))


def read_batches(store: EntityStore, since: str, agent: str | None) -> Iterator[list[Record]]:
    """Oldest first. It ends at the time that it began, however fast agents add to the trail."""
    now = time.time()
    records = read_trail(store, RecordQuery(agent=agent, since=since))
    count, first = 0, None
    while batch := list(islice(records, _BATCH)):
        yield batch
        count, reached = count + len(batch), batch[-1]["observed_at"]
        first = first or parse_time(batch[0]["observed_at"])
        report_progress(f"Reading {count:,} records", min(1.0, (parse_time(reached) - first) / max(now - first, 1e-6)))
        if reached > format_time(now):
            return


def last_allowed_calls(store: EntityStore, since: str) -> dict[str | None, str]:
    """When each subject last had a call run."""
    return {
        record.get("agent_sub") or None: record["observed_at"]
        for batch in read_batches(store, since, None)
        for record in batch
        if record.get("result") == "allowed"
    }


def read_arguments(record: Record) -> tuple[dict[str, Any], bool]:
    """The arguments as far as the summary shows them, and whether that is all of them."""
    try:
        summary = record["args_summary"]
        arguments = exact_json.decode(summary)
    except (KeyError, TypeError, *exact_json.DECODE_ERRORS):
        arguments = None
    if type(arguments) is dict:
        if CUT in summary or MASK in summary:
            # An argument may hold those words itself.
            return arguments, sha256(summary.encode()).hexdigest() == record.get("args_digest")
        # Our writers mark all that they hide. Another program may hide things in its own way.
        if record.get("chain_id") or exact_json.digest(arguments) == record.get("args_digest"):
            return arguments, True
    return {CUT: CUT}, False


def hides(value: object) -> bool:
    """Whether any part of a value from an incomplete summary is masked or cut."""
    if isinstance(value, str):
        return CUT in value or MASK in value
    if isinstance(value, dict):
        return any(map(hides, value)) or any(map(hides, value.values()))
    return isinstance(value, list) and any(map(hides, value))


def visible_start(text: str) -> str:
    return text.partition(CUT)[0].partition(MASK)[0]
