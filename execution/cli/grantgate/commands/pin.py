import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from daemon_runtime.admin import pins
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.progress import report_progress
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.mcp.config import Config
from daemon_runtime.mcp.pin_changes import forget_changes
from grantgate.progress_bar import clear_progress, showing_progress
from grantgate.shell import (
    PATH,
    emit,
    json_option,
    note,
    print_listing,
    print_table,
    reading_store,
    say,
    writing_store,
)


@click.command()
@click.option("--mcp-config", "config", metavar="FILE", type=PATH, help="The servers to pin.")
@click.option("--server", "only", metavar="NAME", multiple=True, help="Pin only this server. May be repeated.")
@click.option("--accept", metavar="CODE", help="Approve exactly the changes that an earlier run showed.")
@click.option("--yes", "-y", is_flag=True, help="Approve whatever has changed.")
@click.option("--dry-run", is_flag=True, help="Show the diff, and pin nothing.")
@click.option("--list", "show", is_flag=True, help="List the pinned servers.")
@click.option("--remove", metavar="NAME", help="Remove a server's pin.")
@json_option
@showing_progress()
def app(
    config: Path | None,
    only: tuple[str, ...],
    accept: str | None,
    yes: bool,
    dry_run: bool,
    show: bool,
    remove: str | None,
    as_json: bool,
) -> None:
    """Record servers' tools. From then on, one that changes or appears is hidden and denied until you pin again.

    Exits 0 if every server is pinned as it now is, 1 if one is not, and 2 if one could not be asked.
    """
    if [config is not None, show, remove is not None].count(True) != 1:
        raise InputError(
            "there is nothing, or too much, to do; give one of --mcp-config FILE, --list and --remove NAME"
        )
    if config:
        sys.exit(_pin(config, only, accept, yes, dry_run, as_json))
    if show:
        _list()
    elif dry_run:
        raise InputError("--dry-run goes with --mcp-config; leave it out to remove the pin")
    else:
        with writing_store() as store:
            pins.remove_pin(store, str(remove))
        note(f"`{remove}` is no longer pinned, so its tools may change unnoticed.")


def _list() -> None:
    with reading_store() as store:
        found = pins.list_pins(store)
    rows = [
        {"mcp_server": server, "tools": len(it.digests)}
        | {field: it.entity.snapshot.get(field) for field in ("pinned_by", "pinned_at")}
        for server, it in sorted(found.items())
    ]
    if_none = "No server is pinned. Pin them with `grantgate pin --mcp-config FILE`."
    print_listing(rows, ["server", "tools", "pinned by", "pinned at"], if_none=if_none)


def _pin(config: Path, only: Sequence[str], accept: str | None, yes: bool, dry_run: bool, as_json: bool) -> int:
    with reading_store() if dry_run else writing_store() as store:
        reviews, failures = _review(config, only, pins.list_pins(store))
        _print_diffs(reviews, dry_run)
        changed = [it for it in reviews if it.needs_approval]
        code = pins.approval_code(changed)
        approved = (
            bool(changed)
            and not dry_run
            and (yes or (accept.strip() == code if accept else not as_json and _confirm()))
        )
        new = [it for it in reviews if not dry_run and (it.pin is None or (approved and it.changes))]
        pins.store_pins(store, new, operator_name())
        for it in reviews:
            if not dry_run and not it.changes:
                forget_changes(store.location.home, it.server)
    actions = {it.server: "unchanged" if it.pin and not it.changes else "not pinned" for it in reviews}
    actions |= {it.server: "pinned" for it in new}
    emit(
        {"mcp_server": it.server, "action": actions[it.server], "tools": len(it.definitions), "changes": it.changes}
        | {"accept": code if it.needs_approval and not approved else None}
        for it in reviews
    )
    rows = ([it.server, actions[it.server], len(it.definitions), len(it.changes)] for it in reviews)
    print_table(["server", "action", "tools", "changes"], rows)
    if changed and not approved:
        mismatch = "That code is for other changes. " if accept and accept.strip() != code else ""
        note(f"{mismatch}New and changed tools stay denied. To approve these, run this again with `--accept {code}`.")
    for failure in failures:
        note(f"grantgate: {failure}")
    return 2 if failures else int("not pinned" in actions.values())


def _review(
    config: Path, only: Sequence[str], pinned: dict[str, pins.Pin]
) -> tuple[list[pins.PinReview], list[GrantgateError]]:
    from daemon_runtime.dispatch.sandbox.listing import confined
    from daemon_runtime.mcp.list_tools import list_config  # loads the SDK

    read = Config(config)
    names = [*read.servers, *read.ungated]
    for name in only:
        if name not in names:
            raise InputError(f"{config} has no server `{name}` switched on{suggestion(name, names)}; correct --server")
    if not names:
        raise InputError(f"{config} has no server that is switched on; add one")
    reviews, failures = [], []
    report_progress("Asking the servers")
    for name, listed in list_config(read, os.environ, only or None, confined).items():
        try:
            if isinstance(listed, GrantgateError):
                raise listed
            reviews.append(pins.review(name, listed, pinned.get(name)))
        except GrantgateError as error:
            failures.append(error)
    return reviews, failures


def _print_diffs(reviews: Sequence[pins.PinReview], first_too: bool) -> None:
    for it in reviews:
        for change in it.changes if it.pin or first_too else ():
            say(f"{change.change}: {it.server}:{change.tool}")
            for line in change.diff():
                say(f"  {line}")
            say()


def _confirm() -> bool:
    clear_progress()
    sys.stdout.flush()
    # Only someone who has the diff in front of them can approve it.
    return sys.stdin.isatty() and sys.stdout.isatty() and click.confirm("Pin these changes?", err=True)
