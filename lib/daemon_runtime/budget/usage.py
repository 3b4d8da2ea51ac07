"""How much of each limit is spent, for people."""

import time
from contextlib import closing
from decimal import Decimal

from msgspec import Struct

from daemon_runtime.budget.ledger import Ledger, Spender
from daemon_runtime.policy.grant import AgentGrant, Mode
from daemon_runtime.policy.limits import from_units
from daemon_runtime.store.location import StoreLocation


class Usage(Struct, frozen=True):
    op: str
    limit: str
    most: Decimal
    used: Decimal | None
    """None for a limit per run, which each run spends apart."""


def usage_of(location: StoreLocation, grant: AgentGrant, mode: Mode) -> list[Usage]:
    limits = [limit for capability in grant.capabilities for limit in capability.limits]
    if not limits:
        return []
    spender, now = Spender(grant.holder, shadow=mode == "shadow"), time.time()
    with closing(Ledger.open(location)) as ledger:
        return [
            Usage(
                limit.op,
                str(limit),
                from_units(limit.most),
                from_units(ledger.used(spender, limit, now)) if limit.window else None,
            )
            for limit in limits
        ]
