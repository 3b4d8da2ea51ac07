"""Ends what must not outlive an agent's or an operator's rights. No process holds a lasting prompt to do that."""

import time
from contextlib import closing

from daemon_runtime.base.errors import GrantgateError, StoreError
from daemon_runtime.consent.broker import CONSENT_FILE, Broker
from daemon_runtime.gate.gate import STOPPED
from daemon_runtime.gate.live_policy import LivePolicy
from daemon_runtime.identity.claim import Claim
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.sync.refresh import refresh


def withdraw_stopped(broker: Broker, location: StoreLocation, *, refreshes: bool = True) -> None:
    """Withdraws the lasting prompts and unused approvals of agents that are blocked, as by a freeze.

    Without `refreshes`, the caller has seen to it that the home's copy of the policy is recent.
    """
    prompts = [it.prompt for it in broker.lasting() if it.state in ("pending", "approved")]
    if prompts and refreshes and location.is_remote:
        with closing(open_location(location)) as store:
            refresh(store)
    for subject, operator in {(it.agent_sub, it.operator) for it in prompts}:
        claim = Claim(subject=subject or None, operator=operator, assumed=True)
        with closing(LivePolicy(location, claim, creates=False)) as policy:
            blocked = policy.current(time.time()).blocked
        for prompt in prompts if blocked and blocked.code in STOPPED else ():
            if (prompt.agent_sub, prompt.operator) == (subject, operator):
                broker.withdraw(prompt.consent_id)


def end_lapsed(location: StoreLocation) -> None:
    """For after an agent was stopped, or an operator was revoked or given a new token."""
    if not location.is_remote and not (location.home.path / CONSENT_FILE).exists():
        return
    try:
        with closing(Broker.open(location)) as broker:
            broker.strike_lapsed()
            withdraw_stopped(broker, location, refreshes=False)
    except GrantgateError as error:
        raise StoreError(
            f"the change is made, but earlier approvals may still stand ({error}); run this again"
        ) from error
