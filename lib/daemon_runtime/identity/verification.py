"""Turns a claim into an identity."""

from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.entity_table import EntityTable


def identify(claim: Claim, home: Home, table: EntityTable) -> Identity:
    """Called when a gate starts and whenever the policy changes; never once a call."""
    return Identity(
        subject=claim.subject,
        operator=claim.operator,
        grant_id=claim.grant_id,
        run_id=claim.run_id or "",
        refusal=claim.conflict,
    )


def absorb(home: Home, table: EntityTable) -> None:
    """Called after each refresh and each write of policy, away from the path of a call."""
