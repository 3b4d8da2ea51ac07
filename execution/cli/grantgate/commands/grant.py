import time
from typing import Annotated, Any

import typer

from daemon_runtime.admin.grants.registry import StoredGrant, apply_grants, find_grants, list_grants, set_status
from daemon_runtime.admin.grants.validation import read_grants
from daemon_runtime.admin.usage import usages_of
from daemon_runtime.base import exact_json
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.policy.grant import Status
from grantgate.shell import JsonFlag, emit, hint, new_app, print_listing, print_table, reading_store, say, writing_store

app = new_app("Say what each agent may do. A change binds the agent's very next call.", group=True)

Name = Annotated[
    str, typer.Argument(metavar="ID_OR_SUBJECT", help="One grant's id, or a subject for all of its grants.")
]
Reason = Annotated[str, typer.Option(help="Why; kept with the grant.")]


def _as_json(stored: StoredGrant) -> dict[str, Any]:
    grant = stored.grant
    return stored.entity.snapshot | {
        "grant_id": grant.grant_id,
        "match_sub": grant.match_sub,
        "status": grant.status,
        "state": grant.state(time.time()),
        "mode": stored.mode,
        "capabilities": [capability.entry for capability in grant.capabilities],
        "problems": _problems(stored),
    }


def _problems(stored: StoredGrant) -> list[str]:
    entries = (f"{entry.op}: {entry.problem}" for entry in stored.grant.capabilities if entry.problem)
    return [*filter(None, [stored.grant.problem]), *entries]


def _row(stored: StoredGrant) -> list[object]:
    grant = stored.grant
    return [grant.holder, grant.state(time.time()), stored.mode, len(grant.capabilities), grant.grant_id]


_HEADINGS = ["subject", "state", "mode", "capabilities", "grant id"]
_SHOWN = "grant_id match_sub match_iss match_thumbprint label state status_reason mode expires_at".split()  # noqa: SIM905


@app.command()
def apply(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="JSON or YAML: one grant or a list. - is standard input.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Create or update grants from a file, all or none."""
    grants = read_grants(file)
    with writing_store() as store:
        results = apply_grants(store, grants)
    emit(_as_json(result.stored) | {"action": result.action} for result in results)
    print_table(["action", *_HEADINGS], ([result.action, *_row(result.stored)] for result in results))
    if any(result.stored.mode == "permissive" for result in results):
        hint("A permissive agent may call any tool. List its tools, or set `enforcement: enforced`.")


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List every grant, with its state and its agent's mode."""
    with reading_store() as store:
        grants = sorted(list_grants(store), key=lambda stored: stored.grant.holder)
    if_none = "There are no grants, so every agent is permissive. Add one with `grantgate grant apply FILE`."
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
        if stored.grant.recipients:
            say(f"{'recipients:':<18}{', '.join(stored.grant.recipients)}")
        for problem in fields["problems"]:
            say(f"{'problem:':<18}{problem}")
        say()
        terms = (
            (it.op, {key: value for key, value in it.entry.items() if key != "op"}) for it in stored.grant.capabilities
        )
        cells = [[op, exact_json.encode(rest).decode() if rest else None] for op, rest in terms]
        print_table(["capability", "terms"], cells)
        if usage:
            say()
            rows = ([it.op, it.limit, "in each run" if it.used is None else f"{it.used:f}"] for it in usage)
            print_table(["capability", "limit", "used"], rows)


def _set(name: str, status: Status, verb: str, reason: str) -> None:
    with writing_store() as store:
        grants = set_status(store, name, status, reason or f"{verb} by {operator_name()}")
    print_listing(grants, _HEADINGS, _row, _as_json)


@app.command()
def suspend(name: Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """Deny all of an agent's calls until it is restored."""
    _set(name, "suspended", "suspended", reason)


@app.command()
def restore(name: Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """Make a suspended grant active again."""
    _set(name, "active", "restored", reason)


@app.command()
def revoke(name: Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """End a grant for good."""
    _set(name, "revoked", "revoked", reason)
