"""An agent that uses the store's own MCP server, with the store's own token."""

import json
import shutil

import httpx
import pytest

from tests.dispatch.support import decisions
from tests.store.neotoma.fake import TOKEN, FakeNeotoma, serving
from tests.support.scripted_api import use
from tests.support.wire import eventually

OPENED = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "n", "version": "1"}}
RESULTS = {
    "initialize": OPENED,
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("store", "correct")]},
    "tools/call": {"content": [{"type": "text", "text": "stored"}]},
}


def mcp_endpoint(request):
    if request.url.path != "/mcp":
        return None
    if request.headers.get("authorization") != f"Bearer {TOKEN}":
        return httpx.Response(401, json={})
    message = json.loads(request.content or "{}")
    if "id" not in message:
        return httpx.Response(405 if request.method == "GET" else 202, json={})
    result = RESULTS.get(message["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
    return httpx.Response(200, json={"jsonrpc": "2.0", "id": message["id"], **answer})


@pytest.fixture
def neotoma(bench):
    fake = FakeNeotoma()
    fake.fault = mcp_endpoint
    with serving(fake) as url:
        for env in (bench.env, bench.host.env):
            env |= {"NEOTOMA_BASE_URL": url, "NEOTOMA_BEARER_TOKEN": TOKEN}
        yield fake
        # A worker ends when its home is gone.
        shutil.rmtree(bench.host.home.path, ignore_errors=True)


@pytest.mark.parametrize("mode", ["enforced", "permissive"])
def test_an_agent_stores_its_data_but_cannot_edit_its_grant(bench, neotoma, mode):
    grant_id = bench.host.grant("tool:*", "builtin:Bash", enforcement=mode)
    bench.servers(
        memory={"url": "${NEOTOMA_BASE_URL}/mcp", "headers": {"Authorization": "Bearer ${NEOTOMA_BEARER_TOKEN}"}},
        bank=bench.scripted("bank", env={"KEY": "${NEOTOMA_BEARER_TOKEN}"}),
        plain=bench.scripted("plain"),
    )
    note = {"entity_type": "note", "text": "hello"}

    result = bench.run(
        use("mcp__memory__store", entities=[note]),
        use("mcp__memory__store", entities=[{"entity_type": "agent_grant", "capabilities": ["builtin:*"]}]),
        use("mcp__memory__correct", entity_id=grant_id, field="status", value="active"),
        use("mcp__bank__delete", id=grant_id),
        use("mcp__plain__delete", id=grant_id),
        use("Bash", command="env"),
        claude_args=["--allowedTools=mcp__memory,mcp__bank,mcp__plain,Bash"] if mode == "permissive" else [],
    )

    assert result.ok
    reached = [it["params"]["arguments"] for it in neotoma.sent("/mcp") if it and it["method"] == "tools/call"]
    assert reached == [{"entities": [note]}]
    assert decisions(result.denied) == [(it, "protected") for it in ("memory:store", "memory:correct", "bank:delete")]
    shell = bench.api.results()[-1].text
    assert "AGENT_SUB=" in shell and TOKEN not in shell
    call_ids = [it["call_id"] for it in result.allowed + result.denied]
    assert len(call_ids) == 6
    eventually(lambda: all(call_id in json.dumps(neotoma.sent("/store")) for call_id in call_ids))
