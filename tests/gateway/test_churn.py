"""Sessions that open and end side by side. tests/campaigns/faults.py runs far more of them."""

import gc

import pytest
import uvloop

from daemon_runtime.mcp.config import read_config
from mcp_gateway.agents.backlog import Backlog
from mcp_gateway.agents.channel import Channel
from mcp_gateway.agents.routing import SessionRouter
from mcp_gateway.agents.servers import ConfiguredServer
from mcp_tool_grant_proxy.messages import line_of
from tests.gateway.support import admit, churn, gateway, scripted
from tests.support.wire import call_message, eventually


def test_sessions_open_and_end_side_by_side(host, operator):
    admit(host, operator)
    with gateway(host) as running:
        churn(running, sessions=48)


def loops():
    return {id(it) for it in gc.get_objects() if type(it) is uvloop.Loop}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.anyio
async def test_a_session_that_has_ended_frees_its_loop_at_once(host, no_collector):
    """Each holds 256 kB, and a full collection comes only after hundreds of sessions."""
    server = ConfiguredServer(read_config({"mcpServers": {"bank": scripted(host)}})["bank"], host.location)
    before, call = loops(), call_message(1, "echo")
    channel = Channel(host.gate, server, SessionRouter(), Backlog("", set()))
    async with channel.stream(True, None), channel.stream(True, [(call, line_of(call))]) as stream:
        while not stream.ended:
            await stream.wait(1)
        assert len(loops() - before) == 1
        channel.close("the test ended")
        await channel.closed
    eventually(lambda: loops() <= before)
