import sys
from contextlib import closing

import click

from daemon_runtime.audit.held import record_abandoned
from daemon_runtime.audit.progress import Progress
from daemon_runtime.audit.shipper import backlog, retry_set_aside, ship
from daemon_runtime.base.errors import StoreError
from daemon_runtime.sync.refresh import refresh
from daemon_runtime.sync.telemetry import wants_spans
from daemon_runtime.sync.telemetry.export import SpanExport
from grantgate.progress_bar import showing_progress
from grantgate.shell import emit, hint, json_option, note, reading_store, say

_MOST_SHOWN = 10


@click.command()
@click.option("--retry", is_flag=True, help="Offer the store the records that it refused before.")
@json_option
@showing_progress()
def app(retry: bool, as_json: bool) -> None:
    """Refresh this home's copy of the policy and ship its records, once. Exits with 1 if any record is left."""
    with reading_store() as store:
        home = store.location.home
        record_abandoned(home)
        try:
            refresh(store)
            shipped = ship(store) + (retry_set_aside(store) if retry else 0)
        except StoreError:
            if waiting := backlog(home):
                note(f"{waiting} records are safe in this home, and wait to be shipped.")
            raise
    waiting = backlog(home)
    with closing(Progress(home)) as progress:
        aside = progress.set_aside()
    emit([{"store": store.location.url, "shipped": shipped, "waiting": waiting, "set_aside": aside}])
    say(f"Read the policy from {store.location.url}. Shipped {shipped} records; {waiting} wait.")
    for row in aside[:_MOST_SHOWN]:
        hint(f"set aside: {row.call_id or 'no call'}, line {row.line + 1} of journal {row.chain_id}: {row.reason}")
    if aside:
        hint(f"{len(aside)} records were set aside; mend the cause, then run `grantgate sync --retry`.")
    if wants_spans(store.location.environ):
        with closing(SpanExport(home)) as export:
            say(f"Exported {export.run()} calls as spans.")
    sys.exit(1 if waiting or aside else 0)
