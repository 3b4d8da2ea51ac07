"""`doctor` names each stored entry that is stricter than the first release read it, and the line that undoes that."""

import pytest

from daemon_runtime.admin.doctor import examine
from tests.support.host import AGENT

USED_UP = [{"calls": 0, "per": "1h"}]


def listed(host):
    return [finding.detail for finding in examine(host.env) if finding.check == "upgrade"]


@pytest.mark.parametrize(
    ("terms", "line", "restored"),
    [
        ({"consent": "always"}, "`consent: never`", {"consent": "never"}),
        ({"limits": USED_UP}, "`limits: []`", {"limits": []}),
        ({"param_constraints": {"max_amount": 1}}, "`param_constraints: {}`", {"param_constraints": {}}),
    ],
)
def test_the_line_that_it_gives_restores_the_old_meaning(host, terms, line, restored):
    gate = host.gate(GRANTGATE_CONSENT_TIMEOUT="0.01")
    host.put("agent_grant", match_sub=AGENT, capabilities=[{"op": "tool:bank:*", **terms}, "tool:bank:send"])
    assert not gate.authorize("bank", "send", {"amount": 5})
    [finding] = listed(host)
    assert finding.startswith(f"{AGENT}: `tool:bank:send` inherits") and finding.endswith(line)
    host.grant({"op": "tool:bank:*", **terms}, {"op": "tool:bank:send", **restored})
    assert gate.authorize("bank", "send", {"amount": 5}) and listed(host) == []


def test_an_ended_grant_and_a_stricter_mode_are_listed(host):
    cap = {"op": "tool:bank:send", "param_constraints": {"max_amount": 1}}
    host.grant("tool:bank:*")
    ended = host.grant(cap, match_iss="old", status="revoked", enforcement="shadow")
    mode, restriction = listed(host)
    assert "`enforcement: shadow`" in mode and f"`grantgate grant delete {ended}`" in restriction
    assert "still restricts" in host.gate().authorize("bank", "send", {"amount": 5}).reason
    host.run("grant", "delete", ended)
    assert host.gate().authorize("bank", "send", {"amount": 5}) and listed(host) == []
