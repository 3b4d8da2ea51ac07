import os
import time
from math import inf
from pathlib import Path
from typing import Any

import click

from daemon_runtime.admin.keys import registry, trust
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import format_time, parse_duration
from daemon_runtime.gate.only import only_text
from daemon_runtime.identity.claim import new_run_id, operator_name
from daemon_runtime.identity.key_files import PrivateKey, key_paths
from daemon_runtime.identity.key_states import Fault, Key
from daemon_runtime.identity.statements import Signed
from daemon_runtime.identity.tokens import issue_run_token
from daemon_runtime.policy.subject import checked_subject
from daemon_runtime.store.location import StoreLocation, locate
from grantgate.shell import (
    PATH,
    Commands,
    emit,
    json_option,
    note,
    print_listing,
    reading_store,
    refuse_inside_agent,
    say,
    writing_store,
)

app = Commands(help="Bind agents to keys, and revoke those keys for good. Needs GnuPG.")

_issuer_option = click.option(
    "--issuer", help="What a grant's match_iss is compared with. By default, that of the subject's grant."
)


def _local() -> StoreLocation:
    """For changes to the home alone, which need no store credentials."""
    refuse_inside_agent()
    return locate(os.environ)


def _print_operators(location: StoreLocation) -> None:
    rows = [
        {
            "fingerprint": signer.fingerprint,
            "state": signer.state(time.time()),
            "expires_at": None if signer.expires_at == inf else format_time(signer.expires_at).replace(".000000", ""),
            "name": signer.name,
        }
        for signer in trust.trusted(location)
    ]
    if_none = "This host trusts no operator. Pin one with `grantgate key trust PUBKEY_FILE`."
    print_listing(rows, ["trusted operator key", "state", "expires", "name"], if_none=if_none)


@app.command("trust")
@click.argument("file", metavar="PUBKEY_FILE", help="From `gpg --export`, or a revocation certificate. - is stdin.")
@json_option
def trust_(file: str, as_json: bool) -> None:
    """Accept an operator's signatures on this host, or learn that its key was extended or revoked."""
    location = _local()
    trust.trust(location, file)
    _print_operators(location)


@app.command()
@click.argument("fingerprint", metavar="FPR")
@json_option
def distrust(fingerprint: str, as_json: bool) -> None:
    """Stop accepting an operator's signatures on this host. Its revocations stand."""
    location = _local()
    trust.distrust(location, fingerprint)
    _print_operators(location)


@app.command()
@json_option
def operators(as_json: bool) -> None:
    """List the operator keys that this host trusts."""
    _print_operators(locate(os.environ))


def _print_new(key: PrivateKey, issuer: str | None, path: Path) -> None:
    fields = {"agent_sub": key.sub, "thumbprint": key.public.thumbprint, "issuer": issuer, "key_file": str(path)}
    emit([fields])
    for name, value in fields.items():
        if value:
            say(f"{name + ':':<12}{value}")


def _bind(key: PrivateKey, sign_with: str, issuer: str | None) -> None:
    from daemon_runtime.admin.keys.minting import bind

    with writing_store() as store:
        binding, path = bind(store, key, sign_with, issuer)
        keys = [it for it in registry.local_keys(store.location, key.sub).keys if it.state == "active"]
    _print_new(key, binding.issuer, path)
    for older in (it.thumbprint for it in keys if it.thumbprint != binding.thumbprint):
        note(f"The older key works until you run `grantgate key revoke {older} --sign-with FPR`.")


@app.command()
@click.argument("subject", metavar="SUB")
@click.option("--sign-with", metavar="FPR", required=True, help="Your OpenPGP key, as `gpg --local-user` takes it.")
@_issuer_option
@json_option
def mint(subject: str, sign_with: str, issuer: str | None, as_json: bool) -> None:
    """Make a key for an agent. From then on its name is not enough. Its older keys go on working."""
    from daemon_runtime.admin.keys.minting import new_key

    _bind(new_key(subject), sign_with, issuer)


@app.command("import")
@click.argument("file", help="NAME.jwk.json, or NAME.json with the key as PEM.")
@click.option("--sign-with", metavar="FPR", help="Your OpenPGP key, as `gpg --local-user` takes it.")
@_issuer_option
@json_option
def import_(file: str, sign_with: str | None, issuer: str | None, as_json: bool) -> None:
    """Copy an existing key file into the home. With --sign-with, also bind it to its subject."""
    from daemon_runtime.admin.keys.minting import install, read_key_file

    key = read_key_file(file)
    if sign_with is not None:
        _bind(key, sign_with, issuer)
    elif issuer is not None:
        raise InputError("an issuer counts only when it is signed; add --sign-with")
    else:
        _print_new(key, None, install(_local(), key))
        note("The key works only where the store binds it. If it does not yet, run this again with --sign-with.")


@app.command()
@click.argument("subject", metavar="SUB")
@click.option("--lifetime", default="1h", show_default=True, help="How long it works, such as 10m or 8h.")
@click.option("--grant-id", metavar="ID", help="Tie the run to this grant.")
@click.option("--operator", metavar="NAME", help="Whom the run is for; you by default.")
@click.option("--run-id", metavar="ID", help="By default, a new one.")
@click.option("--only", metavar="FILE", help="Narrow the run to this file's capabilities.")
def token(
    subject: str, lifetime: str, grant_id: str | None, operator: str | None, run_id: str | None, only: str | None
) -> None:
    """Print a run token, for the gateway or GRANTGATE_RUN_TOKEN. Needs the subject's key file in this home."""
    location, subject = _local(), checked_subject(subject)
    if (seconds := parse_duration(lifetime)) <= 0:
        raise InputError("a token that lasts no time is of no use; give a longer --lifetime")
    paths = key_paths(location.home, subject)
    if paths.keys() <= {
        key.thumbprint for key in registry.local_keys(location, subject).keys if key.state == "revoked"
    }:
        raise InputError(f"this home has no usable key of `{subject}`; run `grantgate key mint` or `key import`")
    run_id, operator = run_id or new_run_id(), operator or operator_name()
    print(
        issue_run_token(
            location.home,
            subject,
            grant_id=grant_id,
            run_id=run_id,
            lifetime=seconds,
            operator=operator,
            only=only_text(only) if only else None,
        )
    )


def _print_revocations(revocations: list[Signed], action: str) -> None:
    rows = [
        {"action": action, "agent_sub": it.statement.agent_sub, "thumbprint": it.statement.thumbprint}
        for it in revocations
    ]
    if_none = "Nothing to do: the store holds every such revocation already."
    print_listing(rows, ["action", "subject", "thumbprint"], if_none=if_none)


# One thumbprint in 64 starts with a dash.
@app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("name", metavar="SUB_OR_THUMBPRINT", help="One key, or all of a subject's.")
@click.option("--sign-with", metavar="FPR", required=True, help="Your OpenPGP key, as `gpg --local-user` takes it.")
@click.option("--reason", default="", help="Why; it is signed too.")
@click.option("--out", metavar="FILE", type=PATH, help="Revoke nothing yet: write the statement for `key publish`.")
@json_option
def revoke(name: str, sign_with: str, reason: str, out: Path | None, as_json: bool) -> None:
    """Kill a key on every host, for good."""
    with writing_store() as store:
        revocations = registry.sign_revocations(store.location.home, registry.list_keys(store), name, sign_with, reason)
        if out is None:
            registry.publish(store, revocations)
        elif revocations:
            registry.write_revocations(out, revocations)
        else:
            raise InputError(f"`{name}` is revoked already, so {out} was not written; see `grantgate key list`")
    _print_revocations(revocations, "prepared" if out else "revoked")
    if out:
        note(f"Nothing is revoked until someone runs `grantgate key publish {out}`.")


@app.command()
@click.argument("file", metavar="[FILE]", required=False, help="From `key revoke --out`.")
@json_option
def publish(file: str | None, as_json: bool) -> None:
    """Store revocations that were signed earlier: those in FILE, or else those that the store has lost."""
    with writing_store() as store:
        if file:
            revocations = registry.read_revocations(store.location.home, file)
        else:
            revocations = [Signed.parse(it.text, it.signature) for it in registry.list_keys(store).lost]
        registry.publish(store, revocations)
    _print_revocations(revocations, "published")
    if revocations and not trust.trusted(store.location):
        note("This host trusts no operator and checked no signature. Confirm with `key list` on a host that does.")


@app.command()
@click.argument("entity_id", metavar="ID", help="From `key list`.")
def discard(entity_id: str) -> None:
    """Delete a statement that is not accepted from the store."""
    with writing_store() as store:
        fault = registry.discard(store, entity_id)
    say(f"Deleted the {fault.entity.entity_type} {entity_id}: {fault.problem}.")


def _key_as_json(key: Key, location: StoreLocation) -> dict[str, Any]:
    path = key_paths(location.home, key.subject).get(key.thumbprint)
    return {
        "agent_sub": key.subject,
        "thumbprint": key.thumbprint,
        "state": key.state,
        "issuer": key.binding and key.binding.issuer,
        "created_at": key.binding and key.binding.created_at,
        "signed_by": key.signer and key.signer.root,
        "key_file": path and str(path),
        "revoked_at": key.revocation and key.revocation.created_at,
        "reason": key.revocation and key.revocation.reason,
        "problem": key.problem if key.state not in ("active", "revoked") else None,
    }


def _fault_as_json(fault: Fault) -> dict[str, Any]:
    entity = fault.entity
    return {
        "agent_sub": fault.subject,
        "thumbprint": str(entity.snapshot.get("thumbprint", "")),
        "state": "refused",
        "entity_type": entity.entity_type,
        "entity_id": entity.entity_id,
        "problem": f"{entity.entity_type}: {fault.advice}",
    }


@app.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List agents' keys with their state on this host, and every statement that is not accepted."""
    location = locate(os.environ)
    if location.has_credentials:
        with reading_store() as store:
            found = registry.list_keys(store)
    else:
        found = registry.local_keys(location)
    rows = [*(_key_as_json(key, location) for key in found.keys), *map(_fault_as_json, found.faults)]
    rows.sort(key=lambda row: row["agent_sub"])
    if_none = "There are no keys, so agents are taken at their word. Add one with `grantgate key mint SUB`."
    print_listing(rows, ["subject", "state", "thumbprint", "key file", "issuer", "note"], _cells, if_none=if_none)


def _cells(row: dict[str, Any]) -> list[object]:
    here = "here" if row.get("key_file") else None
    return [row["agent_sub"], row["state"], row["thumbprint"], here, row.get("issuer"), row["problem"] or row["reason"]]
