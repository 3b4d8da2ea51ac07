import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import Annotated

import typer
from msgspec.structs import replace

from daemon_runtime.admin.retention import DEFAULT_RETENTION, prune
from daemon_runtime.audit.trail import follow_trail, read_journals, read_trail
from daemon_runtime.audit.verify import verify
from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.timestamps import format_time, parse_moment
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import locate
from daemon_runtime.store.protocol import Record, RecordQuery
from grantgate.shell import JsonFlag, emit, new_app, note, print_listing, print_row, print_table, say, writing_store

app = new_app()

_TABLE_ROWS = 100
_HEADINGS = ["time (UTC)", "agent", "tool", "result", "outcome", "detail"]
_FOLLOW_WIDTHS = [19, 24, 28, 7, 9, 0]


def _moment(text: str | None) -> str | None:
    return None if text is None else parse_moment(text, time.time())


def _row(record: Record) -> list[object]:
    plain = record.get("decision") in ("granted", "permissive", "advisory")
    detail = [
        None if plain else record.get("reason"),
        record.get("args_summary") if record.get("result") == "allowed" else None,
    ]
    return [
        str(record.get("observed_at", ""))[:19].replace("T", " "),
        record.get("agent_sub"),
        f"{record.get('mcp_server')}:{record.get('tool_name')}",
        record.get("result"),
        record.get("outcome"),
        "  ".join(map(str, filter(None, detail))),
    ]


@app.callback(invoke_without_command=True)
def audit(
    context: typer.Context,
    agent: Annotated[str | None, typer.Option(help="Only this subject's calls.")] = None,
    operator: Annotated[str | None, typer.Option(help="Only calls made for this operator.")] = None,
    since: Annotated[
        str | None, typer.Option(help="From this time on: an age such as 2h, or an ISO date or time (UTC).")
    ] = None,
    until: Annotated[str | None, typer.Option(help="Before this time.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help="Only the newest N; 0 for all. [default: 100; all with --json]")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing calls as they are decided.")] = False,
    local: Annotated[bool, typer.Option("--local", help="Read this home's journals, and not the store.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the record of calls, oldest first."""
    if context.invoked_subcommand:
        return
    query = RecordQuery(agent=agent, operator=operator, since=_moment(since), until=_moment(until))
    limit = (0 if as_json else _TABLE_ROWS) if limit is None else limit
    location = locate(os.environ)
    with ExitStack() as stack:
        read: Callable[[RecordQuery], Iterator[Record]] = partial(read_journals, location.home)
        try:
            if not local:
                from_store = partial(read_trail, stack.enter_context(closing(open_location(location))))
                records, read = _newest(from_store, query, limit), from_store
        except StoreError as error:
            local = True
            note(f"Only this home's records are shown, because {error}")
        if local:
            records = _newest(read, query, limit)
        if follow:
            print_row([heading.upper() for heading in _HEADINGS], _FOLLOW_WIDTHS)
            for record in follow_trail(read, query, records, location.is_remote):
                emit([record])
                print_row(_row(record), _FOLLOW_WIDTHS)
                sys.stdout.flush()
        elif print_listing(records, _HEADINGS, _row, if_none="No recorded call matches.") == limit != 0:
            note(f"These are the newest {limit}; for more, pass --limit.")


def _newest(read: Callable[[RecordQuery], Iterator[Record]], query: RecordQuery, limit: int) -> Iterator[Record]:
    """Reads the first record now, so that a store that is down fails before anything is printed."""
    if limit:
        return reversed(list(read(replace(query, newest_first=True, limit=limit))))
    records = read(query)
    return chain(list(islice(records, 1)), records)


@app.command("verify")
def verify_(
    local: Annotated[bool, typer.Option("--local", help="Check the journals alone, and not the store's copy.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find edited, removed or reordered records. Exits 1 if there are any."""
    location = locate(os.environ)
    with ExitStack() as stack:
        report = verify(location.home, None if local else stack.enter_context(closing(open_location(location))))
    problems = report.problems
    emit([{"ok": not problems, "journals": report.journals, "records": report.records, "problems": problems}])
    print_table(["journal", "line", "problem"], ([it.chain_id, it.line, it.problem] for it in problems))
    if not problems:
        say(f"ok: {report.records} records in {report.journals} journals")
    raise typer.Exit(bool(report.problems))


@app.command("prune")
def prune_(
    older_than: Annotated[str, typer.Option(help="An age such as 30d, or an ISO date.")] = DEFAULT_RETENTION,
    as_json: JsonFlag = False,
) -> None:
    """Remove old records from the store and this home. Records that are not shipped yet stay."""
    before = min(parse_moment(older_than, time.time()), format_time(time.time()))
    with writing_store() as store:
        pruned = prune(store, before, operator_name())
    emit([pruned])
    say(f"removed {pruned.records} records and {pruned.journals} journals from before {before[:19]}Z")
