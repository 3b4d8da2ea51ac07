"""The state of each key, from the store's entities and this host's verdicts.

- A revocation with a good signature holds for ever, whatever becomes of its entity or its signer.
- A binding holds while its entity is in the store, unaltered, and its signer is pinned, in date and not revoked.
- A revocation that is not checked yet suspends its key.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from math import inf
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.home import Home
from daemon_runtime.identity.statements import UNTRUSTED, BadStatement, Binding, Revocation, Signed
from daemon_runtime.identity.trust_database import CheckedStatement, Signer, TrustDatabase
from daemon_runtime.policy.grant import AgentGrant, key_holder
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import GRANT, KEY, REVOCATION, Entity

KeyState = Literal["active", "pending", "unverified", "revoked"]  # best first
_SIGN_AGAIN = "sign the key again with `grantgate key import`, or run `grantgate key mint`"
TRUST_REMEDY = "pin the operator's public key with `grantgate key trust FILE`, or run `grantgate key mint`"


class Key(Struct, frozen=True, kw_only=True):
    subject: str
    thumbprint: str
    state: KeyState
    problem: str = ""
    """Why it is not active, with the remedy."""
    binding: Binding | None = None
    signer: Signer | None = None
    revocation: Revocation | None = None

    @property
    def expires_at(self) -> float:
        return self.signer.expires_at if self.signer else inf


class Fault(Struct, frozen=True):
    """An entity that is not accepted as it stands."""

    entity: Entity
    problem: str

    @property
    def subject(self) -> str:
        return str(self.entity.snapshot.get("agent_sub", ""))

    @property
    def advice(self) -> str:
        discard = f"remove it with `grantgate key discard {self.entity.entity_id}`"
        trust = (
            "pin an operator that you know with `grantgate key trust FILE`, or " if self.problem == UNTRUSTED else ""
        )
        return f"{self.problem}; {trust}{discard}"


class KeyStates(Struct, frozen=True):
    keys: list[Key]
    """Newest first."""
    faults: list[Fault]
    lost: list[CheckedStatement]
    """Revocations that this host honours and the store does not hold."""


def unchecked_statement(signed: Signed) -> CheckedStatement:
    about = signed.statement
    return CheckedStatement(
        signed.digest, signed.entity_type, about.agent_sub, about.thumbprint, signed.text, signed.signature
    )


def read_key_states(home: Home, table: EntityTable, subject: str | None = None) -> KeyStates:
    """Of all subjects, or of one."""
    entities = [
        entity
        for kind in (KEY, REVOCATION)
        for entity in (table.of_type(kind) if subject is None else table.held_by(kind, subject))
    ]
    with closing(TrustDatabase(home)) as database:
        found = key_states(entities, database.statements(subject), database.signers(), time.time())
    return replace(found, keys=[key for key in found.keys if subject in (None, key.subject)])


def preferred(keys: Sequence[Key], table: EntityTable, grant_id: str | None) -> Key:
    """Of one subject's keys, the one to use: an active one; one that a grant names; the newest."""
    active = [key for key in keys if key.state == "active"]
    if len(active) > 1:
        holders = [active[0].subject, *(key_holder(key.thumbprint) for key in active)]
        grants = map(AgentGrant.from_entity, table.held_by(GRANT, *holders))
        named = {it.match_thumbprint for it in grants if it.status == "active" and grant_id in (None, it.grant_id)}
        keys = [key for key in active if key.thumbprint in named] or active
    return max(keys, key=_preference)


def key_states(
    entities: Iterable[Entity], known: Iterable[CheckedStatement], signers: Mapping[str, Signer], now: float
) -> KeyStates:
    statements = {it.digest: it for it in known}
    stored, faults = set(), []
    for entity in entities:
        try:
            signed = Signed.from_fields(entity.entity_type, entity.snapshot)
            statement = statements.get(digest := signed.digest) or statements.setdefault(
                digest, unchecked_statement(signed)
            )
            if field := signed.altered_field(entity.snapshot):
                raise BadStatement(f"its `{field}` is not what was signed")
            stored.add(digest)
            if statement.verdict == "refused":
                raise BadStatement(statement.detail)
        except BadStatement as refusal:
            faults.append(Fault(entity, str(refusal)))
    keys: dict[tuple[str, str], Key] = {}
    revocations: dict[str, CheckedStatement] = {}
    for statement in statements.values():
        place = statement.subject, statement.thumbprint
        if statement.entity_type == KEY:
            key = _bound(statement, statement.digest in stored, signers, now)
            keys[place] = max(key, keys.get(place, key), key=_preference)
        elif statement.verdict != "refused":
            keys.setdefault(place, Key(subject=statement.subject, thumbprint=statement.thumbprint, state="unverified"))
            if statement.verdict == "signed" or statement.thumbprint not in revocations:
                revocations[statement.thumbprint] = statement
    ended = [
        _revoked(key, revocations[key.thumbprint]) if key.thumbprint in revocations else key for key in keys.values()
    ]
    in_store = (statements[digest] for digest in stored)
    published = {it.thumbprint for it in in_store if (it.entity_type, it.verdict) == (REVOCATION, "signed")}
    lost = [
        statement
        for statement in revocations.values()
        if statement.verdict == "signed" and statement.thumbprint not in published
    ]
    return KeyStates(sorted(ended, key=_created_at, reverse=True), faults, lost)


def _created_at(key: Key) -> str:
    return key.binding.created_at if key.binding else ""


def _preference(key: Key) -> tuple[int, str]:
    return -get_args(KeyState).index(key.state), _created_at(key)


def _unchecked(statement: CheckedStatement, what: str) -> tuple[KeyState, str]:
    if statement.detail:
        return "unverified", f"{what} cannot be checked: {statement.detail}, then run `grantgate sync`"
    return "pending", f"{what} is not checked yet; run `grantgate sync`"


def _bound(statement: CheckedStatement, is_stored: bool, signers: Mapping[str, Signer], now: float) -> Key:
    binding = Signed.parse(statement.text, statement.signature).statement
    assert isinstance(binding, Binding)
    signer = signers.get(statement.detail) if statement.verdict == "signed" else None
    state: KeyState = "unverified"
    if statement.verdict == "unchecked":
        state, problem = _unchecked(statement, "its signature")
    elif statement.verdict == "refused":
        problem = f"{statement.detail}; {TRUST_REMEDY}"
    elif signer is None:
        problem = f"its signer {statement.detail} is no longer trusted; {_SIGN_AGAIN}"
    elif signer.revoked:
        problem = f"its signer {signer.fingerprint} is revoked; {_SIGN_AGAIN}"
    elif now >= signer.expires_at:
        problem = f"its signer {signer.fingerprint} has expired; extend that key, and run `grantgate key trust` again"
    elif not is_stored:
        problem = f"its entity was altered or removed from the store; {_SIGN_AGAIN}"
    else:
        state, problem = "active", ""
    return Key(
        subject=statement.subject,
        thumbprint=statement.thumbprint,
        state=state,
        problem=problem,
        binding=binding,
        signer=signer,
    )


def _revoked(key: Key, statement: CheckedStatement) -> Key:
    if statement.verdict == "unchecked":
        state, problem = _unchecked(statement, "a revocation of it")
        return replace(key, state=state, problem=problem)
    revocation = Signed.parse(statement.text, statement.signature).statement
    assert isinstance(revocation, Revocation)
    problem = "it is revoked, and that is final; an operator must run `grantgate key mint`"
    return replace(key, state="revoked", problem=problem, revocation=revocation)
