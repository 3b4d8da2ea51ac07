"""How much of each limit is spent, for people."""

import time
from collections.abc import Iterable
from contextlib import closing
from decimal import Decimal

from msgspec import Struct

from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.policy.limits import Limit, from_units
from daemon_runtime.store.location import StoreLocation


class Usage(Struct, frozen=True):
    op: str
    limit: str
    most: Decimal
    used: Decimal | None
    """None for a limit per run, which each run spends apart."""


def usages_of(location: StoreLocation, grants: Iterable[StoredGrant]) -> dict[str, list[Usage]]:
    """By grant id. The ledger is opened only if some grant has a limit."""
    limits = [(stored, [limit for entry in stored.capabilities for limit in entry.limits]) for stored in grants]
    if not any(its_limits for _, its_limits in limits):
        return {stored.grant.grant_id: [] for stored, _ in limits}
    with closing(Ledger.open(location)) as ledger:
        return {stored.grant.grant_id: [_usage(ledger, stored, limit) for limit in its] for stored, its in limits}


def _usage(ledger: Ledger, stored: StoredGrant, limit: Limit) -> Usage:
    spender = Spender(stored.agent.subject, shadow=stored.mode == "shadow")
    used = from_units(ledger.used(spender, limit, time.time())) if limit.window else None
    return Usage(limit.op, str(limit), from_units(limit.most), used)
