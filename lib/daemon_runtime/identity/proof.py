"""Checks the proof of a caller that needs one: a run token, or else a key file in the home. Never runs gpg."""

import time

from msgspec.structs import replace

from daemon_runtime.base.errors import InputError
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim
from daemon_runtime.identity.key_files import key_paths, load_key
from daemon_runtime.identity.key_states import TRUST_REMEDY, Key, KeyStates, preferred, read_key_states
from daemon_runtime.identity.tokens import RunToken
from daemon_runtime.identity.trust_database import LOCK
from daemon_runtime.policy.grant import key_holder
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.entity_table import EntityTable, holder_of
from daemon_runtime.store.protocol import ENFORCED_FLAG, GRANT, KEY

_CODES = {"revoked": "key_revoked", "pending": "key_pending", "unverified": "key_unverified"}
# A statement reaches the table a moment before its verdict. To wait for that beats denying a good call.
_WAIT_FOR_WORKER_SECONDS = 1.0
_WAIT_FOR_VERDICT_SECONDS = 5.0
_POLL_SECONDS = 0.01


class _Unproved(Exception):
    def __init__(self, code: str, reason: str, thumbprint: str | None = None) -> None:
        self.code, self.reason, self.thumbprint = code, reason, thumbprint


def prove(claim: Claim, named: Identity, home: Home, table: EntityTable) -> Identity:
    """`named` is the identity that the claim would have on its word."""
    started = busy_at = time.monotonic()
    while True:
        try:
            return _prove(claim, named, home, table)
        except _Unproved as unproved:
            code, reason, thumbprint = unproved.code, unproved.reason, unproved.thumbprint
        now, is_pending = time.monotonic(), code == _CODES["pending"]
        if is_pending and home.is_locked(LOCK):
            busy_at = now
        if not is_pending or now > min(busy_at + _WAIT_FOR_WORKER_SECONDS, started + _WAIT_FOR_VERDICT_SECONDS):
            return replace(named, refusal=reason, refusal_code=code, thumbprint=thumbprint)
        time.sleep(_POLL_SECONDS)


def _prove(claim: Claim, named: Identity, home: Home, table: EntityTable) -> Identity:
    token = RunToken.parse(claim.token) if claim.token else None
    if claim.token and token is None:
        raise _bad_token("is not an ES256 run token")
    if claim.token_only and token is None:
        raise _Unproved("bad_token", "this caller needs a run token; send one that is signed with the agent's key")
    subject = token.claims.sub if token else claim.subject or ""
    found = read_key_states(home, table, subject)
    if token:
        key = _token_key(token, claim, found)
        claims = token.claims
        named = replace(
            named,
            subject=subject,
            grant_id=claims.grant_id,
            run_id=claims.run_id,
            operator=claims.operator or named.operator,
            only=claims.only or named.only,
            expires_at=claims.exp,
        )
    elif found.keys:
        key = _own_key(claim, found, home, table)
    elif key_paths(home, subject) or any(fault.entity.entity_type == KEY for fault in found.faults):
        raise _no_key(subject, found)
    else:
        return named  # All that named the subject was a revocation that nobody trusted had signed.
    assert key.binding is not None
    return replace(
        named,
        thumbprint=key.thumbprint,
        issuer=key.binding.issuer,
        expires_at=min(named.expires_at, key.expires_at),
        other_keys=_with_policy([other for other in found.keys if other is not key], table),
    )


def _with_policy(keys: list[Key], table: EntityTable) -> tuple[str, ...]:
    """Only those that a grant or a mark names: each record hashes the identity, and old keys pile up."""
    holders = {key_holder(key.thumbprint): key.thumbprint for key in keys}
    named = {holder_of(kind, it.snapshot) for kind in (GRANT, ENFORCED_FLAG) for it in table.held_by(kind, *holders)}
    return tuple(thumbprint for holder, thumbprint in holders.items() if holder in named)


def _token_key(token: RunToken, claim: Claim, found: KeyStates) -> Key:
    claims = token.claims
    if claim.subject not in (None, claims.sub):
        raise _bad_token(f"is not one of {claim.subject}")
    if not found.keys:
        raise _no_key(claims.sub, found)
    key = next((key for key in found.keys if key.thumbprint == token.thumbprint), None)
    if key and key.binding is None:
        raise _unusable(key, is_held=False)
    if not (key and key.binding and key.binding.public_key.signed(token.text)):
        raise _bad_token(f"is not signed with a key of {claims.sub}")
    if key.state != "active":
        raise _unusable(key, is_held=True)
    if time.time() >= claims.exp:
        raise _bad_token("has expired")
    # Naming one grant can lift the cap that another sets, so the choice is the signer's.
    if claim.grant_id not in (None, claims.grant_id):
        raise _bad_token("is for another GRANT_ID")
    if claim.only and claims.only and claim.only != claims.only:
        raise _bad_token("is for another --only")
    return key


def _own_key(claim: Claim, found: KeyStates, home: Home, table: EntityTable) -> Key:
    subject = found.keys[0].subject
    paths = key_paths(home, subject)
    held = [key for key in found.keys if claim.assumed or key.thumbprint in paths]
    key = preferred(held or found.keys, table, claim.grant_id)
    if key.state != "active":
        raise _unusable(key, is_held=bool(held))
    if not held:
        raise _Unproved(
            "no_proof",
            f"{subject} has a key, so its name is not enough; start it with `grantgate dispatch`,"
            " or bring its key file to this home with `grantgate key import FILE`",
        )
    if not claim.assumed:
        try:
            load_key(paths[key.thumbprint])
        except InputError as error:
            raise _Unproved("no_proof", str(error)) from None
    return key


def _bad_token(clause: str) -> _Unproved:
    return _Unproved("bad_token", f"the run token {clause}; dispatch the agent again")


def _unusable(key: Key, *, is_held: bool) -> _Unproved:
    """The record names the key only if the caller has it."""
    reason = f"the key {key.thumbprint} of {key.subject} is not accepted: {key.problem}"
    return _Unproved(_CODES[key.state], reason, key.thumbprint if is_held else None)


def _no_key(subject: str, found: KeyStates) -> _Unproved:
    fault = next((fault for fault in found.faults if fault.entity.entity_type == KEY), None)
    if fault:
        return _Unproved("key_unverified", f"the key of {subject} is not accepted: {fault.problem}; {TRUST_REMEDY}")
    remedy = "run `grantgate key mint`, or `grantgate key import FILE --sign-with FINGERPRINT`"
    return _Unproved("key_unverified", f"the store binds no key to {subject}; {remedy}")
