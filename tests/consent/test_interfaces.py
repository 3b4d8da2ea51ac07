"""A prompt that one interface raises is joined by the others, and its approval is spent by any."""

from daemon_runtime.dispatch import hook
from tests.consent.support import LASTING, NO_HOLD
from tests.gate.test_parity import DEFINITIONS, SERVER
from tests.gateway.support import gateway
from tests.support.host import AGENT
from tests.support.keys import Operator
from tests.support.wire import call_message, denial_of


def test_every_interface_joins_and_claims_alike(host, office):
    host.env |= NO_HOLD
    with Operator() as operator:
        operator.trust(host)
        operator.mint(host)
    host.grant({"op": "tool:s:pay", "consent": LASTING}, {"op": "builtin:Bash", "consent": LASTING})
    arguments, gate = {"amount_sats": 12.5, "to": "bc1qalice"}, host.gate()
    event = {"tool_name": "Bash", "tool_input": {"command": "make"}, "cwd": str(host.folder), "session_id": "s"}
    proxy, middleware = host.proxy(*SERVER, name="s"), host.wire([*SERVER, "protected"], AGENT_SUB=AGENT)

    def allows(output):
        return output["hookSpecificOutput"]["permissionDecision"] == "allow"

    with gateway(host, {"s": {"command": SERVER[0], "args": SERVER[1:]}}) as running:
        remote = running.agent(server="s")
        for wire in (proxy, middleware):
            wire.initialize()
        tools = [
            lambda: gate.authorize("s", "pay", arguments, definition=DEFINITIONS["pay"]).allowed,
            lambda: denial_of(proxy.call("pay", arguments)) is None,
            lambda: denial_of(middleware.call("pay", arguments)) is None,
            lambda: denial_of(remote.post(call_message(1, "pay", arguments)).json()) is None,
        ]
        hooks = [
            lambda: allows(hook.HookGate(gate).answer(event)),
            lambda: allows(remote.request("POST", "/hook", json=event).json()),
        ]
        for senders in (tools, hooks):
            for claims in senders:
                assert not any(send() for send in senders)
                [prompt] = office.broker.pending()
                office.answer(prompt.consent_id, "ann", "bob")
                assert claims()
    assert sum(record["result"] == "allowed" for record in host.records()) == 6
