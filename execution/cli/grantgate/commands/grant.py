import time
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, Any

import typer

from daemon_runtime.admin.grants.registry import (
    StoredGrant,
    apply_grants,
    delete_grants,
    find_grants,
    list_grants,
    set_status,
)
from daemon_runtime.admin.grants.validation import read_grants
from daemon_runtime.admin.usage import usages_of
from daemon_runtime.base import exact_json
from daemon_runtime.gate.agents import default_ended
from daemon_runtime.policy.grant import Status
from daemon_runtime.policy.role import Role
from daemon_runtime.store.entity_table import EntityTable
from grantgate.shell import (
    JsonFlag,
    Reason,
    emit,
    hint,
    new_app,
    note,
    print_listing,
    print_table,
    reading_store,
    say,
    writing_store,
)

app = new_app("Say what each agent may do. A change binds the agent's very next call.", group=True)

Name = Annotated[
    str, typer.Argument(metavar="ID_OR_SUBJECT", help="One grant's id, or a subject for all of its grants.")
]


def _as_json(stored: StoredGrant) -> dict[str, Any]:
    grant = stored.grant
    return stored.entity.snapshot | {
        "grant_id": grant.grant_id,
        "match_sub": grant.match_sub,
        "status": grant.status,
        "state": grant.state(time.time()),
        "mode": stored.mode,
        "capabilities": [capability.entry for capability in grant.capabilities],
        "problems": stored.problems,
    }


def _row(stored: StoredGrant) -> list[object]:
    grant = stored.grant
    return [grant.holder, grant.state(time.time()), stored.mode, len(stored.capabilities), grant.grant_id]


_HEADINGS = ["subject", "state", "mode", "capabilities", "grant id"]
_SHOWN = "grant_id match_sub match_iss match_thumbprint label state status_reason mode expires_at".split()  # noqa: SIM905


@app.command()
def apply(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="JSON or YAML: one grant or role, or a list. - is standard input.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Create or update grants and roles from a file, all or none."""
    grants = read_grants(file)
    with writing_store() as store:
        results = apply_grants(store, grants)
    roles = [(it.action, it.stored) for it in results if isinstance(it.stored, Role)]
    applied = [(it.action, it.stored) for it in results if isinstance(it.stored, StoredGrant)]
    emit({**role.fields, "action": action} for action, role in roles)
    emit(_as_json(stored) | {"action": action} for action, stored in applied)
    print_table(
        ["action", "role", "capabilities"], ([it, role.name, len(role.permissions.capabilities)] for it, role in roles)
    )
    print_table(["action", *_HEADINGS], ([action, *_row(stored)] for action, stored in applied))
    for _, stored in applied:
        for problem in stored.problems:
            note(f"warning: {stored.agent.subject} is denied, since {problem}")
    if any(stored.mode == "permissive" for _, stored in applied):
        hint("A permissive agent may call any tool. List its tools, or set `enforcement: enforced`.")


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List every grant, with its state and its agent's mode."""
    with reading_store() as store:
        grants = sorted(list_grants(store), key=lambda stored: stored.grant.holder)
    with closing(EntityTable(store.location)) as table:
        fate = "denied" if default_ended(table) else "permissive"
    if_none = f"There are no grants, so every agent is {fate}. Add one with `grantgate grant apply FILE`."
    print_listing(grants, _HEADINGS, _row, _as_json, if_none)


@app.command()
def show(name: Name, as_json: JsonFlag = False) -> None:
    """Show a grant in full, with how much of each limit is used."""
    with reading_store() as store:
        grants = find_grants(store, name)
    usages = usages_of(store.location, grants)
    for index, stored in enumerate(grants):
        usage, fields = usages[stored.grant.grant_id], _as_json(stored)
        emit([fields | {"usage": usage}])
        if index:
            say()
        for key in _SHOWN:
            if fields.get(key):
                say(f"{key + ':':<18}{fields[key]}")
        for key in ("roles", "recipients", "hosts", "env", "files"):
            if key in fields:
                say(f"{key + ':':<18}{exact_json.encode(fields[key]).decode()}")
        for problem in fields["problems"]:
            say(f"{'problem:':<18}{problem}")
        say()
        print_table(["effect", "op", "from", "terms"], _entry_rows(stored))
        if usage:
            say()
            rows = ([it.op, it.limit, "in each run" if it.used is None else f"{it.used:f}"] for it in usage)
            print_table(["capability", "limit", "used"], rows)


def _entry_rows(stored: StoredGrant) -> Iterator[list[object]]:
    roles = (stored.agent.roles[name] for name in stored.grant.roles if name in stored.agent.roles)
    for source, permissions in [(None, stored.grant.permissions), *((role.name, role.permissions) for role in roles)]:
        for effect, entries in (("allow", permissions.capabilities), ("deny", permissions.deny)):
            for it in entries:
                terms = {key: value for key, value in it.entry.items() if key != "op"}
                yield [effect, it.op, source, exact_json.encode(terms).decode() if terms else None]


def _set(name: str, status: Status, reason: str) -> None:
    with writing_store() as store:
        grants = set_status(store, name, status, reason)
    print_listing(grants, _HEADINGS, _row, _as_json)


@app.command()
def suspend(name: Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """Deny all of an agent's calls until it is restored."""
    _set(name, "suspended", reason)


@app.command()
def restore(name: Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """Make a suspended grant active again."""
    _set(name, "active", reason)


@app.command()
def revoke(name: Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """End a grant for good."""
    _set(name, "revoked", reason)


@app.command()
def delete(name: Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """Remove an ended grant, and with it what it still restricts."""
    with writing_store() as store:
        print_listing(delete_grants(store, name, reason), _HEADINGS, _row, _as_json)
