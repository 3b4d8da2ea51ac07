"""A payments agent and its approvers, in this process. The races run on every store that holds prompts."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from daemon_runtime.admin.operators import Operators
from daemon_runtime.admin.prompts.answering import answer_prompt
from daemon_runtime.consent.broker import AlreadyAnswered, Broker, NoSuchPrompt
from daemon_runtime.policy.calls import Call

TWO = {"approvers": ["ann", "bob", "cy"], "quorum": 2}
LASTING = TWO | {"wait": "12h"}
NO_HOLD = {"GRANTGATE_CONSENT_TIMEOUT": "0.001"}


def payment(amount=5000, to="bc1qalice", **more):
    return {"to": to, "amount_sats": amount, **more}


def begin(gate, arguments=None, tool="send"):
    return gate.begin(Call("bank", tool, arguments or payment()))


class Office:
    """The operators of one home."""

    def __init__(self, host):
        self.host, self.broker, self.operators = host, Broker.open(host.location), Operators(host.home)
        self.tokens = {name: self.operators.add(name) for name in ("ann", "bob", "cy", "ops")}

    def grant(self, consent, **entry):
        self.host.grant({"op": "tool:bank:send", "consent": consent, **entry})

    def answer(self, consent_id, *names, choice="allow"):
        for name in names:
            who = self.operators.authenticate(self.tokens[name])
            answer_prompt(self.broker, self.host.location, self.broker.find(consent_id), choice, who)

    def close(self):
        self.broker.close()
        self.operators.close()


def send(host, arguments=None, **env):
    """In a run of its own, which does not wait for an answer."""
    with closing(host.gate(**NO_HOLD | env)) as gate:
        return gate.authorize("bank", "send", arguments or payment())


def park(host, arguments=None):
    ticket = send(host, arguments)
    assert ticket.decision.code == "consent_pending", ticket.reason
    return ticket.consent.consent_id


def at_once(*actions):
    start = threading.Barrier(len(actions))

    def run(action):
        start.wait()
        return action()

    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(run, actions))


def _voting(office, consent_id, name, choice="allow"):
    """Over a connection of its own where the store gives one. Says whether the answer was taken."""

    def vote():
        with closing(Broker.open(office.host.location)) as broker, suppress(AlreadyAnswered, NoSuchPrompt):
            return bool(broker.answer(consent_id, choice, name, authenticated=True))
        return False

    return vote


def race_approvers(office, host, rounds):
    gate = host.gate()
    for number in range(rounds):
        ticket = begin(gate, payment(number + 1))
        consent_id = ticket.question.consent_id
        assert sorted(at_once(*[_voting(office, consent_id, "ann")] * 2)) == [False, True]
        assert not gate.poll(ticket)
        allowed, denied = at_once(_voting(office, consent_id, "bob"), _voting(office, consent_id, "cy", "deny"))
        assert allowed != denied
        assert gate.wait(ticket).allowed == allowed
        assert ticket.consent.approvers == (("ann", "bob") if allowed else ())


def race_expiry(office, host, rounds):
    """The last approval and the claim come around the moment at which `wait` is over."""
    gate = host.gate(**NO_HOLD)
    for number in range(rounds):
        arguments = payment(number + 1)
        consent_id = gate.authorize("bank", "send", arguments).consent.consent_id
        expires_at = office.broker.status(consent_id).prompt.expires_at
        first = _voting(office, consent_id, "ann")()
        time.sleep(max(expires_at - time.time() - 0.01 * number**2, 0))
        second = _voting(office, consent_id, "bob")()
        sent_at, ran = time.time(), [gate.authorize("bank", "send", arguments).allowed for _ in range(2)]
        assert not ran[1]
        assert not ran[0] or (first and second and sent_at < expires_at)


def race_claims(office, proxies, rounds):
    """Returns once each approval has run its call, in exactly one of the processes."""
    for number in range(1, rounds + 1):
        proxies[0].call("send", payment(number))
        [prompt] = office.broker.pending()
        office.answer(prompt.consent_id, "ann", "bob")
        for proxy, request_id in [(it, it.start_call("send", payment(number))) for it in proxies]:
            proxy.answer_to(request_id)
        assert sum(len(proxy.calls_run()) for proxy in proxies) == number
        for later in office.broker.pending():
            office.broker.withdraw(later.consent_id)
