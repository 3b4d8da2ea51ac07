"""Holds calls behind real proxies, for the tests in this folder."""

from contextlib import closing
from urllib.parse import quote

from daemon_runtime.consent.broker import Broker
from tests.support.host import AGENT
from tests.support.wire import denial_of, eventually

ASKS = {"op": "tool:*", "consent": "mutating"}
PAYMENT = {"to": "bc1qalice", "amount_sats": 5}


def pending(host):
    with closing(Broker.open(host.location)) as broker:
        return broker.pending()


def agent_path(agent=AGENT):
    return f"/agents/{quote(agent, safe='')}"


class Held:
    """A call that waits for a person."""

    def __init__(self, host, wire, tool="send", arguments=PAYMENT):
        earlier = set(pending(host))
        self.wire, self.request_id = wire, wire.start_call(tool, arguments)
        [self.prompt] = eventually(lambda: set(pending(host)) - earlier)
        self.id = self.prompt.consent_id
        self.path = f"{agent_path(self.prompt.agent_sub or '-')}/mcp/consent/{self.id}"

    def denial(self):
        """Waits for the call's end. None if it ran."""
        return denial_of(self.wire.answer_to(self.request_id))
