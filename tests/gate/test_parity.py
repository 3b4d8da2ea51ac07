"""One verdict: `Gate`, `check`, the hook, the proxy, the middleware, the gateway and replay decide alike."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from daemon_runtime.admin.explain import Caller, Explainer, parse_call
from daemon_runtime.admin.migration.fleet import read_fleet
from daemon_runtime.admin.migration.replay import Replay
from daemon_runtime.admin.pins import review, store_pins
from daemon_runtime.dispatch import hook
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, ROLE, Change
from tests.gate.parity_cases import ALLOW, ASK, CASES, DENY
from tests.gate.parity_server import TOOLS
from tests.gateway.support import gateway
from tests.support.forked import sdk_python
from tests.support.host import AGENT, Host
from tests.support.keys import Operator
from tests.support.wire import call_message, denial_of, text_of

SERVER = [sys.executable, str(Path(__file__).with_name("parity_server.py"))]
DEFINITIONS = {tool["name"]: tool for tool in TOOLS}


def verdict_of(allowed, reason):
    """Nobody answers here, so a call that asks times out."""
    return ALLOW if allowed else ASK if "consent prompt timed out" in reason else DENY


def of_answer(answer):
    if "result" not in answer:
        return DENY, None
    runs = denial_of(answer) is None
    return verdict_of(runs, text_of(answer)), json.loads(text_of(answer)) if runs else None


def of_hook(output):
    fields = output["hookSpecificOutput"]
    return verdict_of(fields["permissionDecision"] == "allow", fields["permissionDecisionReason"])


class Interfaces:
    """All are started once, and follow the policy from case to case."""

    def __init__(self, host, running, folder):
        self.host, self.folder = host, folder
        self.gate, self.remote = host.gate(), running.agent(server="s")
        self.proxy = host.proxy(*SERVER, name="s")
        self.middleware = host.wire(sdk_python(SERVER[1], "protected"), AGENT_SUB=AGENT)
        for wire in (self.proxy, self.middleware):
            wire.initialize()

    def set_policy(self, items):
        self.marks, self.ran = [], []
        with self.host.store() as store:
            for entity in (it for kind in (GRANT, ROLE, ACL, ENFORCED_FLAG) for it in store.entities(kind)):
                store.delete(entity.entity_id)
            store.write([self._change(number, item) for number, item in enumerate(items)])

    def _change(self, number, item):
        if "effect" in item:
            return Change(ACL, {"rule_id": str(number + 1), **item})
        if "role" in item:
            return Change(ROLE, {"role_id": item["role"], **item})
        # An issuer would tie the grant to that issuer's keys, so spacing tells a second grant from the first.
        return Change(GRANT, {"match_sub": AGENT + " " * number, **item})

    def verdicts(self, target, arguments, case):
        """By interface; and what the tool got, by each interface that ran it."""
        call = parse_call(target if ":" in target else f"s:{target}", arguments)
        ticket = self.gate.authorize(
            call.server,
            call.name,
            arguments,
            definition=DEFINITIONS.get(call.name),
            kind=call.kind,
            subagent=case.subagent,
        )
        [checked] = Explainer(self.host.env).explain(
            Caller(AGENT, marks=tuple(self.marks), subagent=case.subagent), [call]
        )
        self.marks += checked.decision.marks if checked.verdict == ALLOW else ()
        verdicts = {"Gate": verdict_of(ticket.allowed, ticket.reason), "check": checked.verdict}
        forwarded = {"Gate": ticket.call.arguments} if ticket else {}
        if case.replayed:
            verdicts["replay"] = self._replay(ticket)
        if call.kind == "builtin":
            event = {"tool_name": call.name, "tool_input": arguments, "cwd": str(self.folder), "session_id": "s"}
            hooks = {
                "hook": hook.HookGate(self.gate).answer,
                "gateway": lambda event: self.remote.request("POST", "/hook", json=event).json(),
            }
            for name, answer in hooks.items():
                if case.subagent:
                    answer(event | {"tool_name": "Agent", "tool_input": {"subagent_type": case.subagent}})
                caller = {"agent_id": ticket.call_id, "agent_type": case.subagent} if case.subagent else {}
                verdicts[name] = of_hook(answer(event | caller))
            return verdicts, forwarded
        if case.subagent:
            # A server's call is known as a sub-agent's only within a dispatched run.
            return verdicts, forwarded
        answers = {
            "proxy": self.proxy.call(call.name, arguments),
            "middleware": self.middleware.call(call.name, arguments),
            "gateway": self.remote.post(call_message(1, call.name, arguments)).json(),
        }
        for name, answer in answers.items():
            verdicts[name], got = of_answer(answer)
            forwarded |= {} if got is None else {name: got}
        return verdicts, forwarded

    def _replay(self, ticket):
        """The gate's own record, as if the call had run while the agent was permissive, in a future of its own."""
        [record] = [it for it in self.host.records(newest_first=True, limit=8) if it["call_id"] == ticket.call_id]
        at = "2999" + record["observed_at"][4:]
        ran = {"call_id": "ran-" + ticket.call_id, "observed_at": at, "result": "allowed", "mode": "permissive"}
        with self.host.store() as store:
            record = record | ran | {"decision": "permissive"}
            store.deliver([*self.ran, record])
            with read_fleet(store) as fleet:
                tally = Replay(fleet, [AGENT]).run("2999").tallies[AGENT]
            store.prune("3000")
        assert (tally.calls, tally.undecided) == (len(self.ran) + 1, 0)
        if ticket.allowed and ticket.decision.marks:
            # Replay must work the marks out again.
            self.ran.append({key: it for key, it in record.items() if key != "marks"})
        return DENY if tally.would_deny or tally.denied_already else ASK if tally.would_ask else ALLOW


@pytest.fixture(scope="module")
def interfaces(tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("parity"), GRANTGATE_CONSENT_TIMEOUT="0.01")
    (folder := host.folder / "work").mkdir()
    with contextlib.closing(host), contextlib.chdir(folder):
        with Operator() as operator:
            operator.trust(host)
            operator.mint(host)
        # A record holds no schema, so `check` and replay take it from the pin.
        with host.store() as store:
            store_pins(store, [review("s", TOOLS, None)], "ops")
        with gateway(host, {"s": {"command": SERVER[0], "args": SERVER[1:]}}) as running:
            yield Interfaces(host, running, folder)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_one_verdict(interfaces, case):
    interfaces.set_policy(case.policy)
    for target, arguments, expected, *filled in case.calls:
        verdicts, forwarded = interfaces.verdicts(target, arguments, case)
        assert verdicts == dict.fromkeys(verdicts, expected), (target, arguments)
        assert forwarded == dict.fromkeys(forwarded, filled[0] if filled else arguments)
