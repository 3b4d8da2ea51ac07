"""Turns a claim into an identity. Where no key is involved, this loads none of the code for keys."""

from contextlib import closing

from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim
from daemon_runtime.identity.key_files import key_paths
from daemon_runtime.identity.trust_database import TrustDatabase
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import KEY, REVOCATION


def identify(claim: Claim, home: Home, table: EntityTable) -> Identity:
    """Called when a gate starts and whenever the policy changes; never once a call."""
    named = Identity(
        subject=claim.subject,
        operator=claim.operator,
        grant_id=claim.grant_id,
        run_id=claim.run_id or "",
        only=claim.only,
        refusal=claim.conflict,
    )
    if claim.conflict or not (claim.token or claim.token_only or _may_have_key(claim.subject, home, table)):
        return named
    from daemon_runtime.identity.proof import prove

    return prove(claim, named, home, table)


def _may_have_key(subject: str | None, home: Home, table: EntityTable) -> bool:
    if not subject:
        return False
    if key_paths(home, subject) or table.held_by(KEY, subject) or table.held_by(REVOCATION, subject):
        return True
    if not TrustDatabase.exists(home):
        return False
    with closing(TrustDatabase(home)) as database:
        return database.knows(subject)


def check_statements(home: Home, table: EntityTable) -> None:
    """Called after each refresh and each write of policy, away from the path of a call."""
    if TrustDatabase.exists(home) or table.digest_of(KEY, REVOCATION):
        from daemon_runtime.identity.check_signatures import check_new_statements

        check_new_statements(home, table)
