import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal, TypeVar

import click
from msgspec.structs import replace

from daemon_runtime.audit.follower import Follower, TrailReader
from daemon_runtime.audit.held import record_abandoned
from daemon_runtime.audit.trail import read_journals, read_trail, tool_filter
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.progress import report_progress
from daemon_runtime.base.timestamps import format_time, parse_moment
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import StoreLocation, locate
from daemon_runtime.store.protocol import EntityStore, Record, RecordQuery
from grantgate.progress_bar import clear_progress, showing_progress
from grantgate.shell import (
    PATH,
    Commands,
    emit,
    json_option,
    note,
    print_listing,
    print_row,
    print_table,
    say,
    short_time,
    writing_store,
)

_TABLE_ROWS = 100
_HEADINGS = ["time (UTC)", "agent", "tool", "result", "outcome", "call", "detail"]
_FOLLOW_WIDTHS = [19, 24, 28, 7, 9, 24, 0]
_FOLLOW_SECONDS = 0.2
_MOST_PROCESSES = 8
_DEFAULT_RETENTION = "90d"

_local_option = click.option("--local", is_flag=True, help="Read this home's journals, and not the store.")
_Found = TypeVar("_Found")


def _moment(text: str | None) -> str | None:
    return None if text is None else parse_moment(text, time.time())


def _row(record: Record) -> list[object]:
    plain = record.get("decision") in ("granted", "permissive", "advisory")
    detail = [
        None if plain else record.get("reason"),
        record.get("args_summary") if record.get("result") == "allowed" else None,
    ]
    return [
        short_time(str(record.get("observed_at", ""))),
        record.get("agent_sub"),
        f"{record.get('mcp_server')}:{record.get('tool_name')}",
        record.get("result"),
        record.get("outcome"),
        record.get("call_id"),
        "  ".join(map(str, filter(None, detail))),
    ]


@click.group(cls=Commands, invoke_without_command=True)
@click.option("--agent", help="Only this subject's calls.")
@click.option("--operator", help="Only calls made for this operator.")
@click.option("--run", help="Only the calls of the run with this id.")
@click.option("--tool", help="Only this tool's calls: SERVER:TOOL, SERVER:* or TOOL.")
@click.option("--result", type=click.Choice(["allowed", "denied"], case_sensitive=False), help="Only these calls.")
@click.option("--since", help="From this time on: an age such as 2h, or an ISO date or time (UTC).")
@click.option("--until", help="Before this time.")
@click.option(
    "--limit", metavar="N", type=click.IntRange(0), help="Only the newest N; 0 for all. [default: 100; all with --json]"
)
@click.option("--follow", "-f", is_flag=True, help="Go on printing calls as they come and end.")
@_local_option
@json_option
@click.pass_context
@showing_progress()
def app(
    context: click.Context,
    agent: str | None,
    operator: str | None,
    run: str | None,
    tool: str | None,
    result: Literal["allowed", "denied"] | None,
    since: str | None,
    until: str | None,
    limit: int | None,
    follow: bool,
    local: bool,
    as_json: bool,
) -> None:
    """Show the record of calls, oldest first."""
    if subcommand := context.invoked_subcommand:
        # Or `audit --agent SUB prune` would remove every agent's records.
        if any(value not in (None, False) for value in context.params.values()):
            raise InputError(
                f"`audit {subcommand}` takes no option before its name; see `grantgate audit {subcommand} -h`"
            )
        return
    server, name = tool_filter(tool)
    query = RecordQuery(
        agent=agent, operator=operator, run=run, server=server, tool=name, result=result,
        since=_moment(since), until=_moment(until),
    )  # fmt: skip
    most = (0 if as_json else _TABLE_ROWS) if limit is None else limit
    location = locate(os.environ)
    follower = Follower(query, is_remote=location.is_remote)
    with ExitStack() as stack:
        read, records = _from_trail(stack, location, local, lambda _, read: (read, _newest(read, query, most)))
        if follow:
            clear_progress()
            print_row([heading.upper() for heading in _HEADINGS], _FOLLOW_WIDTHS)
            _print_at_once(follower.start(records))
            while True:
                time.sleep(5 * _FOLLOW_SECONDS if location.is_remote else _FOLLOW_SECONDS)
                _print_at_once(follower.poll(read))
        elif print_listing(records, _HEADINGS, _row, if_none="No recorded call matches.") == most != 0:
            note(f"These are the newest {most}; for more, pass --limit.")


def _from_trail(
    stack: ExitStack, location: StoreLocation, local: bool, find: Callable[[EntityStore | None, TrailReader], _Found]
) -> _Found:
    """From the store, or else from this home's journals."""
    record_abandoned(location.home)
    report_progress("Reading records")
    if not local:
        try:
            store = stack.enter_context(closing(open_location(location)))
            return find(store, partial(read_trail, store))
        except StoreError as error:
            note(f"Only this home's records are shown, because {error}")
    return find(None, partial(read_journals, location.home))


def _print_at_once(records: Iterator[Record]) -> None:
    for record in records:
        emit([record])
        print_row(_row(record), _FOLLOW_WIDTHS)
        sys.stdout.flush()


def _newest(read: TrailReader, query: RecordQuery, limit: int) -> Iterator[Record]:
    """Reads the first record now, so that a store that is down fails before anything is printed."""
    if limit:
        return reversed(list(read(replace(query, newest_first=True, limit=limit))))
    records = read(query)
    return chain(list(islice(records, 1)), records)


@app.command()
@click.argument("call_id", help="As `audit` lists it, or as a denial names it.")
@click.option("--arguments", metavar="FILE", type=PATH, help="A JSON file to compare with the arguments' digest.")
@click.option("--result", metavar="FILE", type=PATH, help="A JSON file to compare with the result's digest.")
@_local_option
@json_option
@showing_progress()
def show(call_id: str, arguments: Path | None, result: Path | None, local: bool, as_json: bool) -> None:
    """Tell one call's story: who, the policy as it stood, who approved, and the outcome. Exits 1 if a file differs."""
    from daemon_runtime.admin.story import find_call, has_digest, tell_story

    location = locate(os.environ)
    with ExitStack() as stack:
        story = _from_trail(stack, location, local, lambda store, read: tell_story(store, find_call(read, call_id)))
    files = {"arguments": ("args_digest", arguments), "result": ("result_digest", result)}
    matches = {
        part: has_digest(location.home, story.record, field, _contents(path))
        for part, (field, path) in files.items()
        if path
    }
    emit([{"record": story.record, "op": story.op, "policy": story.policy, "matches": matches}])
    compared = [(f"{part} file", "matches" if same else "does not match") for part, same in matches.items()]
    for line in (*story.lines, *compared):
        say("{:<15} {}".format(*line))
    sys.exit(not all(matches.values()))


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); name a JSON file") from None


@app.command("verify")
@click.option("--local", is_flag=True, help="Check the journals alone, and not the store's copy.")
@json_option
@showing_progress()
def verify_(local: bool, as_json: bool) -> None:
    """Find edited, removed or reordered records. Exits 1 if there are any."""
    from daemon_runtime.audit.verify import verify

    location = locate(os.environ)
    with ExitStack() as stack:
        store = None if local else stack.enter_context(closing(open_location(location)))
        report = verify(location.home, store, min(os.cpu_count() or 1, _MOST_PROCESSES))
    problems = report.problems
    emit([{"ok": not problems, "journals": report.journals, "records": report.records, "problems": problems}])
    print_table(["journal", "line", "problem"], ([it.chain_id, it.line, it.problem] for it in problems))
    if not problems:
        say(f"ok: {report.records} records in {report.journals} journals")
    sys.exit(bool(report.problems))


@app.command("prune")
@click.option("--older-than", default=_DEFAULT_RETENTION, show_default=True, help="An age such as 30d, or an ISO date.")
@json_option
@showing_progress()
def prune_(older_than: str, as_json: bool) -> None:
    """Remove old records from the store and this home. Records that are not shipped yet stay."""
    from daemon_runtime.admin.retention import prune
    from daemon_runtime.identity.claim import operator_name

    before = min(parse_moment(older_than, time.time()), format_time(time.time()))
    with writing_store() as store:
        pruned = prune(store, before, operator_name())
    emit([pruned])
    say(f"removed {pruned.records} records and {pruned.journals} journals from before {before[:19]}Z")
