"""Lists and revokes the keys in a store. Each change binds this host's next call."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from daemon_runtime.admin.history.writing import LONGEST_REASON, commit_policy
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.home import Home
from daemon_runtime.identity.key_files import write_new
from daemon_runtime.identity.key_states import Fault, KeyStates, read_key_states
from daemon_runtime.identity.statements import (
    MOST_CHARACTERS,
    UNTRUSTED,
    BadStatement,
    Revocation,
    Signed,
    Statement,
    text_of,
)
from daemon_runtime.identity.trust_database import TrustDatabase
from daemon_runtime.identity.verification import check_statements
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import REVOCATION, Change, EntityStore
from daemon_runtime.sync.refresh import refresh


def local_keys(location: StoreLocation, subject: str | None = None) -> KeyStates:
    """As the home last saw them."""
    with closing(EntityTable(location)) as table:
        check_statements(location.home, table)
        return (
            read_key_states(location.home, table, subject)
            if TrustDatabase.exists(location.home)
            else KeyStates([], [], [])
        )


def list_keys(store: EntityStore) -> KeyStates:
    refresh(store)
    return local_keys(store.location)


def sign_statements(home: Home, statements: Sequence[Statement], sign_with: str) -> list[Signed]:
    """Signs each, and sees that this host accepts it and that its signer is in good standing."""
    from daemon_runtime.identity import openpgp  # listing needs no gpg

    try:
        texts = [text_of(statement) for statement in statements]
    except UnicodeEncodeError:
        raise InputError("the reason or the issuer is not UTF-8 text; type it again") from None
    if any(len(text) > MOST_CHARACTERS for text in texts):
        raise InputError(f"a statement has at most {MOST_CHARACTERS} characters; shorten the reason or the issuer")
    with closing(TrustDatabase(home)) as database:
        roots, signers = database.roots(), database.signers()
    signed = []
    with openpgp.open_keyring(roots.values()) as keyring:
        for text in texts:
            signature = openpgp.sign(text, sign_with)
            try:
                state = signers[keyring.signer_of(text, signature)].state(time.time())
            except BadStatement as refusal:
                trust = "pin that key first: `gpg --armor --export FINGERPRINT | grantgate key trust -`"
                remedy = trust if str(refusal) == UNTRUSTED else "check `local-user` and `digest-algo` in gpg.conf"
                raise InputError(f"what `{sign_with}` signed is not accepted: {refusal}; {remedy}") from None
            if state != "active":
                raise InputError(f"`{sign_with}` is {state} on this host; sign with another key, or trust its update")
            signed.append(Signed.parse(text, signature))
    return signed


def sign_revocations(home: Home, found: KeyStates, name: str, sign_with: str, reason: str = "") -> list[Signed]:
    """For one key by thumbprint, or for all of a subject's. Keys that the store shows as revoked are left out."""
    # A forged binding must not get another agent's key revoked along with this subject's.
    vouched = {key.thumbprint for key in found.keys if key.signer}
    chosen = [
        key
        for key in found.keys
        if name.strip() in (key.subject, key.thumbprint) and (key.signer or key.thumbprint not in vouched)
    ]
    if not chosen:
        hint = suggestion(name, {key.subject for key in found.keys})
        raise InputError(f"no key has the subject or thumbprint `{name}`{hint}; see `grantgate key list`")
    lost, now = {statement.thumbprint for statement in found.lost}, format_time(time.time())
    statements = [
        Revocation(agent_sub=key.subject, thumbprint=key.thumbprint, reason=reason.strip() or None, created_at=now)
        for key in chosen
        if key.state != "revoked" or key.thumbprint in lost
    ]
    return sign_statements(home, statements, sign_with) if statements else []


def publish(store: EntityStore, revocations: Sequence[Signed]) -> None:
    if revocations:
        changes = [Change(REVOCATION, signed.fields()) for signed in revocations]
        reasons = dict.fromkeys(str(change.fields.get("reason") or "") for change in changes)
        commit_policy(store, changes, "key revoke", "; ".join(reasons)[:LONGEST_REASON], urgent=True)


def write_revocations(path: Path, revocations: Sequence[Signed]) -> None:
    try:
        write_new(path, [{"statement": signed.text, "signature": signed.signature} for signed in revocations])
    except FileExistsError:
        raise InputError(f"{path} exists already; choose another name") from None
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); choose another folder") from None


def read_revocations(home: Home, path: str | Path) -> list[Signed]:
    """What `write_revocations` wrote. Signatures are checked unless this host trusts nobody, and so cannot tell."""
    from daemon_runtime.base.documents import Document
    from daemon_runtime.identity.openpgp import open_keyring

    items = [item for value in Document.read(path).values for item in (value if isinstance(value, list) else [value])]
    remedy = "make the file with `grantgate key revoke --out FILE`"
    if not items or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{path} holds no revocation; {remedy}")
    with closing(TrustDatabase(home)) as database:
        roots = database.roots()
    try:
        revocations = [Signed.from_fields(REVOCATION, item) for item in items]
        if roots:
            with open_keyring(roots.values()) as keyring:
                for signed in revocations:
                    keyring.signer_of(signed.text, signed.signature)
    except BadStatement as refusal:
        raise InputError(f"{path} is not accepted: {refusal}; {remedy}, signing with a trusted key") from None
    return revocations


def discard(store: EntityStore, entity_id: str) -> Fault:
    """Deletes an entity that is not accepted, and no other."""
    fault = next((it for it in list_keys(store).faults if it.entity.entity_id == entity_id.strip()), None)
    if fault is None:
        raise InputError(f"`{entity_id}` is not a refused statement; take an id from `grantgate key list`")
    commit_policy(store, [], "key discard", removed=[fault.entity])
    return fault
